"""Seeding of episodes. Each gets its own seed, unless a seed would rewind the simulator's data."""

import hashlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from tropism.envs.metadata import SEED_EVERY_RESET
from tropism.envs.rng_state import ResetState, generator_states, set_generator_states
from tropism.envs.wrappers import Env, call_env, is_standard, layers
from tropism.spaces.validation import RESET, require_result
from tropism.utils.errors import warn

_TRIAL_SEEDS = 12
"""A value that is the same under this many seeds is assumed not to be random."""
_SLOW_SECONDS = 0.1
_Result = tuple[Any, ...]  # What `reset` returns.


def episode_seed(state: ResetState) -> int:
    """Return an episode's seed, which after the first episode lies between 2**30 and 2**31."""
    if "episode" not in state:
        return int(state["seed"])
    digest = hashlib.blake2b(b"%d %d" % (state["seed"], state["episode"]), digest_size=4).digest()
    return 2**30 + int.from_bytes(digest) % 2**30  # First episodes and evaluations use other seeds.


def _declared_seeding(env: Env) -> bool | None:
    """Return whether to seed every reset, or None if only a trial can tell."""
    if SEED_EVERY_RESET in (env.metadata or ()):
        return bool(env.metadata[SEED_EVERY_RESET])
    # These are reproducible from one seed, and seeding takes time: Atari even reloads the game.
    known = is_standard(env) or type(env.unwrapped).__module__.startswith("ale_py")
    return False if known else None


class Seeder:
    """The resetting and seeding of one environment.

    Some simulators draw fresh entropy in an unseeded reset, so they are reproducible only if every
    reset has a seed. Others go back to the start of their data whenever they are seeded. One
    unseeded reset, after the first episode, tells the two kinds apart.
    """

    def __init__(self, env: Env) -> None:
        self._env, self._seed_all = env, _declared_seeding(env)
        self._baseline: dict[str, Any] | None = None
        """The snapshot taken after the first seeded reset."""
        self._seconds: list[float] = []

    def start(self, state: ResetState) -> _Result:
        """Start the episode that `state` describes, whatever the environment has done so far."""
        if "generators" in state:
            self._reset(state["seed"])  # The first reset may create the generators.
            set_generator_states(self._env, state["generators"])
            return self._reset(None)
        if self._seed_all is None and self._baseline is None and "episode" not in state:
            result, self._baseline = self._reset_and_snapshot(state["seed"])
            return result
        return self._reset(episode_seed(state))

    def start_next(self, state: ResetState, *, replayable: bool) -> tuple[ResetState, _Result]:
        """Start the episode after `state`, and return its reset state and the result of `reset`.

        The states of the generators take time to read, so they are left out unless `replayable`.
        """
        seeded = {"seed": state["seed"], "episode": state.get("episode", 0) + 1}
        first = state.keys() == {"seed"}
        undecided = first and self._seed_all is None
        if undecided and (result := self._choose_seeding(seeded)) is not None:
            return seeded, result
        if "generators" in state or (first and not self._seed_all):
            states = generator_states(self._env) if replayable else {}
            return {"seed": state["seed"], "generators": states}, self._reset(None)
        return seeded, self._reset(episode_seed(seeded))

    def _choose_seeding(self, state: ResetState) -> _Result | None:
        """Decide whether to seed every reset, by trying one unseeded reset and some seeded ones.

        A seed rewinds the simulator if a value changed in the unseeded reset, and every seed
        restores it. Return the last reset's result if it started the episode of `state`, else None.
        """
        first, unseeded = self._baseline or {}, self._reset_and_snapshot(None)[1]
        changed = {name for name, value in first.items() if unseeded.get(name, value) != value}
        for trial in range(_TRIAL_SEEDS):
            seed = episode_seed({**state, "episode": 1 + trial})
            result, snapshot = self._reset_and_snapshot(seed)
            changed = {name for name in changed if snapshot.get(name) == first[name]}
            if not changed:
                break
        self._seed_all = not changed
        if self._seed_all:
            self._warn_if_slow()
        return result if self._seed_all and not trial else None

    def _warn_if_slow(self) -> None:
        first, unseeded, *others = self._seconds
        if min(first, *others) > _SLOW_SECONDS + 10 * unseeded:
            warn(
                f"{type(self._env.unwrapped).__name__} takes much longer to reset with a seed, and "
                f"every reset has one. If its episodes repeat from one seed, give it metadata = "
                f'{{"{SEED_EVERY_RESET}": False}}.'
            )

    def _reset_and_snapshot(self, seed: int | None) -> tuple[_Result, dict[str, Any]]:
        """Reset, and also return the values in the observation and in each layer's attributes."""
        start = time.monotonic()
        result = self._reset(seed)
        self._seconds.append(time.monotonic() - start)
        snapshot = dict(_snapshot("observation", result[0], 8, arrays=True))
        for depth, layer in enumerate(layers(self._env)):
            snapshot.update(_snapshot(str(depth), vars(layer), 2, arrays=False))
        return result, snapshot

    def _reset(self, seed: int | None) -> _Result:
        return require_result(call_env(self._env.reset, seed=seed), "reset", RESET)


def _snapshot(name: str, value: Any, depth: int, *, arrays: bool) -> Iterator[tuple[str, Any]]:
    """Yield the path of each number inside a value, and a form of it that `==` can compare."""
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
            yield from _snapshot(f"{name}.{key}", part, depth - 1, arrays=arrays)
