"""`record`: episodes of an agent or of any controller, to learn from later."""

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tropism.agent.agent import Agent
from tropism.envs import env_spec
from tropism.envs.factory import on_host, open_envs
from tropism.envs.host import HostEnvs
from tropism.evaluation.runner import EpisodeRunner, as_policy, step_limit
from tropism.nn.network import Network
from tropism.policy.policy import Policy, missing_codes
from tropism.spaces.leaf import Leaf
from tropism.spaces.masks import require_legal, to_user_mask
from tropism.spaces.space import Problem, Space
from tropism.spaces.validation import (
    CheckedObservation,
    TimeStep,
)
from tropism.storage.datasets import Writer
from tropism.utils.errors import TropismError, TropismWarning
from tropism.utils.parsing import read_count
from tropism.utils.signals import uninterrupted


def record(
    policy: Agent | Callable[..., Any],
    env: Any,
    *,
    episodes: int,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    max_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    missing: Mapping[str, float | None] | None = None,
) -> list[dict[str, Any]]:
    """Play whole episodes, and return them for `imitate` or `Agent.experience`.

    Each is a dict of n + 1 `observations`, n `actions`, n `rewards`, whether it `terminated`, and
    n + 1 `masks` if there were any. One that `max_steps` cut also has the key `unfinished`.

    Args:
        policy: An agent, a policy or any function, as for `evaluate`.
        env: As for `train`.
        episodes: How many episodes to play.
        out: A new folder, for a Minari data set. Each episode is stored as soon as it ends.
        seed: Selects the episodes, which are those that `evaluate` plays.
        max_steps: An episode still running after this many steps is truncated, with a warning.
            The default is as for `evaluate`.
        env_kwargs: Arguments for making the environment.
        missing: As in `Network`, the fields that may have no reading. By default, a policy's own.
    """
    count = read_count("episodes", episodes)
    max_steps = None if max_steps is None else read_count("max_steps", max_steps)
    seed, player = read_count("seed", seed, minimum=0), as_policy(policy, "policy")
    recorded, unfinished = list[dict[str, Any]](), 0
    if missing is None and isinstance(player, Policy):
        missing = missing_codes(player)
    codes = Network(missing=missing or {}).missing
    about = {} if out is None else env_spec.describe(env, env_kwargs)
    with open_envs(env, None, 1, env_kwargs) as opened:
        max_steps = max_steps or step_limit(opened, getattr(player, "longest_episode", 0))
        table, writer = _Recorder(player, on_host(opened), max_steps, seed, codes), None
        if out is not None:
            writer = Writer(Path(out).expanduser(), table.problem, about)
        try:
            for env_index, episode in table.episodes(count):
                with uninterrupted():
                    log = table.log_of(env_index)
                    if writer is not None:
                        writer.add(log)
                    recorded.append(log if episode.ended else {**log, "unfinished": True})
                unfinished += not episode.ended
        except BaseException as error:
            if recorded and out is not None:
                error.add_note(f"The first {len(recorded)} episodes are in {out}.")
            raise
        finally:
            if writer is not None:
                writer.close()
    if unfinished:
        warnings.warn(
            f"{unfinished} of {count} episodes had not ended after {max_steps} steps, and were "
            "truncated there. Raise max_steps to play on.",
            TropismWarning,
            stacklevel=2,
        )
    return recorded


class _Recorder(EpisodeRunner):
    """Checks every value as it comes, so that no simulator time goes on data that is refused."""

    def __init__(
        self,
        player: Callable[..., Any],
        envs: HostEnvs,
        max_steps: int,
        seed: int,
        missing: Mapping[str, float | None],
    ) -> None:
        super().__init__(player, envs, max_steps, seed)
        self.problem = Problem.of(envs, missing=missing)
        self._masked: set[str] = set()
        self._logs: list[dict[str, Any]] = [{} for _ in range(envs.size)]
        self._fields: list[list[Any]] = [[] for _ in range(envs.size)]
        """Each lane's latest observation, in its stored form."""
        self._number = [0] * envs.size
        self._begun = 0

    def started(self, env_index: int, step: TimeStep) -> None:
        if not self.playing[env_index].ended:
            self._logs[env_index] = {
                name: [] for name in ("observations", "actions", "rewards", "masks")
            }
            self._number[env_index], self._begun = self._begun, self._begun + 1
            self._see(env_index, step)
        super().started(env_index, step)

    def stepped(self, env_index: int, step: TimeStep) -> None:
        if not self.playing[env_index].ended:
            self._see(env_index, step)
            self._logs[env_index]["rewards"].append(step.reward)
            self._logs[env_index]["terminated"] = step.terminated
        super().stepped(env_index, step)

    def _see(self, env_index: int, step: TimeStep) -> None:
        log, observation = self._logs[env_index], step.observation
        space, before = self.problem.observations, self._fields[env_index]
        try:
            step.check()
            reading = step.read(self.problem, self._masked, before)
            if step.terminated:
                observation = _mended(space, observation, log["observations"][-1], reading, before)
        except TropismError as error:
            raise self._located(error, env_index, len(log["observations"])) from None
        self._fields[env_index] = [np.array(x) for x in reading.fields]
        self._masked.update(reading.masked)
        log["observations"].append(_copied(space, observation))
        legal = np.ones(self.problem.actions.mask_size, bool)
        log["masks"].append(legal if reading.mask is None else legal & reading.mask)

    def decide(self, env_index: int, step: TimeStep) -> Any:
        action, log = super().decide(env_index, step), self._logs[env_index]
        if not self.playing[env_index].ended:
            actions = self.problem.actions
            try:
                require_legal(actions, actions.to_vector(action, False), log["masks"][-1])
            except TropismError as error:
                raise self._located(error, env_index, len(log["actions"])) from None
            log["actions"].append(_copied(actions, action))
        return action

    def _located(self, error: TropismError, env_index: int, step: int) -> TropismError:
        return TropismError(f"In episode {self._number[env_index]}, at step {step}: {error}")

    def log_of(self, env_index: int) -> dict[str, Any]:
        log, actions = dict(self._logs[env_index]), self.problem.actions
        log["actions"] = log["actions"][: len(log["rewards"])]  # One may never have been taken.
        masks = [to_user_mask(actions, flags, self._masked) for flags in log.pop("masks")]
        return {**log, "masks": masks} if self._masked else log


def _mended(
    space: Space, value: Any, earlier: Any, reading: CheckedObservation, before: list[Any]
) -> Any:
    """Return a terminal observation, with its earlier value for each field that was unreadable."""
    kept = [x is old for x, old in zip(reading.fields, before, strict=True)]
    if all(kept):
        return earlier
    parts = zip(kept, space.split(earlier), space.split(value), strict=True)
    return space.join(old if keep else new for keep, old, new in parts)


def _copied(space: Space, value: Any) -> Any:
    """A checked value as a member of its space, in memory of its own."""
    parts = zip(space.leaves, space.split(value), strict=True)
    return space.join(_member(leaf, x)[()] for leaf, x in parts)


def _member(leaf: Leaf, value: Any) -> Any:
    """Return one field. A missing reading is kept as a float, which any code and NaN fit."""
    if leaf.missing is not None and leaf.is_missing(numbers := np.array(value, float)).any():
        return np.resize(numbers, leaf.shape)
    return np.array(value, leaf.dtype).reshape(leaf.shape)
