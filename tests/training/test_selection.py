"""Which policy a run hands over, what selecting it costs, and what a run says of itself."""

import itertools
import shutil
import warnings
from pathlib import Path
from typing import ClassVar

import equinox as eqx
import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import tropism
from tests.samples.store import Tank
from tests.support import TWO, UNIT, Scripted, Spy, assert_same_runs, resume, train
from tropism import TropismError, TropismWarning
from tropism.metrics import significance
from tropism.metrics.accumulator import EpisodeStats
from tropism.storage.migrations import v2
from tropism.storage.runs import RunFolder
from tropism.storage.tensor_file import read_arrays, write_arrays

STEPS, PEAK, FALL = 12_000, range(2000, 8000), 8000
FELL = "far below its peak"


class Staged(Spy):
    """The logit of action 1 is `first`, from 2,000 steps on `then`, and from `turn` on `last`."""

    length: int = 500
    first: float = 0.0
    then: float = 9.0
    last: float = -9.0
    turn: float = float(FALL)

    def _at(self, actor, steps):
        logit = jnp.select([steps < 2000, steps < self.turn], [self.first, self.then], self.last)
        bias = jnp.stack([0.0, logit]).astype("f")
        return eqx.tree_at(lambda x: x.head.output.bias, actor, bias), steps

    def init(self, problem, key):
        return self._at(super().init(problem, key), jnp.zeros((), "i"))

    def policy(self, state):
        return state[0]

    def update(self, state, trajectory, key):
        return self._at(state[0], state[1] + trajectory.valid.sum()), {}


class Lever(gym.Env):
    """Five steps, each of which pays `price` for action 1, and noise that no seed repeats."""

    observation_space, action_space = UNIT, TWO

    def __init__(self, price=1.0, noise=0.0, length=5, api_key=None):
        self.price, self.noise, self.length = price, noise, length

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return [0.0], {}

    def step(self, action):
        self.t, Meter.steps = self.t + 1, Meter.steps + 1
        reward = self.price * action + self.noise * Meter.random.normal()
        return [0.0], reward, False, self.t == self.length, {}


class Meter:
    steps, random = 0, np.random.default_rng(0)


class CompiledLever:
    observation_space, action_space = UNIT, TWO

    def reset(self, key):
        return 0, jnp.zeros(1), {}

    def step(self, t, action, key):
        return t + 1, jnp.zeros(1), 1.0 * action, False, t == 4, {}


@pytest.fixture(autouse=True)
def _meter():
    Meter.steps, Meter.random = 0, np.random.default_rng(0)


def run(env=Lever, settings=None, steps=STEPS, **options):
    return train(env, settings or Staged(), steps, **{"envs": 1, **options})


def action(agent, **options):
    return agent.policy(**options)([0.0])


def load(path):
    return tropism.load(path, algorithm=Staged())


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (Lever, {}),
        (Lever, {"out": "run"}),
        (Lever, {"out": "run", "eval_episodes": 0}),
        (Lever(), {"out": "run"}),
        (Lever, {"steps": 10**6, "callback": lambda row: row["steps"] >= STEPS}),
        (CompiledLever(), {}),
        pytest.param(Lever, {"workers": 1}, marks=[pytest.mark.slow, pytest.mark.long]),
    ],
)
def test_a_run_that_collapses_hands_over_its_best_policy(env, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(TropismWarning, match=f"{FELL}.*from 5 .* to 0"):
        agent = run(env, **options)
    assert (agent.steps, action(agent), action(agent, last=True)) == (STEPS, 1, 0)
    assert agent.selection.steps in PEAK
    assert ("fresh episodes" in agent.selection.reason) == ("eval_episodes" not in options)
    assert f"{agent.selection.steps:,}" in repr(agent)
    assert Meter.steps <= 1.1 * STEPS
    agent.save("agent.safetensors")
    for path in ["agent.safetensors", *(["run"] if "out" in options else [])]:
        assert (load(path).steps, action(load(path)), action(load(path), last=True)) == (
            STEPS,
            1,
            0,
        )
        assert repr(load(path).selection) == repr(agent.selection)
    if "out" in options:
        assert (load("run/best.safetensors").steps in PEAK, action(load("run"))) == (True, 1)


def test_a_sound_run_keeps_its_last_policy_and_says_so(capsys):
    agent = tropism.train(Lever, Staged(last=9.0), steps=STEPS, envs=1)
    assert agent.selection.steps == STEPS
    assert "The last policy is used" in capsys.readouterr().err


@pytest.mark.parametrize(("length", "out"), [(100, False), (100, True), (900, True)])
@pytest.mark.filterwarnings(f"ignore:Training ended {FELL}")
def test_selecting_takes_at_most_a_tenth_of_the_steps(length, out, tmp_path):
    run(env_kwargs={"length": length}, out=tmp_path if out else None)
    assert STEPS < Meter.steps <= 1.1 * STEPS


@pytest.mark.filterwarnings(f"ignore:Training ended {FELL}")
def test_training_on_continues_from_the_last_state_and_keeps_the_best_as_a_candidate():
    agent, rows = run(), []
    run(settings=agent, steps=500, callback=rows.append)  # It is too short to play any episode.
    assert (rows[0]["return"], action(agent)) == (0, 1)
    run(settings=agent, steps=2000, env_kwargs={"price": -1})
    assert (agent.selection.steps, action(agent)) == (STEPS + 2500, 0)

    agent = run()
    agent.act([0.0])
    agent.observe([0.0], 0.0, True, False)
    assert action(agent) == 1
    agent.update()
    assert (agent.selection, action(agent)) == (None, 0)


@pytest.mark.filterwarnings(f"ignore:Training ended {FELL}")
def test_a_stop_or_a_kill_loses_neither_the_best_policy_nor_the_exact_course(tmp_path):
    def stop(row):
        if row["steps"] == 11_000:  # This is what a kill would leave.
            shutil.copytree(tmp_path / "parts", tmp_path / "killed")
            return True
        return False

    run(out=tmp_path / "whole")
    run(out=tmp_path / "parts", callback=stop)
    killed = load(tmp_path / "killed")
    assert (killed.steps, action(killed), killed.selection.steps in PEAK) == (0, 1, True)
    for name in ("parts", "killed"):
        assert action(resume(tmp_path / name, env=Lever, algorithm=Staged())) == 1
        assert_same_runs(tmp_path / name, tmp_path / "whole")


def test_noise_does_not_select_an_earlier_policy(tmp_path):
    """The first policy earns 0 and the last 5, with a deviation of 45."""
    settings = Staged(first=-9.0, then=-9.0, last=9.0, turn=5500.0)
    for seed in range(4):
        options = {"env_kwargs": {"noise": 20.0}, "eval_every": 1000, "out": tmp_path / str(seed)}
        assert action(run(settings=settings, steps=6000, seed=seed, **options)) == 1
        assert load(tmp_path / str(seed) / "best.safetensors").steps == 6000
    scores = [[row["evaluation"] for row in RunFolder(tmp_path / str(x)).rows()] for x in range(4)]
    assert any(max(x) > x[-1] for x in scores)


def test_a_trained_start_that_training_has_not_improved_needs_only_two_episodes():
    """Sampling earns the same throughout, and a tenth of the steps buys two episodes for each."""
    options = {"env_kwargs": {"length": 120}, "envs": 1}
    agent = train(Lever, Staged(first=0.01, then=-0.01, last=-0.01), 500, **options)
    assert train(Lever, agent, 6000, **options).selection.steps == 500
    assert (agent.policy()([0.0]), agent.policy(last=True)([0.0])) == (1, 0)


def test_handing_over_the_untrained_policy_is_warned_of():
    with pytest.warns(TropismWarning, match="untrained policy did better"):
        train(Lever, Staged(first=0.01, then=-0.01, last=-0.01), STEPS)


def test_the_starting_policy_is_a_candidate(tmp_path):
    agent = run(settings=Staged(turn=2500.0), steps=2000)
    run(settings=agent, steps=2000, out=tmp_path)
    assert (agent.selection.steps, action(agent), action(agent, last=True)) == (2000, 1, 0)
    assert load(tmp_path / "best.safetensors").steps == 2000


@pytest.mark.parametrize("change", [{"env_kwargs": {"price": -1}}, {"eval_env": lambda: Lever(-1)}])
def test_the_best_is_scored_again_when_the_task_changes(change, tmp_path):
    run(steps=4000, out=tmp_path, eval_every=1000)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some environments cannot be put back")
        agent = resume(tmp_path, env=Lever, algorithm=Staged(), steps=STEPS, **change)
    assert (action(agent), action(load(tmp_path / "best.safetensors"))) == (0, 0)


def test_the_peak_is_kept_when_the_environment_turns(tmp_path):
    """From the fall on, the earlier policy is the worse one."""
    count = itertools.count()

    def turning():
        return Scripted(lambda t: [0.0], lambda a, t: a * (1 if next(count) < FALL else -1))

    with pytest.warns(TropismWarning, match=f"{FELL}.*may have changed"):
        agent = run(turning, out=tmp_path)
    assert (action(agent), action(load(tmp_path / "best.safetensors"))) == (0, 1)


def test_a_simulator_of_which_one_may_exist_plays_the_comparison_itself(tmp_path):
    licences = [Lever(), Lever()]
    with pytest.warns(TropismWarning, match=FELL):
        assert "fresh" in run(lambda: licences.pop()).selection.reason
    assert len(licences) == 1
    with pytest.warns(TropismWarning, match=FELL), pytest.warns(match="No further environment"):
        assert "fresh" in run(lambda: licences.pop(), out=tmp_path).selection.reason


def test_a_best_policy_of_format_1_is_a_candidate_on_resuming(tmp_path):
    """Its checkpoints have no candidates. The sample's best is its last, so it is renumbered."""
    samples, folder = Path(__file__).parents[1] / "samples" / "release-1", tmp_path / "run"
    shutil.copytree(samples / "finished", folder)
    arrays, header = read_arrays(folder / "best.safetensors")
    assert (header["progress"]["best"]["at"], "evaluation" in header) == (header["steps"], False)
    write_arrays(folder / "best.safetensors", arrays, {**header, "steps": 96, "updates": 3})
    with warnings.catch_warnings(action="ignore"):  # The versions of libraries may differ.
        resume(folder, env=Tank, steps=192)
    assert RunFolder(folder).read_newest()[2]["progress"]["candidates"]["start"][0]["steps"] == 96


class Alternating(Lever):
    def step(self, action):
        changed, self.previous = self.t > 0 and action != self.previous, action
        return super().step(float(changed))


class Ending(Lever):
    """Action 1 ends the episode with the reward `end`, and action 0 costs 1."""

    spec: ClassVar = gym.envs.registration.EnvSpec("Ending-v0", max_episode_steps=40)

    def __init__(self, end):
        super().__init__(length=40)
        self.end = end

    def step(self, action):
        truncated = super().step(action)[3]
        return [0.0], self.end if action else -1.0, bool(action), truncated, {}


@pytest.mark.parametrize(
    ("env", "logits", "options", "message"),
    [
        (Alternating, (0.0, 0.1), {"steps": 6000}, "deterministic policy returns 0"),
        (Lever, (0.0, -0.01), {"eval_episodes": 0, "steps": 15_000}, "no better than random"),
        (lambda: Ending(-2.5), (-2.0, 0.0), {"eval_episodes": 0}, "end episodes early"),
        (lambda: Ending(-1.0), (-2.0, -0.5), {"eval_episodes": 0}, None),  # As in MountainCar.
        (lambda: Ending(0.0), (-2.0, 1.0), {}, None),  # As in Acrobot.
        (Lever, (0.0, -0.01), {"steps": 4000}, None),
    ],
)
def test_a_run_says_what_went_wrong_and_nothing_else(env, logits, options, message):
    with warnings.catch_warnings(record=True, action="always") as caught:
        run(env, Staged(first=logits[0], then=logits[1], last=logits[1]), **options)
    assert [message in str(x.message) for x in caught] == ([True] if message else [])


def test_episodes_that_keep_ending_in_a_penalty_are_warned_of():
    """They get no shorter, but the time limit shows that they could last."""

    def tripping(penalty):
        env = Scripted(lambda t: [0.0], ends=(True, False))

        def pay(action, t):
            env.length = env.np_random.integers(3, 9) if t == 0 else env.length
            return penalty if t + 1 == env.length else action - 2.0

        env.pay = pay
        return gym.wrappers.TimeLimit(env, 100)

    run(tripping(0.0), Staged(last=9.0))
    with pytest.warns(TropismWarning, match="early.*100% of them terminate.*can last 100"):
        run(tripping(-10.0), Staged(last=9.0))


def test_a_target_counts_only_beyond_the_noise():
    """The mean return is 5 from step 2,000 on, and one return has a deviation of 22."""
    given = {"settings": Staged(last=9.0), "env_kwargs": {"noise": 10.0}, "steps": 9000}
    rows = []
    assert run(target_return=5.5, callback=rows.append, eval_every=1000, **given).steps == 9000
    assert max(row["return"] for row in rows) > 5.5 < max(row["evaluation"] for row in rows)
    assert 2000 < run(target_return=1, **given).steps < 9000


def test_bounds_and_tests_agree_with_scipy():
    first, second = np.random.default_rng(0).normal([[1], [0]], 1, (2, 12))
    bound = stats.ttest_rel(first, second, alternative="greater").confidence_interval(0.99).low
    gain = significance.paired_differences(first, [*second, 99.0])
    assert significance.lower_bound(gain, 0.01) == pytest.approx(bound)
    chance = stats.ttest_rel(first, second, alternative="greater").pvalue
    assert significance.is_significant_gain(gain, 1.01 * chance)
    assert not significance.is_significant_gain(gain, 0.99 * chance)
    low = EpisodeStats(9, 0.0, 0, 72.0)  # Its standard error is 1.
    assert significance.exceeds(EpisodeStats(9, 9 * 4.1), low)
    assert not significance.exceeds(EpisodeStats(9, 9 * 3.9), low)


def test_an_episode_of_12000_steps_is_played_to_its_end(tmp_path):
    def costly(length=12_000):
        return Scripted(lambda t: [0.0], lambda a, t: -1000 * (t == 11_999) + 0.01, length=length)

    agent = run(costly, Staged(last=9.0), 13_000, eval_every=13_000, eval_episodes=1, out=tmp_path)
    assert agent.metrics["evaluation"] == pytest.approx(-880)
    assert tropism.evaluate(load(tmp_path).policy(), costly, episodes=1).mean == pytest.approx(-880)
    limited = gym.wrappers.TimeLimit(costly(None), 12_000)
    assert tropism.evaluate(lambda x: 0, limited, episodes=1).mean == pytest.approx(-880)
    with pytest.warns(TropismWarning, match="had not ended after 10,000 steps"):
        assert "evaluation" not in run(costly, steps=500, eval_every=500).metrics


@pytest.mark.parametrize("kind", [OSError, KeyboardInterrupt])
def test_an_exception_carries_the_agent(kind):
    def fail(row):
        if row["steps"] == 11_000:
            raise kind

    with pytest.raises(kind) as caught:
        run(callback=fail)
    assert (caught.value.agent.steps, action(caught.value.agent)) == (11_000, 1)
    assert "error.agent" in caught.value.__notes__[0]


def test_resume_asks_for_a_credential_and_keeps_the_other_arguments(tmp_path):
    given = {"env": Lever, "algorithm": Staged(), "steps": 3000}
    run(steps=2000, out=tmp_path, env_kwargs={"price": 3, "api_key": "sk-SECRET"})
    with pytest.raises(TropismError, match="withheld: api_key"):
        resume(tmp_path, **given)
    assert resume(tmp_path, env_kwargs={"api_key": "sk-OTHER"}, **given).metrics["return"] == 15
    assert RunFolder(tmp_path).resume_command.endswith("--env-arg api_key=...")
    assert not any(
        b"sk-" + x in y for x in (b"SE", b"OT") for y in RunFolder(tmp_path).files().values()
    )


def test_format_1_trees_count_as_trained_and_own_loops_keep_their_checkpoints_settings():
    for visits, updates in [(0.0, 0), (3.0, 1)]:
        header = {"steps": 0, "updates": 0}
        v2.selection(header, {"actor/head/output/visits": np.full(2, visits)})
        assert header["updates"] == updates
    own, trained = {"steps": None}, {"steps": 100}
    for description in (own, trained):
        v2.run_selection(description, {})
    assert (own["settings_apply"], "settings_apply" in trained) == (False, False)
