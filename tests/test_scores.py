"""Default settings on problems with known optima. `benchmarks/scores.py` has the full runs."""

import pytest
from applied_tasks import Dispatch, Inventory, Thermostat

import tropism
from tests.support import train

pytestmark = pytest.mark.slow


def score(task, settings, steps, episodes):
    """Relative to the optimal policy on the same episodes, which takes out most of the noise."""
    actors = train(task, settings, steps), task.solve().policy
    ours, best = (tropism.evaluate(actor, task, episodes=episodes).mean for actor in actors)
    return 1 + task.score(ours) - task.score(best)


@pytest.mark.long
def test_inventory():
    assert score(Inventory, tropism.PPO(), 250_000, 200) >= 0.93


def test_thermostat():
    assert score(Thermostat, tropism.PPO(), 60_000, 30) >= 0.99


@pytest.mark.long
def test_dispatch_passes_the_best_policy_without_memory():
    settings = tropism.PPO(network=tropism.Network(recurrent="gru"))
    assert score(Dispatch, settings, 80_000, 300) >= 0.9 > Dispatch.score(Dispatch.MEMORYLESS)


def test_cartpole_carries_over_from_the_compiled_version_to_gymnasiums():
    agent = train("tropism/CartPole-v1", tropism.PPO(), 100_000)
    for env in ("tropism/CartPole-v1", "CartPole-v1"):
        assert tropism.evaluate(agent, env, episodes=10).mean >= 490


@pytest.mark.long
def test_catch_from_pixels():
    """A random policy gets -0.875."""
    agent = train("tropism/Catch-v0", tropism.PPO(), 40_000)
    assert tropism.evaluate(agent, "tropism/Catch-v0").mean >= 0.5
