"""The printed rules are followed as a reader would, and must do what the policy does."""

import re
import textwrap

import numpy as np
import pytest
from applied_tasks import Thermostat
from gymnasium import spaces

import tropism
from tests.support import Scripted, scrambled
from tropism import PPO, SoftTree, TropismError
from tropism.explain.rules import actor_rules

PLANT = spaces.Dict(
    kelvin=spaces.Box(290, 296, ()),
    flows=spaces.Box(-0.01, 0.01, (2,)),
    mode=spaces.Discrete(3, start=1),
    door=spaces.MultiBinary(1),
)
NAMES = {"flows": ["inflow", "outflow"], "mode": ["day", "night", "away"]}


def plant(action_space):
    PLANT.seed(0)
    return Scripted(lambda t: PLANT.sample(), observation_space=PLANT, action_space=action_space)


def rules_and_policy(settings, env, names=None):
    policy = scrambled(settings, env)
    return actor_rules(policy._actor, set(policy._masked), names), policy


def follow(rules, observation):
    """But for a few words, the rules are Python."""
    text = re.sub(r"mode is ([\w ]+):", lambda m: f"mode in {m[1].split(' or ')}:", str(rules))
    text = re.sub(r"mode is (\w+)", r"mode == '\1'", text).replace(" is ", " == ")
    text = re.sub(r"= (.*) \(within (\S+) to (\S+)\)", r"= min(max(\1, \2), \3)", text)
    scope = dict(zip(NAMES["flows"], observation["flows"].tolist(), strict=True))
    scope |= {"kelvin": float(observation["kelvin"]), "door": int(observation["door"][0])}
    scope |= {"mode": NAMES["mode"][observation["mode"] - 1], "tanh": np.tanh}
    exec(textwrap.dedent(text), scope)
    return scope["action"]


@pytest.mark.parametrize(
    ("kind", "action_space", "linear"),
    [
        (PPO, spaces.Discrete(4, start=-1), False),
        (PPO, spaces.Box(1000, 3000, ()), True),
        (tropism.SAC, spaces.Box(1000, 3000, ()), True),
        (tropism.TD3, spaces.Box(1000, 3000, ()), False),
        (tropism.DQN, spaces.Discrete(4, start=-1), False),
    ],
)
def test_the_text_is_the_policy(kind, action_space, linear):
    """Figures have three digits, so a case on the very edge of a gate may go the other way."""
    settings = kind(network=SoftTree(depth=3, linear_leaves=linear))
    rules, policy = rules_and_policy(settings, plant(action_space), NAMES)
    cases = [PLANT.sample() for _ in range(200)]
    played, read = np.array([(policy(x), follow(rules, x)) for x in cases]).T
    assert len(set(played)) > 1
    assert np.isclose(read, played, rtol=0.02).mean() >= 0.98


def test_explain_gives_the_path_and_the_action():
    rules, policy = rules_and_policy(
        PPO(network=SoftTree(depth=3)), plant(spaces.Discrete(9)), NAMES
    )
    for case in (PLANT.sample() for _ in range(10)):
        explained = rules.explain(case)
        assert explained.action == policy(case)
        assert f"action = {explained.action}" in str(explained)
        assert len(explained.path) == 3
        for question, answer in explained.path:
            assert follow(f"if {question}:\n action = True\nelse:\n action = False", case) == answer


@pytest.mark.parametrize(
    ("names", "message"),
    [(["a"], "list of 5 names"), ({"observaton": "x"}, "observation"), ("abc", "list or a dict")],
)
def test_bad_names(names, message):
    space = spaces.Box(0, 1, (5,))
    with pytest.raises(TropismError, match=message):
        tropism.Agent(PPO(network=SoftTree(depth=1)), space, space).rules(names)


def test_names_stay_text_in_a_picture_and_a_large_tree_is_folded(tmp_path):
    size = Thermostat().observation_space.shape[0]
    names = [f"$\\cost_{i} <b>&$" for i in range(size)]
    rules, _ = rules_and_policy(PPO(network=SoftTree(depth=4)), Thermostat(), names)
    rules.draw(tmp_path / "tree.svg", leaves=5)
    picture = (tmp_path / "tree.svg").read_text()
    assert "$\\cost_0 &lt;b&gt;&amp;$" in picture
    assert picture.count(" ? -->") == 4
    assert "more rules" in picture
