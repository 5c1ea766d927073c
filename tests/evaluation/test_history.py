import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import tropism

pytestmark = pytest.mark.slow


class Recall(gym.Env):
    """The sixth action pays if it matches a cue. Every reward is noisy."""

    observation_space, action_space = spaces.Box(-1, 6, (2,)), spaces.Discrete(2)

    def __init__(self, shown_at):
        self.shown_at = shown_at

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, self.np_random.choice([-1, 1])
        return self.observe(), {}

    def observe(self):
        return np.float32([self.time, self.cue * (self.time in self.shown_at)])

    def step(self, action):
        reward = (self.time == 5) * self.cue * (2 * action - 1) + 0.2 * self.np_random.normal()
        self.time += 1
        return self.observe(), reward, self.time == 6, False, {}


@pytest.mark.parametrize(
    ("shown_at", "helps"), [([0], True), ([3], True), ([0, 5], False), ([], False)]
)
def test_check_says_when_memory_would_help(shown_at, helps):
    findings = tropism.check(Recall(shown_at))
    assert any("recurrent='lstm'" in text for text in findings.warnings) == helps
    assert any(text.startswith("Hidden state: no sign") for text in findings.facts) != helps


def test_hidden_velocity_shows_in_the_terminations():
    import hidden_velocity  # noqa: F401

    (warning,) = tropism.check("CartPoleNoVelocity-v1").warnings
    assert "terminations" in warning
    assert not tropism.check("CartPole-v1").warnings


def test_an_observation_with_many_options_is_not_tested():
    env = gym.wrappers.TransformObservation(Recall([0]), lambda x: 0, spaces.Discrete(50_000))
    assert any(text.startswith("Hidden state: not tested") for text in tropism.check(env).facts)
