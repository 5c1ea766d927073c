import math

import numpy as np
import pytest
from scipy import stats

from tropism import PPO
from tropism.experiments.tune_report import Trial, Tuning, winner_is_worse
from tropism.metrics.statistics import Summary

DRAWS = 2000


def test_three_seeds_give_students_interval():
    """The mean is 3, the standard error is the root of 7/3, and the table has 4.303."""
    assert Summary("", [1, 2, 6]).interval == pytest.approx((-3.572, 9.572), abs=1e-3)
    assert Summary("", [1]).interval == (-math.inf, math.inf)


def test_many_seeds_give_the_interval_of_the_trimmed_mean_despite_an_outlier():
    scores = [*np.random.default_rng(0).normal(size=41), 1e9]
    summary = Summary("PPO", scores)
    assert summary.interquartile_mean == pytest.approx(stats.trim_mean(scores, 0.25))
    reference = stats.mstats.trimmed_mean_ci(scores, (0.25, 0.25))
    assert summary.interval == pytest.approx(tuple(reference), abs=0.03)


def test_middle_scores_that_tie_do_not_close_the_interval():
    assert Summary("", [500, 500, 500, 500, 20]).interval[0] < 300


@pytest.mark.parametrize("seeds", [2, 3, 4, 5, 10, 30])
def test_the_interval_holds_its_level(seeds):
    """One standard error of the share is 0.005. The normal quantile serves as a control."""
    samples = np.random.default_rng(seeds).normal(size=(DRAWS, seeds))
    intervals = np.array([Summary("", x).interval for x in samples])
    assert 0.935 < np.mean((intervals[:, 0] < 0) & (intervals[:, 1] > 0)) < 0.995
    if seeds <= 5:
        assert np.mean(abs(samples.mean(1)) < 1.96 * stats.sem(samples, 1)) < 0.9


def verdict(winner, defaults):
    trials = [Trial(0, "complete", {1: 0.0}, 1, {})]
    return str(Tuning(PPO(), trials, Summary("", winner), Summary("", defaults), 0))


def test_a_gain_is_claimed_only_beyond_the_noise():
    pairs = np.random.default_rng(0).normal(size=(400, 2, 3)).tolist()
    assert np.mean(["did better" in verdict(*x) for x in pairs]) < 0.025
    assert "did better" in verdict([10, 11, 12], [1, 2, 3])
    assert "do not show" in verdict([10], [1])
    assert "did worse" in verdict([1, 2, 3], [2, 3, 4])


def test_settings_that_diverge_lose():
    sound, diverging = Summary("", [1, 1]), Summary("", [9, math.nan])
    assert winner_is_worse(diverging, sound)
    assert not winner_is_worse(sound, diverging)
    assert "1 of 2 seeds have no score" in str(diverging)
