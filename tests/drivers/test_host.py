"""What the host driver records, seen through an algorithm that only keeps its trajectories."""

import itertools

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import tropism
from tests.support import UNIT, Scripted, Spy, arrays, assert_same_arrays, train
from tropism import TropismError
from tropism.envs import shared_state

MASKS = np.array([[1, 0, 0], [0, 1, 1], [0, 0, 1], [1, 1, 0]], np.int8)


class Counter(Scripted):
    """Shows and pays its step count, and raises on an illegal action."""

    def __init__(self, source="info", length=3):
        space = spaces.Dict(t=spaces.Box(0, 9, (1,)))
        if source == "observation":
            space["action_mask"] = spaces.MultiBinary(3)
        if source == "method":
            self.action_masks = lambda: MASKS[self.t]
        super().__init__(
            observe=lambda t: {"t": np.array([t], "f"), **self.mask(t, source == "observation")},
            inform=lambda t: self.mask(t, source == "info"),
            pay=self.check,
            length=length,
            observation_space=space,
            action_space=spaces.Discrete(3, start=-1),
        )

    def mask(self, t, shown):
        return {"action_mask": MASKS[t]} if shown else {}

    def check(self, action, t):
        if not MASKS[t][action + 1]:
            raise AssertionError(f"illegal action {action} at step {t}")
        return t + 1.0


def assert_counts(rows, length):
    t = np.arange(len(rows.reward)) % length
    np.testing.assert_array_equal(rows.observation["observation.t"][:, 0], t)
    np.testing.assert_array_equal(rows.next_observation["observation.t"][:, 0], t + 1)
    np.testing.assert_array_equal(rows.reward, t + 1)
    np.testing.assert_array_equal(rows.first, t == 0)
    np.testing.assert_array_equal(rows.truncated, t == length - 1)
    np.testing.assert_array_equal(rows.mask, MASKS[t])
    assert not rows.terminated.any()


@pytest.mark.parametrize("source", ["observation", "info", "method"])
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrapped", [False, True])
def test_every_autoreset_mode_and_mask_source_gives_the_same_transitions(
    source, mode, wrapped, monkeypatch
):
    """A wrapper makes Tropism go through the vector environment's own stepping."""
    monkeypatch.setattr(
        shared_state, "conflict", lambda a, b: None
    )  # Its steps would be counted too.
    lengths = (3, 1)
    vector = SyncVectorEnv([lambda n=n: Counter(source, n) for n in lengths], autoreset_mode=mode)
    env = VectorWrapper(vector) if wrapped else vector
    agent = train(env, Spy(), 60)
    assert agent.steps == sum(len(single.actions) for single in vector.envs) >= 60
    jax.effects_barrier()
    seen = Spy.seen
    for env_index, length in enumerate(lengths):
        Spy.seen = seen
        rows = Spy.take(env_index)
        assert len(rows.reward) == len(vector.envs[env_index].actions)
        assert_counts(rows, length)
    assert tropism.evaluate(agent, env, episodes=3).returns.tolist() == [6, 1, 6]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["info", "method"])
@pytest.mark.long
def test_an_asynchronous_vector(source):
    env = AsyncVectorEnv([lambda: Counter(source)] * 2, context="spawn")
    try:
        for form in (env, VectorWrapper(env)):
            train(form, Spy(), 32)
            assert_counts(Spy.take(1), 3)
    finally:
        env.close()


def test_gymnasiums_native_vector_cartpole():
    agent = train(gym.make_vec("CartPole-v1", 4, "vector_entry_point"), Spy(length=50), 400)
    rows = Spy.take()
    assert rows.terminated.sum() >= 2
    assert (rows.reward == 1).all()
    assert np.all(abs(rows.observation["observation"][rows.first]) <= 0.05)
    assert agent.metrics["return"] == agent.metrics["length"]


@pytest.mark.parametrize("vector", [False, True])
def test_a_mask_that_goes_missing_is_an_error(vector):
    def make(lost):
        return Scripted(inform=lambda t: {} if t == lost else {"action_mask": np.ones(2, bool)})

    env = SyncVectorEnv([lambda: make(None), lambda: make(2)])
    with pytest.raises(TropismError, match=r"environment 1, at step 2.*mask for action is missing"):
        train(VectorWrapper(env) if vector else env, Spy(), 16)


def test_no_legal_action_is_an_error_unless_the_observation_is_final():
    def env(length):
        return Scripted(inform=lambda t: {"action_mask": [t < 3] * 2}, length=length)

    train(env(3), Spy(), 8)
    assert Spy.take().terminated.tolist() == [False, False, True] * 2 + [False] * 2
    with pytest.raises(TropismError, match=r"environment 0, at step 3.*no legal action"):
        train(env(4), Spy(), 8)


@pytest.mark.parametrize("vector", [False, True])
def test_action_masks_may_be_a_property_that_fails_after_termination(vector):
    class Queue(Scripted):
        @property
        def action_masks(self):
            return [[1, 0], [0, 1], [1, 0]][self.t]

    env = Queue(ends=(True, False))
    train(VectorWrapper(SyncVectorEnv([lambda: env])) if vector else env, Spy(), 8)
    assert env.actions[:6] == [0, 1, 0] * 2


def test_training_twice_joins_no_episodes():
    env = Scripted(length=5)
    train(env, train(env, Spy(), 8), 8)
    rows = Spy.take()
    assert rows.observation["observation"][:, 0].tolist() == [0, 1, 2, 3, 4, 0, 1, 2] * 2
    assert (rows.next_observation["observation"] == rows.observation["observation"] + 1).all()
    assert np.flatnonzero(rows.first).tolist() == [0, 5, 8, 13]


def test_the_hosts_terminations_and_time_limits_arrive_apart():
    for ends in itertools.product([False, True], repeat=2):
        train(Scripted(length=8, ends=ends), Spy(), 8)
        rows = Spy.take()
        assert (rows.terminated[-1], rows.truncated[-1]) == ends


@pytest.mark.parametrize("wrap", [None, SyncVectorEnv, VectorWrapper])
def test_an_environment_that_reuses_one_buffer(wrap):
    def run(keep):
        def make():
            buffer, space = np.zeros(10_000, "f"), spaces.Box(0, 9, (10_000,))
            return Scripted(
                lambda t: keep(np.add(buffer * 0, t, out=buffer)), observation_space=space
            )

        env = wrap and SyncVectorEnv([make], copy=False, autoreset_mode=AutoresetMode.SAME_STEP)
        settings = tropism.PPO(rollout_steps=8, epochs=1, network=tropism.Network(hidden=()))
        return train(VectorWrapper(env) if wrap is VectorWrapper else env or make(), settings, 16)

    assert_same_arrays(run(lambda x: x), run(np.copy))


def test_an_environment_may_change_its_action_in_place():
    def double(action, t):
        action *= 2
        return 0.0

    env = Scripted(pay=double, action_space=spaces.Box(-1, 1, (2,)))
    train(env, Spy(), 8)
    np.testing.assert_array_equal(Spy.take().action.clip(-1, 1) * 2, env.actions)


def test_an_image_in_a_dict_stays_uint8():
    space = spaces.Dict(screen=spaces.Box(0, 255, (3, 8, 8), np.uint8), x=UNIT)
    env = Scripted(lambda t: {"screen": np.full((3, 8, 8), t), "x": 5}, observation_space=space)
    train(env, Spy(), 8)
    assert Spy.take().next_observation["observation.screen"].dtype == np.uint8


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        ({"observe": lambda t: [np.nan if t == 2 else 0]}, "step 2.*observation must be finite"),
        ({"pay": lambda a, t: np.inf if t == 1 else 0}, "step 2.*reward must be finite"),
        ({"pay": lambda a, t: [1, 2]}, "step 1.*reward must be a single value"),
        ({"ends": (None, False)}, "step 3.*terminated must be a number"),
        ({"observe": lambda t: [0, 0]}, "step 0.*shape"),
    ],
)
def test_bad_values_leave_the_agent_untouched_and_usable(broken, message):
    agent = train(Scripted(), tropism.PPO(rollout_steps=8, epochs=1, network={"hidden": ()}), 8)
    before = arrays(agent)
    with pytest.raises(TropismError, match=f"environment 0, at {message}"):
        train(Scripted(**broken), agent, 8)
    assert_same_arrays(before, agent)
    assert train(Scripted(), agent, 8).updates == 2


def test_seeds_share_no_environment_stream():
    starts = []
    for seed in (0, 1):
        env = gym.make_vec("CartPole-v1", 4, "sync")
        train(env, Spy(), 1, seed=seed)
        starts += [single.np_random_seed for single in env.envs]
    assert len(set(starts)) == 8
