import itertools
import random
import time

import gymnasium as gym
import numpy as np
import pytest
from applied_tasks import Dispatch
from gymnasium import spaces

import tropism
from tests.support import Cue, Scripted, Spy, train
from tropism.evaluation import field_checks


def check(env):
    return tropism.check(env, steps=900)


def test_a_sound_environment():
    found = check(Dispatch)
    assert not found.warnings + found.errors
    report = str(found)
    for fact in (
        "observation.job.size: choice from 0 to 3",
        "Masks: action.vehicle, from the observation",
        "100 terminated and 0 truncated, after 9 to 9 steps",
        "The same seed gives the same episodes: yes",
        "A run would resume exactly: yes",
        "fit: PPO, A2C, VPG, TRPO, DQN with bins, SAC\n",
    ):
        assert fact in report
    mean, error = map(float, report.split("random policy: ")[1].split("\n")[0].split(" ± "))
    assert mean == pytest.approx(Dispatch.RANDOM, abs=3 * error)
    assert not check(Cue(3)).errors


BUFFER = np.zeros(1, "f")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observe": lambda t: [np.nan if t == 2 else 0]}, "Error: In environment 0, at step 2"),
        ({"pay": lambda a, t: np.inf}, "reward must be finite"),
        ({"inform": lambda t: {"action_mask": [t < 1] * 2}}, "no legal action"),
        ({"action_space": spaces.Text(3)}, "Error: action is a Text space"),
        ({}, "observation left the declared bounds 600 times"),
        ({}, "Every episode had the same return"),
        ({"observe": lambda t: np.add(BUFFER * 0, t, out=BUFFER)}, "reused buffer"),
        ({"observe": lambda t: np.zeros(1)}, "given as float64, not float32"),
        ({"observe": lambda t: [0]}, "observation never changed"),
        ({"observe": lambda t: [1e9 + 64 * t]}, "32-bit floats"),
        ({"observe": lambda t: [random.SystemRandom().random()]}, "Seeding does not reproduce"),
        ({"observe": lambda t: [random.SystemRandom().random()]}, "resume exactly: no"),
        ({"length": None}, "No episode ended"),
    ],
)
def test_each_fault_is_named(options, message):
    assert message in str(check(Scripted(**options)))


def test_elements_are_named_by_their_index():
    def observe(t):
        return np.float32([0.5, t / 9, 0, -t, -9999 if t == 4 else t / 9])

    env = Scripted(observe, length=6, observation_space=spaces.Box(-1, 1, (5,)))
    constant, outside, code = check(env).warnings[:3]
    assert constant == "observation[0], observation[2] never changed."
    assert outside.startswith("observation[3], observation[4] left the declared bounds")
    assert code.startswith("observation[4] was -9999")
    assert "Network(missing={'observation': -9999})" in code
    declared = tropism.check(env, steps=60, missing={"observation": -9999}).warnings
    assert declared[1].startswith("observation[3] left")
    assert "-9999" not in str(declared)


def test_an_agent_knows_which_elements_left_their_bounds():
    space = spaces.Box(0, 0.3, (3,))
    env = Scripted(lambda t: np.float32([0.1, 0.2, 0.05]) * t, observation_space=space, length=4)
    settings = tropism.PPO(rollout_steps=8, epochs=1, network={"hidden": ()})
    assert field_checks.names_out_of_bounds(
        train(env, settings, 8)._core.learner.actor.normalizer
    ) == ["observation[1]"]
    assert not field_checks.names_out_of_bounds(train(env, Spy(), 8)._core.learner.actor.normalizer)


def test_a_float64_clock_and_a_terminal_nan_are_sound():
    space = spaces.Box(0, np.inf, (1,), np.float64)
    env = Scripted(lambda t: [np.nan if t == 3 else 1.7e9 + t], observation_space=space)
    assert "missing=" in check(env).errors[0]
    assert not tropism.check(env, steps=30, missing={"observation": None}).errors
    env.ends, env.pay = (True, False), lambda action, t: action
    found = check(env)
    assert not found.errors + found.warnings
    assert "Another seed gives other episodes: no" in found.facts


class OwnSeed(Scripted):
    def __init__(self, each_episode):
        super().__init__(lambda t: [self.generator.random()], lambda action, t: action)
        self.generator, self.each_episode = np.random.default_rng(7), each_episode

    def reset(self, **options):
        if self.each_episode:
            self.generator = np.random.default_rng(7)
        return super().reset(**options)


@pytest.mark.parametrize("each_episode", [False, True])
def test_a_seed_of_the_environments_own_is_found(each_episode):
    (warning,) = check(lambda: OwnSeed(each_episode)).warnings
    assert warning.startswith("The environment ignores its seed")


def test_copies_that_share_state_are_found():
    clock = {}

    class Shared(Scripted):
        t = property(lambda env: clock["t"], lambda env, t: clock.update(t=t))

    found = check(Shared)
    assert any("share state" in warning for warning in found.warnings)
    assert "Copies can run in one process: no" in found.facts
    assert "Copies can run in one process: yes" in check(Scripted).facts


def test_a_normalising_wrapper_is_an_error():
    assert "NormalizeReward" in check(gym.wrappers.NormalizeReward(Scripted())).errors[0]


def test_the_speed_leaves_out_the_time_of_checking(monkeypatch):
    """On a clock that ticks at each reading, a step takes 2 ticks once its check is subtracted."""
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)
    assert "Speed: 0.50 steps/s" in str(tropism.check(Scripted(length=9), steps=1))
