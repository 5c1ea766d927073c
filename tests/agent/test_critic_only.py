"""Fields that only a critic reads."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import tropism
from tests.support import UNIT, train
from tropism import TropismError
from tropism.algorithms import CATALOG


class Wind(gym.Env):
    """The reward is the hidden wind, plus a little for following the cue."""

    observation_space = spaces.Dict(cue=UNIT, hidden=spaces.Dict(wind=UNIT))
    action_space = UNIT

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.wind = self.np_random.uniform(-1, 1, (2, 1)).astype("f")
        return {"cue": self.cue, "hidden": {"wind": self.wind}}, {}

    def step(self, action):
        return None, float(self.wind[0] - 0.1 * (action[0] - self.cue[0]) ** 2), True, False, {}


def settings_for(name, **network):
    kind = CATALOG[name]
    own = {"warmup_steps": 16, "batch_size": 8} if kind.uses_replay else {"rollout_steps": 16}
    own |= {"dqn": {"bins": 99}, "valuegradient": {"model_lead": 1}}.get(name, {})
    return kind(network={"hidden": (8,), "critic_only": "hidden", **network}, **own)


@pytest.mark.parametrize("name", CATALOG)
def test_no_policy_reads_or_needs_them(name):
    agent = train(Wind, settings_for(name), 128)
    policy = agent.policy()
    usual = policy({"cue": [0.3]})
    for wind in (-1.0, 1.0):
        observation = {"cue": [0.3], "hidden": {"wind": [wind]}}
        assert policy(observation) == usual
        if name in ("ppo", "sac"):
            assert tropism.appraise(agent, observation).value is not None


@pytest.mark.slow
def test_the_critic_reads_them():
    agent = train(
        Wind,
        tropism.PPO(network={"critic_only": "hidden"}, rollout_steps=16),
        10_000,
        eval_episodes=0,
    )
    blind = train(
        Wind, tropism.PPO(network={"ignore": "hidden"}, rollout_steps=16), 10_000, eval_episodes=0
    )
    assert agent.metrics["explained_variance"] > 0.95
    assert blind.metrics["explained_variance"] < 0.1
    assert agent.policy()({"cue": [-0.5]}) < -0.3 < 0.3 < agent.policy()({"cue": [0.5]})


def test_the_policy_is_saved_exported_and_transferred_without_them(tmp_path):
    agent = train(Wind, settings_for("ppo"), 128)
    agent.save(tmp_path / "agent.safetensors")
    expected = agent.policy()({"cue": [0.3]})
    assert tropism.load(tmp_path / "agent.safetensors").policy()({"cue": [0.3]}) == expected
    assert tropism.transfer(agent, Wind, report=False).policy()({"cue": [0.3]}) == expected
    agent.policy().export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    action, _ = session.run(None, {"observation.cue": np.float32([[0.3]])})
    np.testing.assert_allclose(action[0], expected, atol=1e-5)
    assert "hidden" in tropism.record(agent, Wind, episodes=1)[0]["observations"][0]


def test_a_tree_has_no_rule_about_them():
    assert "wind" not in str(train(Wind, settings_for("ppo", depth=2), 128).rules())


def test_mistakes_are_named():
    with pytest.raises(TropismError, match=r"critic_only names 'hiden'"):
        train(Wind, tropism.PPO(network={"critic_only": "hiden"}), 8)
    space = spaces.Dict(jobs=spaces.Sequence(UNIT), time=UNIT)
    settings = tropism.PPO(network={"critic_only": "jobs", "pointers": {"action": "jobs"}})
    with pytest.raises(TropismError, match=r"points into observation\.jobs"):
        tropism.Agent(settings, space, spaces.Discrete(4))
