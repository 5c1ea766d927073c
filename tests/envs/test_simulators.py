"""Simulators that cannot be copied, wrappers that cannot be used, and how resets are seeded."""

import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import tropism
from tests.support import TWO, UNIT, Scripted, Spy, resume, train
from tropism import TropismError, TropismWarning
from tropism.envs import seeding, shared_state
from tropism.envs.factory import open_envs
from tropism.envs.host import EnvList


class Guess(gym.Env):
    """Pays for the sign of what it last showed, which it keeps in `memory`."""

    observation_space, action_space = UNIT, TWO

    def __init__(self, memory=None):
        self.memory = {} if memory is None else memory
        self.closed = False

    def draw(self):
        return self.np_random.uniform(-1, 1, 1).astype("f")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.memory["x"], self.t = self.draw(), 0
        return self.memory["x"], {}

    def step(self, action):
        reward = float(action == (self.memory["x"][0] > 0))
        self.memory["x"], self.t = self.draw(), self.t + 1
        return self.memory["x"], reward, False, self.t == 4, {}

    def close(self):
        self.closed = True


def seen():
    return Spy.take().observation["observation"][:, 0].tolist()


def test_copies_that_share_state_give_way_to_one():
    memory, made = {}, []

    def make():
        return made.append(Guess(memory)) or made[-1]

    Spy.take()
    with pytest.warns(TropismWarning, match="share state.*envs=1"):
        train(make, Spy(), 64)
    rows = Spy.take()
    assert len(rows.reward) == 64
    assert (rows.reward == (rows.action == (rows.observation["observation"] > 0))[:, 0]).all()
    assert all(env.closed for env in made)
    with pytest.raises(TropismError, match=r"share state.*Pass envs=1"):
        train(make, Spy(), 8, envs=2)
    with pytest.raises(TropismError, match="share state"):
        train(VectorWrapper(SyncVectorEnv([make] * 2)), Spy(), 8)
    assert shared_state.interfere(EnvList([make()]), EnvList([make()]))
    assert not shared_state.interfere(EnvList([make()]), EnvList([Guess()]))


def test_a_vector_of_one_and_the_same_environment():
    env = Guess()
    with pytest.warns(TropismWarning, match="same environment more than once"):
        assert train(SyncVectorEnv([lambda: env] * 8), Spy(), 8).steps == 8
    with pytest.raises(TropismError, match="same environment more than once"):
        train(VectorWrapper(SyncVectorEnv([lambda: env] * 2)), Spy(), 8)


class Unseeded(Guess):
    def draw(self):
        return np.float32([random.SystemRandom().choice([-1, 1])])


class Global(Guess):
    def draw(self):
        return np.float32([np.random.uniform(-1, 1) * random.random()])  # noqa: NPY002


class Alternating(Guess):
    resets = 0

    def reset(self, **options):
        self.resets += 1
        return super().reset(**options)

    def draw(self):
        return np.float32([self.resets // 4 % 2])


@pytest.mark.parametrize("kind", [Guess, Unseeded, Global, Alternating])
def test_separate_copies_are_not_taken_for_shared(kind):
    before = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    assert shared_state.conflict(kind(), kind()) is None
    assert before == (random.getstate(), np.random.get_state()[1].tolist())  # noqa: NPY002


def test_sharing_is_found_though_the_seed_is_ignored():
    clock = {}

    class Clocked(Unseeded):
        t = property(lambda env: clock["t"], lambda env, t: clock.update(t=t))

    assert shared_state.conflict(Clocked(), Clocked()) == shared_state.SHARED_STATE_REASON
    memory = {}
    assert shared_state.conflict(Global(memory), Global(memory)) == shared_state.SHARED_STATE_REASON


def test_a_slow_simulator_is_tried_for_eight_steps(monkeypatch):
    monkeypatch.setattr(shared_state, "_SECONDS", 0)
    a, b = Scripted(), Scripted()
    assert shared_state.conflict(a, b) is None
    assert len(a.actions + b.actions) == 8


@pytest.mark.parametrize("where", ["making", "reset"])
def test_a_simulator_of_which_only_one_may_exist(where):
    holder = []

    class Licensed(Guess):
        def __init__(self):
            super().__init__()
            self.claim("making")

        def claim(self, now):
            if now == where and self not in holder:
                if holder:
                    raise OSError("no licence")
                holder.append(self)

        def reset(self, **options):
            self.claim("reset")
            return super().reset(**options)

        def close(self):
            holder[:] = [other for other in holder if other is not self]

    with pytest.warns(TropismWarning, match="no licence.*envs=1"):
        assert train(Licensed, Spy(), 8).steps == 8
    assert not holder
    with pytest.raises(TropismError, match=r"no licence.*workers"):
        train(Licensed, Spy(), 8, envs=2)
    assert not holder


@pytest.mark.slow
def test_in_a_worker_an_id_is_known_and_shared_state_is_refused(monkeypatch):
    memory = {}
    spec = gym.envs.registration.EnvSpec("here/Guess-v0", lambda: Scripted(inform=lambda t: {}))
    monkeypatch.setitem(gym.registry, spec.id, spec)

    class Remembering(gym.Wrapper):
        def reset(self, **options):
            memory["steps"] = 0
            return self.env.reset(**options)

        def step(self, action):
            memory["steps"] += 1
            return [memory["steps"]], *self.env.step(action)[1:]

    def make():
        return Remembering(gym.make("here/Guess-v0", disable_env_checker=True))

    with pytest.raises(TropismError, match=r"share state.*number of workers"):
        train(make, Spy(), 16, envs=2, workers=1)


class OldStep(Guess):
    def step(self, action):
        observation, reward, _, done, info = super().step(action)
        return observation, reward, done, info


class Dated(gym.Wrapper):
    def reset(self):
        return self.env.reset()


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gym.wrappers.TimeLimit(OldStep(), 9), r"step of OldStep.*terminated, truncated"),
        (lambda: Dated(Guess()), r"Dated must define reset\(self, \*, seed"),
        (lambda: gym.wrappers.TimeLimit(Dated(Guess()), 9), "Dated must define"),
        (lambda: gym.wrappers.NormalizeObservation(Guess()), "NormalizeObservation.*Remove it"),
        (lambda: gym.wrappers.NormalizeReward(Guess()), "NormalizeReward.*Remove it"),
    ],
)
def test_a_wrapper_that_cannot_work_is_named(make, message, vector):
    with pytest.raises(TropismError, match=message):
        train(VectorWrapper(SyncVectorEnv([make] * 2)) if vector else make, Spy(), 8)


def test_statistics_of_a_vector_are_refused_unless_they_are_frozen():
    env = gym.wrappers.vector.NormalizeObservation(SyncVectorEnv([Guess]))
    with pytest.raises(TropismError, match="NormalizeObservation"):
        train(env, Spy(), 8)
    env.update_running_mean = False
    assert train(env, Spy(), 8).updates == 1


@pytest.mark.parametrize("mode", AutoresetMode)
def test_infos_may_be_a_list(mode):
    vector = SyncVectorEnv([lambda: Scripted(inform=lambda t: {"t": t})], autoreset_mode=mode)
    Spy.take()
    row = train(gym.wrappers.vector.DictInfoToList(vector), Spy(length=6), 6).metrics
    assert row["info/t"] == 2
    assert Spy.take().next_observation["observation"][:, 0].tolist() == [1, 2, 3] * 2


def reusing():
    buffer = np.zeros(1, "f")
    return Scripted(lambda t: np.add(buffer * 0, t, out=buffer))


@pytest.mark.slow
@pytest.mark.long
def test_a_wrapped_asynchronous_vector_may_not_overwrite_final_observations():
    env = AsyncVectorEnv([reusing], context="spawn", autoreset_mode=AutoresetMode.SAME_STEP)
    try:
        with pytest.raises(TropismError, match="reuses the buffer"):
            train(VectorWrapper(env), Spy(), 8)
    finally:
        env.close()


def test_only_a_reused_buffer_is_overwritten():
    assert shared_state.reset_overwrites(reusing())
    assert not shared_state.reset_overwrites(Scripted())


class Entropic(Guess):
    """Its generator is out of sight, and is made anew in every reset."""

    def reset(self, *, seed=None, options=None):
        self.hidden = [np.random.default_rng(seed)]
        self.side = int(self.hidden[0].integers(2))
        return super().reset()

    def draw(self):
        return self.hidden[0].uniform(-1, 1, 1).astype("f")


@pytest.mark.parametrize("vector", [False, True])
def test_every_reset_is_seeded(vector):
    def run(seed):
        Spy.take()
        env = VectorWrapper(SyncVectorEnv([Entropic])) if vector else Entropic()
        train(env, Spy(), 32, seed=seed)
        return seen()

    assert run(0) == run(0)
    assert len({*run(0), *run(1)}) == len(run(0)) + len(run(1))


@pytest.mark.filterwarnings("ignore:.*learned nothing")
def test_a_simulator_that_draws_fresh_entropy_resumes_exactly(tmp_path):
    Spy.take()
    train(Entropic(), Spy(), 16)
    whole = seen()
    agent = train(Entropic(), Spy(), 16, out=tmp_path, eval_episodes=0, max_seconds=0)
    while agent.steps < 16:
        agent = resume(tmp_path, env=Entropic(), algorithm=Spy(), max_seconds=0)
    assert seen() == whole


class Days(Guess):
    """A seed sends it back to the start of its data, of which it shows a noisy position."""

    def __init__(self, by):
        super().__init__()
        self.by = by

    def reset(self, *, seed=None, options=None):
        self.cursor = 0 if seed is not None else self.cursor + (self.by == "reset")
        return super().reset(seed=seed)

    def step(self, action):
        self.cursor += self.by == "step" and self.t == 3
        return super().step(action)

    def draw(self):
        return self.cursor + super().draw() / 4


@pytest.mark.parametrize("by", ["reset", "step"])
def test_a_simulator_that_a_seed_rewinds_is_seeded_once(by):
    def days(env):
        Spy.take()
        train(env, Spy(), 24)
        return np.round(seen()[::4]).tolist()

    assert days(Days(by))[-3:] in ([3, 4, 5], [2, 3, 4])
    insisting = Days(by)
    insisting.metadata = {"seed_every_reset": True}
    assert days(insisting) == [0] * 6


def test_a_slow_seeded_reset_is_pointed_out(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(seeding, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    class Reloading(Guess):
        def reset(self, *, seed=None, options=None):
            now[0] += seed is not None
            return super().reset(seed=seed)

    with pytest.warns(TropismWarning, match="longer to reset with a seed.*seed_every_reset"):
        train(Reloading(), Spy(), 8)
    Reloading.metadata, now[0] = {"seed_every_reset": False}, 0
    train(Reloading(), Spy(), 16)
    assert now == [1]


def test_gymnasiums_own_environments_need_no_trial():
    with open_envs("CartPole-v1", 2, 2, None) as envs:
        assert not any(env.get_wrapper_attr("has_reset") for env in envs.envs)


@pytest.mark.parametrize("info", [{}, {"action_mask": [1, 1]}])
def test_check_suggests_a_mask_to_an_environment_that_raises_without_one(info):
    env = Scripted(pay=lambda action, t: {0: 1.0}[action], inform=lambda t: info)
    with pytest.raises(KeyError) as caught:
        tropism.check(env)
    assert ("action_masks()" in "".join(getattr(caught.value, "__notes__", ()))) == (not info)
