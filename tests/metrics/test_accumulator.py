"""What the drivers count of the episodes that end."""

import math

import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.support import TWO, UNIT, Cue, Scripted, Spy, resume, train
from tropism.metrics.accumulator import EpisodeStats, EpisodeWindow, MetricsAccumulator
from tropism.metrics.significance import standard_error
from tropism.spaces.space import Space
from tropism.storage import migrations


@pytest.fixture
def accumulators(monkeypatch):
    """Every accumulator from which a row is made."""
    found, row = [], MetricsAccumulator.row
    monkeypatch.setattr(MetricsAccumulator, "row", lambda x: found.append(x) or row(x))
    return found


def test_the_window_pools_its_intervals_as_numpy_does():
    returns = 1e9 + np.random.default_rng(0).normal(size=30) + np.repeat([0, 5, -3], 10)
    recent = EpisodeWindow(30)
    for interval in returns.reshape(3, 10):
        accumulator = MetricsAccumulator()
        for length, episode_return in enumerate(interval, 1):
            accumulator.add_episodes(
                EpisodeStats(1, episode_return, length, 0.0, length > 7, length)
            )
        recent.add(accumulator)
    expected = returns.std(ddof=1) / math.sqrt(30)
    assert standard_error(recent.total) == pytest.approx(expected, rel=1e-5)
    assert (returns**2).mean() - returns.mean() ** 2 != pytest.approx(returns.var(), rel=0.5)
    assert (recent.total.terminated, recent.total.longest, recent.mean_length) == (9, 10, 5.5)
    assert EpisodeWindow(30, map(list, recent.intervals)).total == recent.total
    assert standard_error(EpisodeWindow(30, [[1, 5.0, 1, 0.0, 0, 1]]).total) == math.inf


@pytest.mark.parametrize("compiled", [False, True])
def test_the_spread_of_large_returns(compiled, accumulators):
    env = Cue(bonus=1e4) if compiled else Scripted(pay=lambda action, t: 1e4 + action, length=1)
    Spy.take()
    train(env, Spy(), 400, envs=1)
    returns = Spy.take().reward.astype(float)
    assert accumulators[-1].squared_deviations == pytest.approx(400 * returns.var(), rel=5e-3)
    assert returns.var() > 0.2


def test_the_share_that_terminates_and_the_longest_episode(accumulators):
    class Uneven(Scripted):
        episodes = 0

        def reset(self, **options):
            self.episodes += 1
            self.length, self.ends = (5, (False, True)) if self.episodes % 4 else (1, (True, True))
            return super().reset(**options)

    assert train(Uneven(), Spy(), 32).metrics["terminated"] == 0.25
    assert accumulators[-1].longest == 5
    for terminated in (True, False):
        env = Cue(3, terminated=terminated, truncated=True)
        assert train(env, Spy(), 32, envs=1).metrics["terminated"] == terminated
        assert accumulators[-1].longest == 3


def test_what_format_1_did_not_count_is_not_made_up():
    progress = {"recent": [[4, 8.0, 10.0]]}
    header = {"progress": progress}
    migrations.v2.rollout(header, {})
    recent = EpisodeWindow(20, progress["recent"])
    total = recent.total
    assert (recent.mean_return, total.longest, standard_error(total)) == (2, 3, math.inf)
    assert math.isnan(total.terminated)


def test_a_wide_field_of_a_compiled_environment_gains_its_remainder():
    space = spaces.Dict(b=spaces.Box(0, 1e9, (), np.float64), a=UNIT, c=TWO)
    arrays = {f"progress/lanes/{i}": np.ones(3) for i in range(2 + 3 + 5)}
    migrations.v2.rollout({"observation_space": Space(space).to_json()}, arrays)
    assert [x.ndim for x in arrays.values()] == [1, 1, 1, 2, 1, 1, 1, 1, 1, 1]
    assert arrays["progress/lanes/3"][0].tolist() == [1, 0]


def info_of(agent):
    return {name[5:]: x for name, x in agent.metrics.items() if name.startswith("info/")}


class Marked(Scripted):
    """Episodes of four steps. Every fourth succeeds at its end, and every second has a bump."""

    def __init__(self, kind, only_when_true=False):
        super().__init__(inform=self.marks, length=4)
        self.kind, self.only_when_true, self.steps = kind, only_when_true, 0

    def marks(self, t):
        self.steps += t > 0
        marks = {"is_success": self.kind(self.steps % 16 == 0), "bump": self.steps % 8 == 2}
        return {name: x for name, x in marks.items() if x or not self.only_when_true}


SHARES = {"is_success": 0.25, "is_success/ever": 0.25, "bump": 0, "bump/ever": 0.5}


@pytest.mark.parametrize("kind", [bool, np.bool_, int, np.float32, np.atleast_1d])
def test_flags_are_reported_by_episode(kind):
    assert info_of(train(Marked(kind), Spy(), 32)) == SHARES


def test_a_flag_that_comes_only_when_it_is_true():
    shares = info_of(train(Marked(bool, only_when_true=True), Spy(), 32))
    assert shares == {**SHARES, "bump": 0.5}


def test_flags_in_your_own_loop_leave_out_an_aborted_episode():
    agent = tropism.Agent(Spy(), UNIT, TWO)
    for step in range(8):
        agent.act([0])
        agent.observe([0], 0, step in (3, 7), False, {"won": step == 7, "hit": step == 0, "x": 1})
        if step == 0:
            agent.abort_episode()
    assert info_of(agent) == {"x": 1, "won": 0.5, "won/ever": 0.5, "hit": 0, "hit/ever": 0}


def test_flags_of_workers_are_pooled():
    total, lucky, unlucky = (
        MetricsAccumulator(),
        MetricsAccumulator(episodes=1),
        MetricsAccumulator(episodes=3),
    )
    lucky.add_flag("won", 1, 1)
    total.add_experience(lucky)
    total.add_experience(unlucky)
    assert total.row()["info/won"] == 0.25


class Talkative(Cue):
    def step(self, state, action, key):
        t = state[1]
        info = {f"n{i}": i for i in range(100)} | {"is_success": 1.0 * (t == 10), "bump": t == 1}
        return *super().step(state, action, key)[:-1], info


def test_flags_of_a_compiled_environment_outlast_a_rollout_and_a_resume(tmp_path):
    with pytest.warns(tropism.TropismWarning, match="not reported: n98, n99") as caught:
        train(Talkative(11), Spy(), 8, envs=1, out=tmp_path, eval_episodes=0)
    assert len(caught) == 1
    with pytest.warns(tropism.TropismWarning, match="not reported"):
        found = info_of(resume(tmp_path, env=Talkative(11), algorithm=Spy(), steps=16))
    flags = {"is_success": 1, "is_success/ever": 1, "bump": 0, "bump/ever": 1}
    assert found == {f"n{i}": i for i in range(98)} | flags


def test_what_comes_at_an_episodes_end_has_precedence():
    def inform(t):
        return {f"n{i}": i for i in range(103)} | ({"score": 7, "won": 1} if t == 3 else {})

    with pytest.warns(tropism.TropismWarning, match="n100, n101, n102, n99, n98\\.") as caught:
        found = info_of(train(Scripted(inform=inform), Spy(), 32))
    assert len(caught) == 1
    assert found == {f"n{i}": i for i in range(98)} | {"score": 7, "won": 1, "won/ever": 1}


def test_anything_may_be_in_info():
    pandas = pytest.importorskip("pandas")

    class Hostile:
        def __getattr__(self, name):
            raise RuntimeError(name)

    info = {"one": pandas.Series([1.5]), "huge": 2**2000, 7: np.int8(3), "reward_success": 2}
    info |= {"frame": pandas.DataFrame({"a": [1]}), "absent": pandas.array([None], "Int64")}
    info |= {"hostile": Hostile(), "complex": np.complex64(1j), "none": None, "type": np.float32}
    found = info_of(train(Scripted(inform=lambda t: info), Spy(), 8))
    assert {name: x for name, x in found.items() if x} == {"one": 1.5, "7": 3, "reward_success": 2}
