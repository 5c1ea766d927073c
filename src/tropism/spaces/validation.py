"""Validation of values from a host environment or a user, before any state changes."""

import contextlib
import copy
import dataclasses
import math
import reprlib
from collections.abc import Collection, Iterator, Sequence
from types import ModuleType
from typing import Any

import jax
import numpy as np

from tropism.core.types import AnyArray, HostArray
from tropism.spaces import masks
from tropism.spaces.actions import ActionSpace
from tropism.spaces.leaf import LARGEST, as_numeric
from tropism.spaces.problem import Problem
from tropism.spaces.space import Space
from tropism.utils.errors import TropismError, UndeclaredPair

_LARGEST = float(LARGEST)
_NUMBERS = {float, np.float64, np.float32, np.int64}
"""The usual types of a reward, which need no conversion to an array."""

RESET = ("observation", "info")
STEP = ("observation", "reward", "terminated", "truncated", "info")


@dataclasses.dataclass(slots=True)
class CheckedObservation:
    """A validated observation. Its arrays may belong to the environment, so copy to keep them."""

    fields: list[HostArray]
    """The result of `Space.read`. `Space.fields` gives them by name."""
    mask: HostArray | None
    """The legal options, which exclude absent items. None means all."""
    masked: Collection[str]
    """The action leaves that the user's mask covers."""


@dataclasses.dataclass(slots=True)
class TimeStep:
    """The result of one reset or step. After a reset, the reward and flags keep their defaults."""

    observation: Any
    info: Any
    mask: Any
    """A mask that was given separately from `observation` and `info`, or None."""
    reward: Any = 0.0
    terminated: Any = False
    truncated: Any = False

    def check(self) -> bool:
        """Convert the reward to float and the flags to bool. Return whether the episode ended."""
        if type(self.reward) is not float or not abs(self.reward) <= _LARGEST:
            self.reward = read_reward(self.reward)
        if self.terminated is False and self.truncated is False:  # The usual case saves two calls.
            return False
        self.terminated = read_flag("terminated", self.terminated)
        self.truncated = read_flag("truncated", self.truncated)
        return self.terminated or self.truncated

    def read(
        self, problem: Problem, required: Collection[str] | None, before: Sequence[HostArray]
    ) -> CheckedObservation:
        """Validate the observation and its mask. Call `check` first."""
        if self.terminated:
            return read_terminal(problem, self.observation, self.info, self.mask, before)
        required = None if self.truncated else required
        return read_observation(problem, self.observation, self.info, self.mask, required)


def read_observation(
    problem: Problem, observation: Any, info: Any, mask: Any, required: Collection[str] | None
) -> CheckedObservation:
    """Check an observation and find its mask.

    `required` names the action leaves that must have a mask. It is None where no action is needed:
    the mask may then be absent, or leave nothing legal.
    """
    if type(info) is not dict:
        _require_dict(info)
    fields = problem.observations.read(observation)
    if mask is None and (info or type(observation) is not np.ndarray):
        mask = masks.find_mask(observation, info)
    if problem.actions.pointers:
        return _with_existing_items(problem, fields, mask, required)
    if mask is None and not required:
        return CheckedObservation(fields, None, ())
    return CheckedObservation(fields, *_read_mask(problem.actions, mask, required, None))


def _read_mask(
    actions: ActionSpace, mask: Any, required: Collection[str] | None, counts: masks.Counts | None
) -> tuple[HostArray, Collection[str]]:
    if (simple := masks.read_simple_mask(actions, mask, required or ())) is not None:
        return simple
    covered = masks.split_mask(actions, mask, np, counts)
    for name, flags in covered.items():
        if not masks.is_binary(flags):
            raise TropismError(masks.not_binary_message(name, reprlib.repr(flags.tolist())))
    joined: Any = masks.join_mask(actions, covered)
    if required is not None:
        masks.require_parts(covered, required)
        _require_legal_action(actions, joined)
    return joined, covered.keys()


def _require_legal_action(actions: ActionSpace, mask: HostArray) -> None:
    for name, dead in masks.dead_ends(actions, mask).items():
        if dead:
            raise TropismError(masks.dead_end_message(name))


def _with_existing_items(
    problem: Problem, fields: list[HostArray], mask: Any, required: Collection[str] | None
) -> CheckedObservation:
    """Read the mask of an action with pointers, for which absent items are illegal too."""
    actions, counts = problem.actions, problem.observations.counts(fields)
    checked = CheckedObservation(fields, legal := masks.checked_options(actions, counts), ())
    for leaf in () if required is None else actions.parts:
        if leaf.single_choice and any(not (x.extra or counts[x.target or ""]) for x in leaf.axes):
            raise TropismError(masks.empty_set_message(leaf.name, leaf.targets[0]))
    if mask is not None or required:
        given, checked.masked = _read_mask(actions, mask, required, counts)
        checked.mask = legal & given
        if required is not None:
            _require_legal_action(actions, checked.mask)
    return checked


def read_terminal(
    problem: Problem, observation: Any, info: Any, mask: Any, before: Sequence[HostArray]
) -> CheckedObservation:
    """Read a terminal observation, which may be anything, such as None or NaN.

    Nothing is bootstrapped from it, so it needs no mask. A field that cannot be read keeps its
    value from `before`, the fields of the previous observation.
    """
    try:
        return read_observation(problem, observation, info, mask, None)
    except TropismError:
        _require_dict(info)
    space = problem.observations
    fields = {**space.fields(before), **readable_fields(space, observation)}
    return CheckedObservation(space.arrays(fields), None, ())


def readable_fields(space: Space, observation: Any) -> dict[str, HostArray]:
    """Return, by name, the stored form of those fields of an observation that are valid."""
    fields = dict[str, HostArray]()
    with contextlib.suppress(TropismError):
        for leaf, part in zip(space.leaves, space.split(observation), strict=True):
            with contextlib.suppress(TropismError):
                arrays = leaf.read(part) if leaf.tables else [leaf.read(part)]
                fields.update(zip(leaf.stored_names, arrays, strict=True))
    return fields


def _require_dict(info: Any) -> None:
    if not (info is None or hasattr(info, "keys")):
        raise TropismError(f"info must be a dict, got {reprlib.repr(info)}.")


def require_result(result: Any, method: str, fields: tuple[str, ...]) -> tuple[Any, ...]:
    if not isinstance(result, tuple) or len(result) != len(fields):
        raise TropismError(f"The environment's {method} must return ({', '.join(fields)}).")
    return result


def read_reward(reward: Any) -> float:
    value = float(reward if type(reward) in _NUMBERS else as_scalar("reward", reward).item())
    if not abs(value) <= _LARGEST:
        raise TropismError(bad_reward_message(repr(value)))
    return value


def bad_reward_message(value: str) -> str:
    return (
        f"reward must be finite (no NaN or infinity) and within ±{_LARGEST:.0e}, got {value}. "
        "Correct the reward in the environment."
    )


def read_flag(name: str, flag: Any) -> bool:
    if type(flag) is bool or type(flag) is np.bool_:
        return bool(flag)
    if (value := as_scalar(name, flag).item()) not in (0, 1):
        raise TropismError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def as_scalar(name: str, value: Any, xp: ModuleType = np) -> AnyArray:
    array = as_numeric(name, value, xp)
    if array.size != 1:
        raise TropismError(f"{name} must be a single value, got an array of shape {array.shape}.")
    return array.reshape(())


def info_scalars(info: Any, prefix: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Yield the scalars in `info` and its nested dicts, with their dotted names.

    Each is a Python bool or float, or a JAX array without axes. Other values are skipped.
    """
    for key, value in info.items():
        if isinstance(value, float | bool):
            yield f"{prefix}{key}", value
        elif key in masks.INFO_KEYS:
            continue
        elif isinstance(value, dict):
            if depth:
                yield from info_scalars(value, f"{prefix}{key}.", depth - 1)
        elif (number := _to_scalar(value)) is not None:
            yield f"{prefix}{key}", number


def _to_scalar(value: Any) -> Any:
    try:
        if isinstance(value, int):
            return float(value)
        if hasattr(value, "dtype") and value.dtype.kind in "biuf" and value.size == 1:
            if isinstance(value, jax.Array):
                return value.reshape(())
            number = np.asarray(value).item()
            return number if isinstance(number, bool) else float(number)
    except OverflowError:
        return math.inf
    except Exception:  # The value may be of any class, and a failure loses only a metric.
        return None
    return None


def locate_error(message: object, env: int, step: int) -> TropismError:
    """Return an error that names the environment and the episode step at which it arose."""
    error = copy.copy(message) if isinstance(message, UndeclaredPair) else TropismError()
    error.args = (f"In environment {env}, at step {step} of its episode: {message}",)
    return error
