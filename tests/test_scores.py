"""Default settings on problems with known optima. `benchmarks/scores.py` has the full runs."""

import warnings

import pytest
from applied_tasks import Dispatch, Inventory, Thermostat

import tropism
from benchmarks import untidy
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


READINGS, PENALTIES = ["one reading of 1e5", "3% at -9999"], ["unavoidable 1e6 at 0.1%"]
SILENT = ["1.7e9 +- 5", "rewards + 1000", "tempting 1e6 at 1%", "worth it: 2 - 40 at 1%"]


@pytest.mark.parametrize("case", [*READINGS, *PENALTIES, *SILENT])
def test_untidy_values_learn_and_what_is_odd_is_named(case):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert untidy.score(case, "ppo", 0) > 0.97
    said = " ".join(str(warning.message) for warning in caught)
    assert ("observation.flow" in said and "missing=" in said) == (case in READINGS)
    assert ("penalties far below" in said) == (case in PENALTIES)
    assert not (said and case in SILENT)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::tropism.TropismWarning")
@pytest.mark.parametrize("case", ["rewards + 1000", "certain 1e6 in half the states"])
def test_dqn_learns_from_untidy_rewards_and_not_without_their_transform(case):
    assert untidy.score(case, "dqn", 0) > 0.97
    assert untidy.score(case, "dqn", 0, scale_rewards=False) < 0.9


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::tropism.TropismWarning")
def test_dqn_avoids_a_rare_penalty_only_where_it_can_occur():
    assert untidy.score("1e4 at 5% in half the states", "dqn", 0) > 0.97
