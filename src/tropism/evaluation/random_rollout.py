"""Runs an environment with random actions, and records what `check` reports on."""

import copy
import hashlib
import time
from collections import Counter
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from tropism.core.types import HostArray
from tropism.envs.host import HostEnvs
from tropism.evaluation import field_checks
from tropism.evaluation.history import Step, is_small_enough
from tropism.policy.policy import random_policy
from tropism.spaces.masks import find_mask
from tropism.spaces.space import Problem
from tropism.spaces.validation import TimeStep, locate_error
from tropism.utils.errors import TropismError

_MAX_SAMPLED_SIZE = 512
"""The size of the largest field whose values are stored, to search them for missing-value codes."""


class RandomRollout:
    """Takes random legal actions, and records what the environments return."""

    def __init__(self, problem: Problem, envs: HostEnvs) -> None:
        self.problem, self.envs = problem, envs
        # This seed differs from every environment's, so that they share no random stream.
        self._policy = random_policy(Discrete(1), envs.action_space, seed=envs.size)
        self._actions: list[Any] = [None] * envs.size
        self._vectors: list[Any] = [None] * envs.size
        self._episode_returns, self._episode_lengths = [0.0] * envs.size, [0] * envs.size
        self._last_arrays: dict[tuple[int, str], tuple[HostArray, HostArray]] = {}
        self.seconds, self.iterations = 0.0, 0
        self.masked: set[str] = set()
        self.mask_source = ""
        self.ranges: dict[str, tuple[HostArray, HostArray]] = {}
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
            mask = find_mask(observation, info) if step.mask is None else step.mask
            self._actions[env_index] = self._policy(0, mask=mask)
            self._vectors[env_index] = self.problem.actions.to_vector(
                self._actions[env_index], True
            )
        self.seconds -= time.perf_counter() - start_time

    def _record_fields(self, env_index: int, observation: Any) -> None:
        space = self.problem.observations
        for leaf, raw in zip(space.leaves, space.split(observation), strict=True):
            value = leaf.to_array(raw, np).astype(np.float64)
            if leaf.missing is not None:
                value = np.where(leaf.is_missing(value), np.nan, value)
            low, high = self.ranges.get(leaf.name, (value, value))
            self.ranges[leaf.name] = np.fmin(low, value), np.fmax(high, value)
            if box := space.boxes.get(leaf.name):
                self.out_of_bounds[leaf.name] += bool(field_checks.out_of_bounds(box, value).any())
                if leaf.size <= _MAX_SAMPLED_SIZE:
                    self.samples.setdefault(leaf.name, []).append(value)
            if isinstance(raw, np.ndarray):
                earlier, copied = self._last_arrays.get((env_index, leaf.name), (raw, raw))
                if earlier.tobytes() != copied.tobytes():
                    self.reused.add(leaf.name)
                self._last_arrays[env_index, leaf.name] = raw, raw.copy()
                if box and raw.dtype != leaf.dtype:
                    self.wrong_dtypes[leaf.name] = f"{raw.dtype}, not {leaf.dtype}"
