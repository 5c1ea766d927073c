"""Small off-policy updates are merged into one call."""

import numpy as np
import pytest

import tropism
from tests.support import SMALL, Scripted, Tangle, arrays, assert_same_arrays, train
from tropism.agent.learner import Learner
from tropism.algorithms.common import off_policy
from tropism.envs.compiled.base import AsGymnasium
from tropism.experiments import runs
from tropism.training import loop

SETTINGS = tropism.DQN(
    network=SMALL, update_every=2, gradient_steps=1, warmup_steps=10, batch_size=8, epsilon=1.0
)
OPTIONS = {"envs": 1, "eval_episodes": 0}


def test_no_step_or_gradient_step_is_lost_and_the_lag_is_bounded(monkeypatch):
    calls, learn = [], Learner.learn

    def spy(self, batch, accumulator):
        calls.append((self.updates, int(batch.valid.sum())))
        learn(self, batch, accumulator)

    monkeypatch.setattr(Learner, "learn", spy)
    monkeypatch.setattr(off_policy, "_MERGED_GRADIENT_STEPS", 16)  # So that this run reaches it.
    agent = train(Scripted, SETTINGS, 1502, **OPTIONS)
    state = agent._core.learner.state
    assert (agent.steps, agent.updates, int(state.gradient_steps)) == (1502, 747, 747)
    assert state.replay.slots.live.sum() == 1502
    assert (agent.metrics["gradient_steps"], agent.metrics["epsilon"]) == (1, 1)
    assert all(steps <= 2 * max(updates // 32, 1) for updates, steps in calls)
    assert max(steps for _, steps in calls) == 32


def test_the_noise_is_that_of_single_updates():
    """Every action is random, so it depends on the noise alone."""
    merged, single = Scripted(), Scripted()
    train(merged, SETTINGS, 600, **OPTIONS)
    agent = tropism.Agent(SETTINGS, single.observation_space, single.action_space)
    observation, _ = single.reset()
    for _ in range(600):
        result = single.step(agent.act(observation))
        agent.observe(*result)
        observation = single.reset()[0] if result[3] else result[0]
    np.testing.assert_array_equal(merged.actions, single.actions)


def test_the_compiled_driver_merges_the_same_rollouts():
    env, settings = Tangle(), SETTINGS.replace(bins=3, learning_rate=1e-4)
    compiled = train(env, settings, 1100, **OPTIONS)
    host = train(lambda: AsGymnasium(env), settings, 1100, **OPTIONS)
    assert (compiled.steps, compiled.updates) == (host.steps, host.updates) == (1100, 546)
    assert compiled.metrics["gradient_steps"] == 1
    learned = ({k: x for k, x in arrays(a).items() if "replay" not in k} for a in (compiled, host))
    assert_same_arrays(*learned, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_workers_merge_the_same_rollouts():
    options = OPTIONS | {"envs": 2}
    here, spread = (train(Scripted, SETTINGS, 1100, workers=n, **options) for n in (0, 2))
    assert (spread.steps, spread.updates) == (here.steps, here.updates) == (1100, 546)
    assert_same_arrays(spread, here, atol=1e-3, rtol=1e-3)


class Failing(Scripted):
    fails_at = None

    def step(self, action):
        if len(self.actions) == self.fails_at:
            raise OSError("The licence server is down.")
        return super().step(action)


def fail(settings, step, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Failing, "fails_at", step)
        with pytest.raises(OSError, match="licence"):
            train(Failing, settings, 700, out=folder, **OPTIONS)


def test_a_run_resumes_exactly_amid_merged_rollouts(tmp_path):
    whole = train(Failing, SETTINGS, 700, **OPTIONS)
    fail(SETTINGS, 611, tmp_path)
    assert_same_arrays(tropism.resume(tmp_path, env=Failing, progress=False), whole)


def test_a_run_resumes_with_rollouts_shorter_than_its_unfinished_one(tmp_path):
    fail(SETTINGS.replace(update_every=32), 500, tmp_path)
    assert tropism.resume(tmp_path, env=Failing, progress=False, algorithm=SETTINGS).steps == 700


@pytest.mark.slow
def test_many_runs_merge_what_a_single_run_merges(monkeypatch):
    for module in (loop, runs):
        monkeypatch.setattr(module, "ROW_STEPS", 10)
    settings = SETTINGS.replace(bins=3, learning_rate=1e-4)
    many = tropism.train_many(Tangle(), settings, seeds=2, steps=500, progress=False, **OPTIONS)
    single = train(Tangle(), settings, 500, seed=1, **OPTIONS)
    assert_same_arrays(many[1], single, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("changes", "envs", "expected"),
    [
        ({"update_every": 4, "gradient_steps": 1}, 1, 32),
        ({"update_every": 16, "gradient_steps": 1}, 1, 8),
        ({"update_every": 1, "gradient_steps": 1}, 4, 8),
        ({"update_every": 1, "gradient_steps": 20}, 1, 1),
        ({"update_every": 3, "gradient_steps": 1}, 4, 1),
        ({"update_every": 32, "gradient_steps": 1}, 4, 1),
        ({"update_every": 2, "gradient_steps": 1, "replay_capacity": 13}, 1, 3),
    ],
)
def test_how_many_rollouts_can_be_merged(changes, envs, expected):
    assert tropism.DQN(**changes).mergeable_rollouts(envs) == expected
