"""Small environments with known answers, and ways to look inside an agent."""

import contextlib
import os
import re
import signal
from typing import Any, ClassVar

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
from gymnasium import spaces

import tropism
from tropism.algorithms import Algorithm
from tropism.algorithms.common.base import actor_for
from tropism.nn.backbone import Backbone
from tropism.nn.heads import ProductHead
from tropism.spaces.actions import ActionSpace
from tropism.spaces.box import BoxLeaf
from tropism.spaces.discrete import BinaryLeaf, DiscreteLeaf
from tropism.spaces.masks import split_mask
from tropism.spaces.space import Space
from tropism.spaces.validation import read_observation
from tropism.storage.naming import name_arrays
from tropism.storage.runs import RunFolder
from tropism.storage.tensor_file import read_arrays

SMALL = tropism.Network(hidden=(16,))
UNIT = spaces.Box(-1, 1, (1,))
TWO = spaces.Discrete(2)


def train(env, algorithm, steps, **options):
    return tropism.train(env, algorithm, steps=steps, progress=False, **options)


def arrays(agent):
    return name_arrays(agent._core.learner.state)


def assert_same_arrays(a, b, **tolerance):
    a, b = (x if isinstance(x, dict) else arrays(x) for x in (a, b))
    assert a.keys() == b.keys()
    for name in a:
        check = np.testing.assert_allclose if tolerance else np.testing.assert_array_equal
        check(a[name], b[name], err_msg=name, **tolerance)


class Spy(Algorithm):
    """Plays uniformly at random, and keeps the valid rows of each trajectory in `seen`."""

    seen: ClassVar[list[Any]] = []
    length: int = 8

    def rollout_length(self, envs):
        return self.length

    def init(self, problem, key):
        backbone = Backbone(self.network.replace(hidden=()), problem.observations, key)
        head = ProductHead(backbone.size, problem.actions, "gaussian", 1.0, key)
        return actor_for(self, problem, backbone, head, key)

    def policy(self, state):
        return state

    def update(self, state, trajectory, key):
        jax.debug.callback(lambda rows: Spy.seen.append(jax.tree.map(np.array, rows)), trajectory)
        return state, {}

    @classmethod
    def take(cls, env=0):
        """One environment's valid steps since the last call, joined."""
        jax.effects_barrier()
        seen, cls.seen = cls.seen, []
        parts = [jax.tree.map(lambda x, t=t: x[t.valid[:, env], env], t) for t in seen]
        return jax.tree.map(lambda *xs: np.concatenate(xs), *parts) if parts else None


class Scripted(gym.Env):
    """Shows `observe(t)` at step t of an episode of `length` steps, and pays `pay(action, t)`."""

    def __init__(
        self,
        observe=lambda t: np.array([t], np.float32),
        pay=lambda action, t: 1.0,
        inform=lambda t: {},
        length=3,
        ends=(False, True),
        observation_space=UNIT,
        action_space=TWO,
    ):
        self.observation_space, self.action_space = observation_space, action_space
        self.observe, self.pay, self.inform = observe, pay, inform
        self.length, self.ends = length, ends
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(0), self.inform(0)

    def step(self, action):
        self.actions.append(action)
        reward = self.pay(action, self.t)
        self.t += 1
        ends = self.ends if self.t == self.length else (False, False)
        return self.observe(self.t), reward, *ends, self.inform(self.t)


class Faulty(Scripted):
    """Fails after `at` steps of an episode: always, or if it is the one to create the file."""

    def __init__(self, fault, once, at):
        super().__init__(length=5)
        self.fault, self.once, self.at = fault, once, at

    def step(self, action):
        if self.t == self.at:
            with contextlib.suppress(FileExistsError):
                if self.once is not None:
                    self.once.touch(exist_ok=False)
                self._fail()
        return super().step(action)

    def _fail(self):
        if self.fault == "exit":
            os._exit(3)
        elif self.fault == "hang":
            re.match("(a+)+b", "a" * 99)  # This holds the interpreter's lock.
        elif self.fault == "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        raise OSError("the solver broke")


class Cue(eqx.Module):
    """Compiled. A cue of -1 or 1 shows on the first step; the last action must have its sign.

    That earns `unit`, and every step earns `bonus`. The second observed field is constant. Numbers
    are held as arrays, so that all variants share one compiled program.
    """

    length: Any = eqx.field(converter=np.asarray, default=1)
    center: Any = eqx.field(converter=np.float32, default=0.0)
    spread: Any = eqx.field(converter=np.float32, default=1.0)
    unit: Any = eqx.field(converter=np.float32, default=1.0)
    bonus: Any = eqx.field(converter=np.float32, default=0.0)
    terminated: Any = eqx.field(converter=np.asarray, default=True)
    truncated: Any = eqx.field(converter=np.asarray, default=False)
    continuous: bool = eqx.field(static=True, default=False)

    observation_space: ClassVar = spaces.Box(-np.inf, np.inf, (2,))

    @property
    def action_space(self):
        return UNIT if self.continuous else TWO

    def _show(self, cue, t):
        return jnp.array([self.center + self.spread * cue * (t == 0), 7.0])

    def reset(self, key):
        cue = jax.random.rademacher(key, ())
        return (cue, 0), self._show(cue, 0), {}

    def step(self, state, action, key):
        cue, t = state
        last = t + 1 == self.length
        reward = self.bonus + self.unit * last * ((action.sum() > 0) == (cue > 0))
        ends = last & self.terminated, last & self.truncated
        return (cue, t + 1), self._show(cue, t + 1), reward, *ends, {}

    def score(self, agent):
        mean = tropism.evaluate(agent, self, episodes=60).mean
        return (mean - float(self.bonus) * self.length) / float(self.unit)


def loop(terminated, truncated, **options):
    """One state and a reward of 1, ended after 3 steps by the given flags."""
    return Cue(3, 0, 0, 0, 1, terminated, truncated, **options)


class Tangle:
    """Compiled, and the default fixture: nested, mixed and masked, with both kinds of ending.

    It has no randomness, so every driver meets the same states. An action that is illegal or out of
    bounds gets a NaN reward, which every driver refuses.
    """

    observation_space = spaces.Dict(
        sensors=spaces.Tuple((spaces.Box(0, 2e5, (2,)), spaces.Discrete(3, start=-1))),
        flags=spaces.MultiBinary((2, 2)),
        gears=spaces.MultiDiscrete([[2], [3]]),
    )
    action_space = spaces.Dict(
        tool=spaces.Discrete(3, start=-1),
        rest=spaces.Tuple((spaces.Box(10, 20, (2,)), spaces.MultiBinary(2))),
        gears=spaces.MultiDiscrete([2, 3]),
    )

    def __init__(self, action_space=None):
        if action_space is not None:
            self.action_space = action_space

    def _show(self, t, level):
        observation = {
            "sensors": (jnp.array([1e5 + level, t]), t % 3 - 1),
            "flags": (jnp.arange(4) == t % 4).reshape(2, 2),
            "gears": jnp.array([[t % 2], [t % 3]]),
        }
        masks = {
            "tool": jnp.arange(3) != t % 3,
            "rest": (None, jnp.arange(2) != t % 2),
            "gears": (jnp.ones(2, bool), jnp.arange(3) != t % 3),
        }
        return observation, {"action_mask": {k: masks[k] for k in self.action_space if k in masks}}

    def reset(self, key):
        return (0, 0.0), *self._show(0, 0.0)

    def step(self, state, action, key):
        t, level = state
        tool, gears = action.get("tool", (t + 1) % 3 - 1), action.get("gears", [0, (t + 1) % 3])
        speed, bits = action.get("rest", (action.get("speed"), jnp.zeros(2)))
        speed = jnp.full(2, 15.0) if speed is None else speed
        illegal = (tool + 1 == t % 3) | (gears[1] == t % 3) | (bits[t % 2] == 1)
        illegal |= jnp.any((speed < 10) | (speed > 20))
        reward = jnp.where(illegal, jnp.nan, tool - jnp.abs(speed[0] - 12) / 4 + bits.sum())
        level = level + tool + jnp.round(speed[0] - 15)
        observation, info = self._show(t + 1, level)
        return (t + 1, level), observation, reward, level > 4, t == 6, info


def random_legal(actions, rng):
    """A random action vector for an `ActionSpace`, with Box parts well beyond -1..1."""
    draw = {
        BoxLeaf: lambda leaf: rng.normal(0, 3, leaf.size),
        DiscreteLeaf: lambda leaf: rng.integers(leaf.counts.ravel()),
        BinaryLeaf: lambda leaf: rng.integers(2, size=leaf.size),
    }
    return np.concatenate([draw[type(leaf)](leaf) for leaf in actions.leaves], dtype=np.float32)


def resume(folder, **options):
    return tropism.resume(folder, progress=False, **options)


def timeless(rows):
    return [{name: x for name, x in row.items() if "second" not in name} for row in rows]


def assert_same_runs(a, b):
    """The same last checkpoint and best policy, bit for bit, and the same rows but for times."""
    a, b = RunFolder(a), RunFolder(b)
    assert timeless(a.rows()) == timeless(b.rows())
    assert_same_arrays(a.read_newest()[1], b.read_newest()[1])
    assert a.best.exists() == b.best.exists()
    if a.best.exists():
        assert_same_arrays(read_arrays(a.best)[0], read_arrays(b.best)[0])


def scrambled(settings, env, spread=0.3):
    """A policy with random weights, and with the statistics and masks of a few episodes."""
    agent = tropism.Agent(settings, env.observation_space, env.action_space)
    learner, random, seen = agent._core.learner, np.random.default_rng(0), []
    for seed in range(8):
        observation, info = env.reset(seed=seed)
        reading = read_observation(learner.problem, observation, info, None, None)
        seen.append(reading.fields)
    actor = learner.actor

    fields = learner.problem.observations.fields(list(map(np.array, zip(*seen, strict=True))))
    spread_out = {name: np.array(x, float) for name, x in fields.items()}
    for leaf in learner.problem.observations.leaves:
        if isinstance(leaf, BoxLeaf) and not leaf.wide:
            spread_out[leaf.name] += random.normal(size=spread_out[leaf.name].shape)
    normalizer = jax.jit(type(actor.normalizer).update)(
        actor.normalizer, spread_out, np.ones(8, bool), None
    )
    parameters = jax.tree.map(
        lambda x: random.normal(0, spread, x.shape).astype("f") if x.dtype == "f" else x,
        actor.parameters,
    )
    actor = actor.with_parameters(parameters).with_normalizer(normalizer)
    return tropism.Policy(actor, reading.masked, None)


def assert_same_exported(policy, env, file, episodes=3):
    """Export, and play whole episodes: choices equal, numbers within 1e-4 of their range."""
    policy.export(file, valid=True)
    session = onnxruntime.InferenceSession(file)
    shapes = {x.name: x.shape for x in session.get_inputs()}
    space, actions = Space(env.observation_space), ActionSpace(env.action_space)
    for seed in range(episodes):
        (observation, info), done = env.reset(seed=seed), policy.reset()
        feed = {"carry": np.zeros((1, shapes["carry"][1]), "f")} if "carry" in shapes else {}
        while not done:
            for leaf, x in zip(space.leaves, space.split(observation), strict=True):
                feed[leaf.name] = np.asarray(x, leaf.dtype)[None]
            for name, flags in split_mask(actions, info.get("action_mask")).items():
                feed[name.replace("action", "action_mask", 1)] = flags.astype(bool)[None]
            *outputs, valid = session.run(None, feed)
            assert valid.tolist() == [True]
            feed = {"carry": outputs.pop()} if "carry" in shapes else {}
            expected = actions.split(policy(observation, info))
            for leaf, ours, (theirs,) in zip(actions.leaves, expected, outputs, strict=True):
                assert np.asarray(theirs) in leaf.space
                assert theirs.dtype == leaf.dtype
                span = 0
                if isinstance(leaf, BoxLeaf):
                    span = leaf.space.high.astype(float) - leaf.space.low if leaf.bounded else 2
                assert np.all(abs(np.asarray(ours, float) - theirs) <= 1e-4 * span), leaf.name
            observation, _, *ends, info = env.step(actions.join(x[0] for x in outputs))
            done = any(ends)
