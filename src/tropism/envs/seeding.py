"""Gives every episode a seed of its own, unless that would send a simulator back to its start."""

import hashlib
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from tropism.envs.rng_state import ResetState, generator_states, set_generator_states
from tropism.envs.wrappers import Env, explain_old_interface, is_standard, layers
from tropism.spaces.validation import RESET, require_result
from tropism.utils.errors import TropismWarning

SETTING = "seed_every_reset"
"""The key in an environment's `metadata` by which it may decide the matter itself."""

_TRIAL_SEEDS = 12
"""A value that is the same under this many seeds is taken not to be random."""
_SLOW_SECONDS = 0.1


def episode_seed(origin: ResetState) -> int:
    """Later episodes have seeds from 2**30 to 2**31, apart from first ones and evaluations."""
    if "episode" not in origin:
        return int(origin["seed"])
    digest = hashlib.blake2b(b"%d %d" % (origin["seed"], origin["episode"]), digest_size=4).digest()
    return 2**30 + int.from_bytes(digest) % 2**30


def _declared(env: Env) -> bool | None:
    """Whether to seed every reset, if that is known without a trial."""
    if SETTING in (env.metadata or ()):
        return bool(env.metadata[SETTING])
    # These repeat from one seed, and a seed costs time: an Atari game is even loaded again.
    known = is_standard(env) or type(env.unwrapped).__module__.startswith("ale_py")
    return False if known else None


class Seeder:
    """Starts the episodes of one environment.

    Some simulators draw fresh entropy in a reset without a seed, so they repeat only if each has
    one. Others take a seed as the sign to go back to the start of their data. One reset without a
    seed, after the first episode, tells them apart.
    """

    def __init__(self, env: Env) -> None:
        self._env, self._every = env, _declared(env)
        self._first: dict[str, Any] | None = None
        """What the first seeded reset showed."""
        self._seconds: list[float] = []

    def start(self, origin: ResetState) -> tuple[Any, ...]:
        """Start the episode of this origin, whatever the environment has done so far."""
        if "generators" in origin:
            self._reset(origin["seed"])  # This may be what creates them.
            set_generator_states(self._env, origin["generators"])
            return self._reset(None)
        if self._every is None and self._first is None and "episode" not in origin:
            result, self._first = self._noted(origin["seed"])
            return result
        return self._reset(episode_seed(origin))

    def follow(self, origin: ResetState, *, replayable: bool) -> tuple[ResetState, tuple[Any, ...]]:
        """Start the episode after that of this origin. Return its origin and what `reset` gave.

        The states of the generators take time to read, and are left out unless `replayable`.
        """
        seeded = {"seed": origin["seed"], "episode": origin.get("episode", 0) + 1}
        first = origin.keys() == {"seed"}
        if first and self._every is None and (result := self._try(seeded)) is not None:
            return seeded, result
        if "generators" in origin or (first and not self._every):
            states = generator_states(self._env) if replayable else {}
            return {"seed": origin["seed"], "generators": states}, self._reset(None)
        return seeded, self._reset(episode_seed(seeded))

    def _try(self, origin: ResetState) -> tuple[Any, ...] | None:
        """Decide whether to seed every reset. Return the start of this origin if it is the last.

        A seed rewinds the simulator if something moved on in the reset without one, and every
        seed brings it back.
        """
        first, unseeded = self._first or {}, self._noted(None)[1]
        moved = {name for name, value in first.items() if unseeded.get(name, value) != value}
        for trial in range(_TRIAL_SEEDS):
            result, shown = self._noted(episode_seed({**origin, "episode": 1 + trial}))
            moved = {name for name in moved if shown.get(name) == first[name]}
            if not moved:
                break
        self._every = not moved
        if self._every:
            self._warn_if_slow()
        return result if self._every and not trial else None

    def _warn_if_slow(self) -> None:
        first, unseeded, *others = self._seconds
        if min(first, *others) > _SLOW_SECONDS + 10 * unseeded:
            warnings.warn(
                f"{type(self._env.unwrapped).__name__} takes much longer to reset with a seed, and "
                f"every reset has one. If its episodes repeat from one seed, give it metadata = "
                f'{{"{SETTING}": False}}.',
                TropismWarning,
                stacklevel=1,
            )

    def _noted(self, seed: int | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Reset, and note the fields of the observation and the numbers that the layers hold."""
        began = time.monotonic()
        result = self._reset(seed)
        self._seconds.append(time.monotonic() - began)
        shown = dict(_values("observation", result[0], 8, arrays=True))
        for depth, layer in enumerate(layers(self._env)):
            shown.update(_values(str(depth), vars(layer), 2, arrays=False))
        return result, shown

    def _reset(self, seed: int | None) -> tuple[Any, ...]:
        try:
            return require_result(self._env.reset(seed=seed), "reset", RESET)
        except (TypeError, ValueError) as error:
            explain_old_interface(error)
            raise


def _values(name: str, value: Any, depth: int, *, arrays: bool) -> Iterator[tuple[str, Any]]:
    """The numbers inside a value by their paths, in a form that can be compared with `==`."""
    if isinstance(value, int | float | np.number):
        if not isinstance(value, bool) and value == value:
            yield name, value
    elif isinstance(value, np.ndarray | list):
        if arrays:
            yield name, value.tobytes() if isinstance(value, np.ndarray) else repr(value)
    elif depth:
        parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        pairs = enumerate(value) if isinstance(value, tuple) else parts.items()
        for key, part in pairs:
            yield from _values(f"{name}.{key}", part, depth - 1, arrays=arrays)
