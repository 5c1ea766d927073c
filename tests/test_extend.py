"""The guide's algorithm, optimiser and encoder, written outside the package, must really learn."""

import re
import runpy
from pathlib import Path

import jax.numpy as jnp
import pytest

import tropism
from tests.support import SMALL, Cue, Spy, Tangle, assert_same_arrays, train
from tropism.envs.compiled.base import AsGymnasium

GUIDE = (Path(__file__).parents[1] / "docs" / "extending.md").read_text()
BLOCKS = re.findall(r"^```python.*?\n(.*?)^```", GUIDE, re.S | re.M)
MEMORY = tropism.Network(hidden=(16,), recurrent="gru", recurrent_size=8)


@pytest.fixture(scope="module")
def guide(tmp_path_factory):
    file = tmp_path_factory.mktemp("guide") / "parts.py"
    file.write_text("\n".join(block for block in BLOCKS if "tropism.train" not in block))
    return runpy.run_path(str(file))


@pytest.mark.slow
@pytest.mark.long
def test_the_three_parts_recall_a_cue_together(guide):
    network = MEMORY.replace(encoder=guide["Waves"])
    settings = guide["AWR"](optimizer=guide["sign_descent"], network=network, rollout_steps=30)
    env = Cue(3, center=1e5, spread=10)
    assert env.score(train(env, settings, 10_000)) == 1
    assert env.score(train(env, settings.replace(learning_rate=0), 10_000)) < 0.7


@pytest.mark.slow
@pytest.mark.long
def test_the_algorithm_takes_masks_and_mixed_actions_by_both_drivers(guide):
    settings = guide["AWR"](network=MEMORY, rollout_steps=10, temperature=tropism.Linear(2, 1))
    envs = Tangle(), lambda: AsGymnasium(Tangle())
    assert_same_arrays(*(train(env, settings, 40, envs=2) for env in envs), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_the_algorithm_with_a_replay_learns_and_follows_the_number_of_environments(guide):
    settings = guide["SelfImitation"](network=SMALL, rollout_steps=8, learning_rate=0.01)
    agent = train(Cue(), settings, 4000)
    assert Cue().score(agent) == 1
    assert agent.act([1.0, 7.0]) in agent.action_space
    with pytest.raises(tropism.TropismError, match="needs a capacity of 136"):
        train(Cue(), settings.replace(replay_capacity=100), 1)


def test_gradients_skips_a_warm_up_of_the_users_own(guide):
    class Patient(guide["AWR"]):
        warmup_steps: int = 1000

        def update(self, state, rows, key):
            assert self.warmup_steps == 0
            return super().update(state, rows, key)

    agent = tropism.Agent(Patient(network=SMALL), Cue.observation_space, Cue().action_space)
    found = tropism.gradients(agent, tropism.record(lambda _: 1, Cue(), episodes=8))
    assert found.layers["actor/head/output/bias"].any()


def test_every_offered_name_is_in_the_guide():
    assert all(re.search(rf"`{name}\b", GUIDE) for name in tropism.extend.__all__)


def test_a_metric_that_is_not_a_scalar_is_refused():
    class Wordy(Spy):
        def update(self, state, trajectory, key):
            return state, {"rewards": jnp.asarray(trajectory.reward)}

    with pytest.raises(tropism.TropismError, match=r"'rewards' has shape \(8, 8\)"):
        train(Cue(), Wordy(), 8)
