"""Hindsight experience replay (Andrychowicz et al. 2017), on the host, as episodes end."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tropism.agent.saving import ResumeState, add_prefix, strip_prefix
from tropism.data.trajectory import Trajectory
from tropism.envs.goals import GoalFunctions
from tropism.spaces import capacity, nesting
from tropism.spaces.goals import ACHIEVED, DESIRED, goal_leaves
from tropism.spaces.problem import Problem
from tropism.spaces.validation import read_flag, read_reward
from tropism.storage.naming import from_names, name_arrays
from tropism.utils.errors import warn

_LONGEST = 1000
"""An episode is relabelled once this many of its steps are waiting, even if it has not ended."""
_LARGEST_INFO_ARRAY = 1024

Info = dict[str, Any]


def empty_hindsight(rollout: Trajectory, length: int, copies: int) -> Any:
    """Return padding in the shape of a rollout's relabelled steps."""

    def zeros(x: Any) -> Any:
        return np.zeros((length, x.shape[1] * copies, *x.shape[2:]), x.dtype)

    return jax.tree.map(zeros, rollout.replace(log_prob=None))


class Hindsight:
    """Makes copies of each episode in which the desired goals are ones that it achieved later.

    A copy is cut into stretches, each of which desires the goal that its last step achieved, so
    n-step returns and sequences see one goal. For any step, that goal is uniform over the rest of
    the episode, as in the paper's "future" strategy. The copies wait in a queue, and each rollout
    takes as many steps from it as it has room for.
    """

    def __init__(
        self, problem: Problem, rollout: Trajectory, copies: int, functions: GoalFunctions | None
    ) -> None:
        if functions is None:
            warn(
                "The observation has goals, but no compute_reward was found, so none is relabelled "
                "in hindsight. Give the environment that method, and in your own loop set "
                "agent.goal_env. Or pass hindsight=0."
            )
        self._space, self._copies, self._functions = problem.observations, copies, functions
        self._leaves = {key: goal_leaves(self._space, key) for key in (ACHIEVED, DESIRED)}
        nothing, envs = empty_hindsight(rollout, 0, copies), rollout.valid.shape[1]
        self._episodes: list[Any] = [_select(nothing, np.s_[:, 0])] * envs
        """Each environment's steps that have not been relabelled yet."""
        self._infos: list[list[Info]] = [[] for _ in range(envs)]
        """The `info` of those steps, and of those in the unfinished rollout."""
        self._skipped = [0] * envs
        """The unfinished rollout's first steps, if they were restored without their `info`."""
        self._queues: list[Any] = [_select(nothing, np.s_[:, :copies])] * envs
        self._ends_at_goal = False
        """Whether an episode has terminated on reaching its goal."""
        self._checked = self._mismatches = 0
        """The number of real rewards, and of those that differed from `compute_reward`."""
        self._warned = False

    def add_info(self, env: int, info: Any) -> None:
        if self._functions is not None:
            self._infos[env].append(_to_plain(info or {}))

    def relabel(self, rollout: Trajectory, seed: Sequence[int], first_env: int) -> Trajectory:
        """Take in a rollout, and return the relabelled steps to store with it."""
        length, copies = len(rollout.valid), self._copies
        result = empty_hindsight(rollout, length, copies)
        for env in range(len(self._queues)) if self._functions else ():
            index = np.s_[self._skipped[env] : rollout.valid[:, env].sum(), env]
            new, self._skipped[env] = _select(rollout.replace(log_prob=None), index), 0
            self._episodes[env] = self._concatenate([self._episodes[env], new])
            self._relabel_ended(env, [*seed, first_env + env])
            result, queue = capacity.equalize(self._space.tables, (result, self._queues[env]))
            for target, source in zip(*map(jax.tree.leaves, (result, queue)), strict=True):
                target[: len(source), env * copies : (env + 1) * copies] = source[:length]
            self._queues[env] = _select(queue, np.s_[length:])
        return result

    def _concatenate(self, parts: list[Trajectory]) -> Any:
        parts = capacity.equalize(self._space.tables, parts)
        return jax.tree.map(lambda *xs: np.concatenate(xs), *parts)

    def _relabel_ended(self, env: int, seed: Sequence[int]) -> None:
        steps, infos, start = self._episodes[env], self._infos[env], 0
        ends = steps.done | np.append(steps.first[1:], len(steps.first) >= _LONGEST)
        for stop in map(int, np.flatnonzero(ends) + 1):
            episode, rng = _select(steps, np.s_[start:stop]), np.random.default_rng([*seed, stop])
            copies = self._copy_episode(episode, infos[start:stop], rng)
            self._queues[env], start = self._concatenate([self._queues[env], copies]), stop
        self._episodes[env], self._infos[env] = _select(steps, np.s_[start:]), infos[start:]

    def _copy_episode(self, episode: Any, plain_infos: list[Info], rng: np.random.Generator) -> Any:
        """Return the relabelled copies of an episode, side by side."""
        infos, count = list(map(_from_plain, plain_infos)), len(plain_infos)
        achieved = self._goals(episode.next_observation, ACHIEVED)
        desired = self._goals(episode.observation, DESIRED)
        if episode.terminated[-1] and self._reaches(achieved[-1], desired[-1], infos[-1]):
            self._ends_at_goal = True
        rewards, terminated = self._outcomes(achieved, desired, infos)
        other_reward, other_end = episode.reward - rewards, episode.terminated & ~terminated
        self._check_rewards(episode.reward, rewards)

        copies = jax.tree.map(lambda x: np.repeat(x[:, None], self._copies, 1), episode)
        for copy in range(self._copies):
            source = _future_steps(count, rng)
            rewards, terminated = self._outcomes(achieved, [achieved[i] for i in source], infos)
            copies.reward[:, copy] = other_reward + rewards
            copies.terminated[:, copy] = other_end | terminated
            copies.truncated[:, copy] = source == np.arange(count)
            copies.first[:, copy] = np.append(True, copies.done[:-1, copy])
            for path, leaf in self._leaves[DESIRED].items():
                origin = self._leaves[ACHIEVED][path]
                goal = leaf.stored(
                    origin.from_stored(episode.next_observation[origin.name][source])
                )
                copies.observation[leaf.name][:, copy] = goal
                copies.next_observation[leaf.name][:, copy] = goal
        return copies

    def _goals(self, observations: dict[str, Any], key: str) -> list[Any]:
        """Return each step's goal in the user's form."""
        leaves = self._leaves[key].values()
        columns = [leaf.from_stored(observations[leaf.name]) for leaf in leaves]
        tree: Any = self._space.tree
        rows = zip(*columns, strict=True)
        return [nesting.join(tree[key], dict(zip(leaves, row, strict=True))) for row in rows]

    def _outcomes(self, *columns: list[Any]) -> tuple[Any, Any]:
        """Return the rewards and terminations, given achieved goals, desired ones and infos.

        Each step is one call, because only that is certain to work in every environment.
        """
        steps = list(zip(*columns, strict=True))
        rewards = np.array([self._reward(*step) for step in steps], np.float32)
        return rewards, np.array([self._terminates(*step) for step in steps])

    def _reward(self, achieved: Any, desired: Any, info: Info) -> float:
        assert self._functions is not None
        return read_reward(self._functions.compute_reward(achieved, desired, info))

    def _reaches(self, achieved: Any, desired: Any, info: Info) -> bool:
        return self._reward(achieved, desired, info) == self._reward(achieved, achieved, info)

    def _terminates(self, achieved: Any, desired: Any, info: Info) -> bool:
        assert self._functions is not None
        if (function := self._functions.compute_terminated) is not None:
            return read_flag("compute_terminated", function(achieved, desired, info))
        return self._ends_at_goal and self._reaches(achieved, desired, info)

    def _check_rewards(self, real: Any, computed: Any) -> None:
        differs = abs(real - computed) > 1e-3 * abs(computed).max()
        self._checked += len(differs)
        self._mismatches += int(differs.sum())
        # A few can come from rounding a goal that lies just at a threshold.
        if differs.any() and self._mismatches > 2 + self._checked / 10_000 and not self._warned:
            self._warned, at = True, differs.argmax()
            warn(
                f"A step's reward was {real[at]:.4g}, where compute_reward gives "
                f"{computed[at]:.4g}. Relabelled steps keep the difference, which is right only if "
                "it does not depend on the goal. If a wrapper changes rewards or goals, give it a "
                "compute_reward too."
            )

    def resume_state(self) -> ResumeState:
        saved: ResumeState = {"infos": self._infos, "ends_at_goal": self._ends_at_goal}
        return saved | add_prefix("steps/", name_arrays((self._episodes, self._queues)))

    def restore(self, saved: ResumeState, filled: Sequence[int]) -> None:
        """Restore a checkpoint, whose unfinished rollout has `filled` steps per environment."""
        waiting, arrays = (self._episodes, self._queues), strip_prefix("steps/", saved)
        if self._functions is None:
            return
        if arrays:
            self._episodes, self._queues = from_names(waiting, arrays)
            self._infos, self._ends_at_goal = saved["infos"], saved["ends_at_goal"]
        parts = zip(self._episodes, filled, self._infos, strict=True)
        self._skipped = [len(steps.reward) + count - len(infos) for steps, count, infos in parts]


def _future_steps(count: int, rng: np.random.Generator) -> Any:
    """Cut an episode into stretches, and return for each step the last step of its stretch."""
    source, start = np.empty(count, int), 0
    while start < count:
        last = int(rng.integers(start, count))
        source[start : last + 1], start = last, last + 1
    return source


def _select(steps: Trajectory, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], steps)


def _to_plain(info: Any, depth: int = 3) -> Info:
    """Copy the numbers, text and small arrays of an `info`, as data that a checkpoint can hold."""
    plain: Info = {}
    for key, value in info.items():
        if isinstance(value, list | tuple) and all(isinstance(x, numbers.Real) for x in value):
            value = np.array(value)
        is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
        if is_array and value.size <= _LARGEST_INFO_ARRAY:
            plain[str(key)] = value.tolist()
        elif isinstance(value, int | float | str | None):
            plain[str(key)] = value
        elif isinstance(value, dict) and depth:
            plain[str(key)] = _to_plain(value, depth - 1)
    return plain


def _from_plain(info: Info) -> Info:
    return jax.tree.map(
        lambda x: np.array(x) if isinstance(x, list) else x,
        info,
        is_leaf=lambda x: isinstance(x, list),
    )
