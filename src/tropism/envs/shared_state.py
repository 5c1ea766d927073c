"""Detection of environment copies that share state, for example through a class attribute.

Two copies run the same few steps, first one after the other and then interleaved. Their results
must not depend on the order. Both are left in mid-episode, so check before training resets them.
"""

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tropism.core.types import HostArray
from tropism.envs.host import HostEnvs, mask_function, single_envs
from tropism.envs.multi_agent.joint import JointEnv
from tropism.envs.wrappers import Env, is_standard, simulator
from tropism.spaces import masks
from tropism.spaces.actions import ActionSpace

MAX_CALLS, _MIN_CALLS, _SECONDS = 17, 3, 0.25
"""Each copy runs a reset and 16 steps, or as many steps as fit in this time, but at least 2."""
MAX_ROUNDS = 14
"""In each round, a random element is mistaken for a shared one with probability at most 1/4."""

SHARED_STATE_REASON = (
    "Copies of the environment share state, such as a class attribute, a module's global or one "
    "connection, so a step in one changes what another returns"
)


def interfere(a: HostEnvs, b: HostEnvs) -> bool:
    """Return whether stepping `a` would disturb the episodes of `b`. Both may be reset."""
    singles_a, singles_b = single_envs(a), single_envs(b)
    if not (singles_a and singles_b):
        return getattr(a, "env", a) is getattr(b, "env", b)
    if any(simulator(x) is simulator(y) for x in singles_a for y in singles_b):
        return True
    return conflict(singles_a[0], singles_b[0]) is not None


def conflict_among(envs: Sequence[Env], duplicate_reason: str) -> str | None:
    """Return `duplicate_reason` if a copy occurs twice, else the first two's `conflict`."""
    if len({id(simulator(env)) for env in envs}) < len(envs):
        return duplicate_reason
    return conflict(envs[0], envs[1]) if len(envs) > 1 else None


def conflict(a: Env, b: Env, before_call: Callable[[], None] = lambda: None) -> str | None:
    """Return the reason why two copies cannot run in one process, or None if they can."""
    if is_standard(a) and is_standard(b):
        return None
    with _preserve_global_rngs():
        trial = _Trial(a, b, before_call)
        reference = trial.run(interleaved=False)
        suspects = _mismatches(reference, trial.run(interleaved=True))
        if sorted(trial.failed_resets) == [0, 2]:
            return f"Of two copies of the environment, only one can be reset ({trial.error!r})"
        exact = True
        for round_index in range(1, MAX_ROUNDS):
            # The order alternates, so that it cannot coincide with a period of the simulator.
            for interleaved in (True, False) if round_index % 2 else (False, True):
                if not suspects.any():
                    return None
                differences = _mismatches(reference, trial.run(interleaved=interleaved))
                suspects &= differences if interleaved else ~differences
                exact = exact and (interleaved or not differences.any())
            if exact and round_index == 4:
                break
        return SHARED_STATE_REASON if suspects.any() else None


def _mismatches(a: HostArray, b: HostArray) -> HostArray:
    return np.asarray((a != b) & ~(np.isnan(a) & np.isnan(b)))


@contextlib.contextmanager
def _preserve_global_rngs() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002


class _Trial:
    """Two environments that run the same seeded random actions, as often as needed."""

    def __init__(self, a: Env, b: Env, before_call: Callable[[], None]) -> None:
        self._envs, self._before_call = (a, b), before_call
        self._calls = self._width = 0
        self.failed_resets = [0, 0]  # How often the first reset of each environment has raised.
        self.error: Exception | None = None

    def run(self, *, interleaved: bool) -> HostArray:
        """Return each environment's results for each call. A failed call gives infinities."""
        a, b = self._results(0), self._results(1)
        if interleaved:
            pairs = [(next(a), next(b)) for _ in range(self._calls)]
        else:
            first = list(itertools.islice(a, self._calls)) if self._calls else self._take_timed(a)
            pairs = [(x, next(b)) for x in first]
        self._calls = len(pairs)
        self._width = self._width or max(len(x) for pair in pairs for x in pair)
        return np.array([[np.resize(x, self._width) for x in pair] for pair in pairs])

    @staticmethod
    def _take_timed(results: Iterator[HostArray]) -> list[HostArray]:
        taken = [next(results), next(results)]  # These may include starting up or compiling.
        deadline = time.monotonic() + _SECONDS
        while len(taken) < _MIN_CALLS or (len(taken) < MAX_CALLS and time.monotonic() < deadline):
            taken.append(next(results))
        return taken

    def _results(self, env_index: int) -> Iterator[HostArray]:
        env, rng = self._envs[env_index], np.random.default_rng(env_index)
        result: Any = None
        try:
            random_action, ended = _action_sampler(env), True
            while True:
                # Drawing from the global generators does not count as sharing state.
                seed = int(rng.integers(2**30))
                random.seed(seed)
                np.random.seed(seed)  # noqa: NPY002
                self._before_call()
                if ended:
                    result, ended = env.reset(seed=seed), False
                else:
                    result = env.step(random_action(result[0], result[-1], rng))
                    ended = bool(result[2] or result[3])
                yield np.concatenate([np.zeros(1), *flat_arrays(result[:-1])])
        except Exception as error:  # If the error recurs, training reports it.
            self.error = error
            self.failed_resets[env_index] += result is None
        yield from itertools.repeat(np.array([np.inf]))


def _action_sampler(env: Env) -> Callable[[Any, Any, np.random.Generator], Any]:
    """Return a function that draws a legal action, given an observation and its info."""
    if isinstance(env.unwrapped, JointEnv):
        return env.unwrapped.random_action
    actions, mask_fn = ActionSpace(env.action_space), mask_function(env)
    return lambda x, info, rng: masks.random_action(actions, masks.find_mask(x, info, mask_fn), rng)


def flat_arrays(value: Any) -> Iterator[HostArray]:
    """Yield a flat float64 copy of each numeric leaf of a nested value."""
    if isinstance(value, Mapping | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from flat_arrays(part)
    else:
        with contextlib.suppress(TypeError, ValueError):
            yield np.array(value, np.float64).ravel()


def reset_overwrites(env: Env) -> bool:
    """Return whether a reset changes the observation that the previous step returned."""
    random_action, rng = _action_sampler(env), np.random.default_rng(0)
    observation, info = env.reset(seed=0)
    for seed in range(1, _MIN_CALLS + 1):
        for _ in range(seed):
            action = random_action(observation, info, rng)
            observation, _, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                break
        final, before = observation, list(flat_arrays(observation))
        observation, info = env.reset(seed=seed)
        if any(_mismatches(a, b).any() for a, b in zip(before, flat_arrays(final), strict=True)):
            return True
    return False
