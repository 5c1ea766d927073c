"""Teams learn problems with known answers, and fail where the feature is taken away."""

import equinox as eqx
import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.support import TWO, UNIT, train
from tests.team_support import RPS, Crew, Nim, Noisy, nim_mask
from tropism import TropismWarning
from tropism.algorithms import CATALOG

pytestmark = pytest.mark.slow

QUICK = {"warmup_steps": 200, "batch_size": 64, "network": {"hidden": (32, 32)}}


def settings_for(name, **changes):
    kind = CATALOG[name]
    own = QUICK if kind.uses_replay else {"rollout_steps": 16}
    return kind(**{**own, **changes})


def roles(action_space):
    """All see the same, and the team is paid if the first goes low and the second high."""

    def pay(i, actions, t):
        first, second = (float(np.ravel(x)[0]) for x in actions.values())
        return second - first

    return Crew(2, lambda i, t: [0.0], pay, spaces_of=lambda i: (UNIT, action_space), length=4)


@pytest.mark.long
@pytest.mark.parametrize("name", CATALOG)
def test_alike_agents_take_different_roles(name):
    continuous = name in ("td3", "valuegradient", "sac")
    space = spaces.Box(0, 1, (1,)) if continuous else TWO
    changes = {"bins": 2} if name == "dqn" else {}
    steps = 1200 if CATALOG[name].uses_replay else 4000
    steps = 400 if name == "valuegradient" else steps
    team = train(lambda: roles(space), settings_for(name, **changes), steps)
    assert team["a0"] is team["a1"]
    assert tropism.evaluate(team, roles(space), episodes=2).mean > 3.2  # One rule for both gets 0.


class Scout(Crew):
    """If the scout gives itself up at the first step, which costs 1, the team later earns 3."""

    def __init__(self):
        super().__init__(2, lambda i, t: [float(t)], self.earn, length=5, ends=(True, False))
        self.spaces_of = lambda i: (UNIT, spaces.Discrete(2 + i))

    def earn(self, i, actions, t):
        if t == 0:
            self.spans = {0: (0, 1)} if actions["a0"] else {}
        return {0: -1.0, 4: 3.0}.get(t, 0.0) if self.spans else 0.0


@pytest.mark.parametrize("name", ["ppo", "dqn"])
@pytest.mark.parametrize(("rewards", "expected"), [(None, 2), ("separate", 0)])
def test_an_agent_gives_itself_up_for_the_team(name, rewards, expected):
    team = train(Scout, settings_for(name), 3000, rewards=rewards, eval_episodes=0)
    assert tropism.evaluate(team, Scout, episodes=2).mean == expected


class Signal(Crew):
    """The speaker sees a cue once. Two steps later the listener must name it."""

    def __init__(self):
        super().__init__(2, self.look, self.earn, length=3, ends=(True, False))
        self.spaces_of = lambda i: (spaces.Discrete(3), spaces.Discrete(2 + i))

    def look(self, i, t):
        self.cue = self.rng.integers(2) if (i, t) == (0, 0) else self.cue
        return [[self.cue, 2], [2, self.actions.get("a0")], [2, 2], [2, 2]][t][i]

    def earn(self, i, actions, t):
        return float(t == 2 and actions["a1"] == self.cue)


@pytest.mark.long
@pytest.mark.parametrize("recurrent", ["gru", None])
def test_a_listener_remembers_what_a_speaker_said(recurrent):
    network = {"recurrent": recurrent, "recurrent_size": 16, "hidden": (16,)}
    settings = tropism.PPO(network=network, rollout_steps=33, learning_rate=3e-3)
    team = train(Signal, settings, 14_000, eval_episodes=0)
    mean = tropism.evaluate(team, Signal, episodes=200).mean
    assert mean == 1 if recurrent else mean < 0.65
    assert team.metrics["return/a0"] == team.metrics["return"]


class Market(Crew):
    """Each agent points at one of a few offers, and earns its value."""

    def __init__(self):
        space = spaces.Sequence(spaces.Box(0, 1, (1,)))
        super().__init__(2, self.look, lambda i, x, t: self.offers[i][x[f"a{i}"]][0])
        self.spaces_of, self.offers = lambda i: (space, spaces.Discrete(12)), {}

    def look(self, i, t):
        self.offers[i] = tuple(self.rng.random((self.rng.integers(2, 13), 1), np.float32))
        return self.offers[i]


def test_agents_point_into_sets():
    settings = tropism.PPO(network={"pointers": {"action": "observation"}}, rollout_steps=16)
    team = train(Market, settings, 4000)
    assert tropism.evaluate(team, Market).mean > 2.4  # The best is 2.53, and random play has 1.5.


@pytest.mark.long
def test_a_team_keeps_a_limit():
    def env():
        crew = Crew(2, lambda i, t: [float(t)], length=8, ends=(True, False))
        crew.spaces_of = lambda i: (UNIT, spaces.Box(0, 1, (1,)))
        crew.pay = lambda i, actions, t: float(np.sqrt([*actions.values()]).mean())
        crew.inform = lambda i, t: {"cost": float(crew.actions[f"a{i}"][0])} if t else {}
        return crew

    team = train(env, tropism.PPO(limits={"cost": 2.0}, rollout_steps=32), 40_000)
    result = tropism.evaluate(team, env, episodes=2)
    assert result.sums["cost"].mean() <= 2.0  # Without the limit it is 8.
    assert result.mean > 3.6  # The best within the limit is 4.
    assert team.prices["cost"] > 0


@pytest.mark.parametrize(("name", "steps"), [("ppo", 30_000), ("dqn", 8000)])
def test_self_play_finds_the_winning_moves_of_nim(name, steps):
    team = train(Nim, settings_for(name), steps)
    policy = team.policy()
    for seat, piles in [("first", (9, 7, 6, 5, 3, 2, 1)), ("second", (7, 6, 3, 2, 1))]:
        assert [policy[seat](x, nim_mask(x)) for x in piles] == [x % 4 for x in piles]
    assert team.metrics["rating"] > 0.5
    assert "rating" in str(team.selection)
    against_random = tropism.evaluate(team, Nim, episodes=40)
    assert (
        against_random.returns[(against_random.by_agent["first"] == against_random.returns)].min()
        == 1
    )
    assert tropism.evaluate(team, Nim, episodes=40, opponent=team).mean == 0


def test_a_learner_exploits_a_fixed_opponent():
    def takes_one(stones):
        return 1

    team = train(lambda: Nim(8), settings_for("ppo"), 3000, fixed={"second": takes_one})
    assert list(team) == ["first"]
    assert tropism.evaluate(team, Nim(8), episodes=2).mean == 1  # Perfect play would beat it.
    assert team.policy()({"second": 5}) == {"second": 1}


@pytest.mark.long
def test_rock_paper_scissors_ends_near_the_uniform_mixture():
    team = train(RPS, tropism.PPO(), 200_000)
    policy = team.policy()
    for seen in range(4):
        actions = [policy(dict.fromkeys(team, seen)) for _ in range(1500)]
        for name in team:
            shares = np.bincount([x[name] for x in actions]) / len(actions)
            np.testing.assert_allclose(shares, 1 / 3, atol=0.08)
    assert len({int(team.policy(deterministic=True)["player_0"](3)) for _ in range(9)}) == 1


def test_a_policy_that_cannot_mix_is_reported():
    with pytest.warns(TropismWarning, match="can be exploited.*Use PPO or SAC"):
        train(RPS, settings_for("dqn", gradient_steps=1), 5000)


def test_masks_hold_for_a_team_that_joins_and_leaves():
    team = train(Noisy, settings_for("ppo"), 4000)
    assert tropism.evaluate(team, Noisy).mean == 12


@pytest.mark.parametrize("seed", range(3))
def test_the_best_rated_policy_replaces_a_last_one_that_has_collapsed(seed):
    """The policy that joins the pool at step 25,600 has collapsed too, but inherits a rating."""
    rate = tropism.Linear(0.3, 300.0, steps=1000, after=25_000)
    settings = settings_for("ppo", learning_rate=rate, optimizer="sgd", entropy_weight=0.1)
    team = train(lambda: Nim(21), settings, 32_000, seed=seed)
    assert team.selection.steps <= 26_000
    assert "led the last policy" in str(team.selection)
    best, last = (tropism.evaluate(team.policy(last=x), Nim(21)).mean for x in (False, True))
    assert best > last + 0.2


def test_roles_reach_a_tree_and_your_own_encoder():
    def encoder(observation_space, *, key):
        return eqx.nn.Linear(1, 4, key=key)

    for network in (tropism.SoftTree(depth=2), tropism.Network(encoder=encoder)):
        team = train(lambda: roles(TWO), settings_for("ppo", network=network), 4000)
        assert [team.policy()[name]([0.0]) for name in team] == [0, 1]


def test_each_member_keeps_to_a_limit_on_the_change_of_its_action():
    settings = settings_for("ppo", max_action_change=0.1)
    policy = train(lambda: roles(spaces.Box(0, 1, (1,))), settings, 3000).policy()
    joint = [policy({"a0": [0.0], "a1": [0.0]})["a1"][0] for _ in range(4)]
    assert joint == pytest.approx([policy["a1"]([0.0])[0] for _ in range(4)], abs=1e-6)
    assert abs(np.diff(joint)).max() <= 0.1 + 1e-6
