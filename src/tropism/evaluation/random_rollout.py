"""Runs an environment with random actions, and records what `check` reports on."""

import copy
import hashlib
import time
from collections import Counter
from typing import Any

import numpy as np

from tropism.core.types import HostArray
from tropism.envs.host import HostEnvs
from tropism.evaluation import field_checks
from tropism.evaluation.history import Step, is_small_enough
from tropism.spaces.leaf import Leaf
from tropism.spaces.masks import draw_action, find_mask
from tropism.spaces.problem import Problem
from tropism.spaces.validation import TimeStep, locate_error
from tropism.utils.errors import TropismError

_MAX_SAMPLED_SIZE = 512
"""The size of the largest field whose values are stored, to search them for missing-value codes."""
_MAX_SAMPLED_ITEMS = 8


class RandomRollout:
    """Takes random legal actions, and records what the environments return."""

    def __init__(self, problem: Problem, envs: HostEnvs) -> None:
        self.problem, self.envs = problem, envs
        # This seed differs from every environment's, so that they share no random stream.
        self._rng = np.random.default_rng(envs.size)
        self._actions: list[Any] = [None] * envs.size
        self._vectors: list[Any] = [None] * envs.size
        self._episode_returns, self._episode_lengths = [0.0] * envs.size, [0] * envs.size
        self._last_arrays: dict[tuple[int, str], tuple[HostArray, HostArray]] = {}
        self.seconds, self.iterations = 0.0, 0
        self.masked: set[str] = set()
        self.mask_source = ""
        self.ranges: dict[str, tuple[HostArray, HostArray]] = {}
        self.sizes: dict[str, tuple[int, int]] = {}
        """The least and the most items of each set whose size varies."""
        self.counts: dict[str, int] = {}
        """The sizes of the sets in the first environment's latest observation."""
        space = problem.observations
        parts = [space, *(items.item for items in space.sets.values())]
        self.boxes = {name: leaf for part in parts for name, leaf in part.boxes.items()}
        self.samples: dict[str, list[HostArray]] = {}
        self._fields: list[list[HostArray]] = [[] for _ in range(envs.size)]
        self.out_of_bounds, self.reused = Counter[str](), set[str]()
        self.wrong_dtypes: dict[str, str] = {}
        self.rewards: list[float] = []
        self.episodes: list[tuple[float, int, bool]] = []
        """Each episode's return, length, and whether it terminated."""
        self.steps: list[list[Step]] = []
        """The steps of each episode, if the observation is small enough to keep."""
        self._open_episodes: list[list[Step]] = [[] for _ in range(envs.size)]
        self._keeps_steps = is_small_enough(problem)
        self.digests: list[bytes] = []
        """A hash of each of the first environment's time steps."""
        self.episode_actions: list[Any] = []
        """The first environment's actions since its last reset."""

    def run(self, steps: int, seconds: float, seed: int = 0) -> None:
        deadline = time.monotonic() + seconds
        self.envs.reset(seed, self)
        self.seconds = 0.0  # The first reset is not timed, so its checks must not be subtracted.
        while len(self.rewards) < steps and (time.monotonic() < deadline or not self.iterations):
            self.seconds -= time.perf_counter()
            try:
                self.envs.restart(self)
                self.episode_actions.append(copy.deepcopy(self._actions[0]))
                self.envs.step(self._actions, self)
            finally:
                self.seconds += time.perf_counter()
            self.iterations += 1

    def started(self, env_index: int, step: TimeStep) -> None:
        self._episode_returns[env_index], self._episode_lengths[env_index] = 0.0, 0
        self.episode_actions = self.episode_actions if env_index else []
        self._open_episodes[env_index] = []
        self.steps.append(self._open_episodes[env_index])
        self._record_step(env_index, step)

    def stepped(self, env_index: int, step: TimeStep) -> None:
        self._episode_lengths[env_index] += 1
        self._record_step(env_index, step)

    def _record_step(self, env_index: int, step: TimeStep) -> None:
        start_time, observation, info = time.perf_counter(), step.observation, step.info
        try:
            done = step.check()
            checked = step.read(self.problem, self.masked, self._fields[env_index])
        except TropismError as error:
            raise locate_error(error, env_index, self._episode_lengths[env_index]) from None
        if checked.masked and not self.masked:
            places = {"the observation": (observation, None), "info": (None, info)}
            sources = [name for name, place in places.items() if find_mask(*place) is not None]
            self.mask_source = sources[0] if sources else "action_masks()"
        self.masked.update(checked.masked)
        if self._keeps_steps and self._episode_lengths[env_index]:
            taken = self._fields[env_index], self._vectors[env_index]
            self._open_episodes[env_index].append(Step(*taken, step.reward, step.terminated))
        self._fields[env_index] = [np.array(x) for x in checked.fields]
        if not step.terminated:  # That observation is never read, and may be anything.
            self._record_fields(env_index, observation)
            self._record_items(env_index, checked.fields)
        if not env_index:
            data = b"".join(np.asarray(x).tobytes() for x in (*checked.fields, step.reward, done))
            self.digests.append(hashlib.sha256(data).digest())
        if self._episode_lengths[env_index]:
            self.rewards.append(step.reward)
            self._episode_returns[env_index] += step.reward
        if done:
            total, length = self._episode_returns[env_index], self._episode_lengths[env_index]
            self.episodes.append((total, length, step.terminated))
        else:
            actions = self.problem.actions
            legal = np.ones(actions.mask_size, bool) if checked.mask is None else checked.mask
            self._actions[env_index] = draw_action(actions, legal, self._rng)
            self._vectors[env_index] = actions.to_vector(self._actions[env_index], True)
        self.seconds -= time.perf_counter() - start_time

    def _record_fields(self, env_index: int, observation: Any) -> None:
        space = self.problem.observations
        for leaf, raw in zip(space.leaves, space.split(observation), strict=True):
            if leaf.tables or leaf.in_set:
                continue
            value = leaf.to_array(raw, np).astype(np.float64)
            if leaf.missing is not None:
                value = np.where(leaf.is_missing(value), np.nan, value)
            self._record_values(leaf, value[None])
            if isinstance(raw, np.ndarray):
                earlier, copied = self._last_arrays.get((env_index, leaf.name), (raw, raw))
                if earlier.tobytes() != copied.tobytes():
                    self.reused.add(leaf.name)
                self._last_arrays[env_index, leaf.name] = raw, raw.copy()
                if leaf.name in self.boxes and raw.dtype != leaf.dtype:
                    self.wrong_dtypes[leaf.name] = f"{raw.dtype}, not {leaf.dtype}"

    def _record_items(self, env_index: int, fields: list[HostArray]) -> None:
        space = self.problem.observations
        counts = space.counts(fields)
        self.counts = self.counts if env_index else counts
        for name in space.tables:
            least, most = self.sizes.get(name, (counts[name],) * 2)
            self.sizes[name] = min(least, counts[name]), max(most, counts[name])
        for name, items in space.sets.items():
            stored: Any = items.unpack(space.fields(fields)).fields
            for leaf in items.item.plain if counts[name] else ():
                self._record_values(leaf, leaf.as_floats(stored[leaf.name]))

    def _record_values(self, leaf: Leaf, values: HostArray) -> None:
        """Record values along a first axis, in which NaN marks a missing reading."""
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        lowest, highest = self.ranges.get(leaf.name, (low, high))
        self.ranges[leaf.name] = np.fmin(lowest, low), np.fmax(highest, high)
        if box := self.boxes.get(leaf.name):
            self.out_of_bounds[leaf.name] += bool(field_checks.out_of_bounds(box, values).any())
            if leaf.size <= _MAX_SAMPLED_SIZE:
                self.samples.setdefault(leaf.name, []).extend(values[:_MAX_SAMPLED_ITEMS])
