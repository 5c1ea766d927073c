"""What the drivers count of the episodes that end."""

import math

import numpy as np
import pytest

from tests.support import Cue, Scripted, Spy, train
from tropism.reports.tally import Episodes, Recent, Tally
from tropism.storage import migrations


@pytest.fixture
def tallies(monkeypatch):
    """Every tally from which a row is made."""
    found, row = [], Tally.row
    monkeypatch.setattr(Tally, "row", lambda tally: found.append(tally) or row(tally))
    return found


def test_recent_pools_its_stretches_as_numpy_does():
    returns = 1e9 + np.random.default_rng(0).normal(size=30) + np.repeat([0, 5, -3], 10)
    recent = Recent(30)
    for stretch in returns.reshape(3, 10):
        tally = Tally()
        for length, earned in enumerate(stretch, 1):
            tally.add_episodes(Episodes(1, earned, length, 0.0, length > 7, length))
        recent.add(tally)
    expected = returns.std(ddof=1) / math.sqrt(30)
    assert recent.standard_error == pytest.approx(expected, rel=1e-5)
    assert (returns**2).mean() - returns.mean() ** 2 != pytest.approx(returns.var(), rel=0.5)
    assert (recent.terminated_share, recent.longest, recent.mean_length) == (0.3, 10, 5.5)
    assert Recent(30, map(list, recent.stretches)).standard_error == recent.standard_error
    assert Recent(30, [[1, 5.0, 1, 0.0, 0, 1]]).standard_error == math.inf


@pytest.mark.parametrize("compiled", [False, True])
def test_the_spread_of_large_returns(compiled, tallies):
    env = Cue(bonus=1e4) if compiled else Scripted(pay=lambda action, t: 1e4 + action, length=1)
    Spy.take()
    train(env, Spy(), 400, envs=1)
    returns = Spy.take().reward.astype(float)
    assert tallies[-1].squared_deviations == pytest.approx(400 * returns.var(), rel=5e-3)
    assert returns.var() > 0.2


def test_the_share_that_terminates_and_the_longest_episode(tallies):
    class Uneven(Scripted):
        episodes = 0

        def reset(self, **options):
            self.episodes += 1
            self.length, self.ends = (5, (False, True)) if self.episodes % 4 else (1, (True, True))
            return super().reset(**options)

    assert train(Uneven(), Spy(), 32).metrics["terminated"] == 0.25
    assert tallies[-1].longest == 5
    for terminated in (True, False):
        env = Cue(3, terminated=terminated, truncated=True)
        assert train(env, Spy(), 32, envs=1).metrics["terminated"] == terminated
        assert tallies[-1].longest == 3


def test_what_format_1_did_not_count_is_not_made_up():
    progress = {"recent": [[4, 8.0, 10.0]]}
    header = {"progress": progress}
    migrations.v2_rollout.agent(header, {})
    recent = Recent(20, progress["recent"])
    assert (recent.mean_return, recent.longest, recent.standard_error) == (2, 3, math.inf)
    assert math.isnan(recent.terminated_share)
