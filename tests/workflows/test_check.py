import random

import numpy as np
import pytest
from applied_tasks import Dispatch
from gymnasium import spaces

import tropism
from tests.support import Cue, Scripted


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
        ({"observation_space": spaces.Text(3)}, "Error: observation is a Text space"),
        ({}, "observation left its declared bounds 600 times"),
        ({}, "Every episode had the same return"),
        ({"observe": lambda t: np.add(BUFFER * 0, t, out=BUFFER)}, "reused buffer"),
        ({"observe": lambda t: np.zeros(1)}, "given as float64, not float32"),
        ({"observe": lambda t: [0]}, "observation never changed"),
        ({"observe": lambda t: [1e9 + t]}, "32-bit floats"),
        ({"observe": lambda t: [random.SystemRandom().random()]}, "Seeding does not reproduce"),
        ({"observe": lambda t: [random.SystemRandom().random()]}, "resume exactly: no"),
        ({"length": None}, "No episode ended"),
    ],
)
def test_each_fault_is_named(options, message):
    assert message in str(check(Scripted(**options)))
