"""Finds environments that cannot run side by side, such as those whose state is in their class.

Two of them play the same few steps, one after the other and then in turns. What they show must not
depend on that order. Both are left amid an episode, so call it before training resets them.
"""

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tropism.core.types import HostArray
from tropism.envs.host import HostEnvs, mask_function, single_envs
from tropism.envs.wrappers import Env, is_standard
from tropism.spaces import masks
from tropism.spaces.space import ActionSpace

MOST_CALLS, _FEWEST_CALLS, _SECONDS = 17, 3, 0.25
"""Each plays a reset and 16 steps, or as many as fit in this time, but at least 2."""
MOST_ROUNDS = 14
"""An element that is random passes for a shared one in a round with a chance of at most 1 in 4."""

SHARED = (
    "Copies of the environment share state, such as a class attribute, a module's global or one "
    "connection, so a step in one changes what another shows"
)


def interfere(a: HostEnvs, b: HostEnvs) -> bool:
    """Whether playing in one would disturb the episodes of the other. It resets both."""
    ours, theirs = single_envs(a), single_envs(b)
    if not (ours and theirs):
        return getattr(a, "env", a) is getattr(b, "env", b)
    if any(x.unwrapped is y.unwrapped for x in ours for y in theirs):
        return True
    return conflict(ours[0], theirs[0]) is not None


def conflict(a: Env, b: Env, before_call: Callable[[], None] = lambda: None) -> str | None:
    """Why the two cannot run side by side, or None if they can."""
    if is_standard(a) and is_standard(b):
        return None
    with _global_generators_kept():
        trial = _Trial(a, b, before_call)
        alone = trial.play(in_turns=False)
        suspects = _differ(alone, trial.play(in_turns=True))
        if sorted(trial.refusals) == [0, 2]:
            return f"Of two copies of the environment, only one can be reset ({trial.error!r})"
        exact = True
        for number in range(1, MOST_ROUNDS):
            # The order alternates, so that it cannot keep step with a schedule of the simulator.
            for in_turns in (True, False) if number % 2 else (False, True):
                if not suspects.any():
                    return None
                differences = _differ(alone, trial.play(in_turns=in_turns))
                suspects &= differences if in_turns else ~differences
                exact = exact and (in_turns or not differences.any())
            if exact and number == 4:
                break
        return SHARED if suspects.any() else None


def _differ(a: HostArray, b: HostArray) -> HostArray:
    return np.asarray((a != b) & ~(np.isnan(a) & np.isnan(b)))


@contextlib.contextmanager
def _global_generators_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002


class _Trial:
    def __init__(self, a: Env, b: Env, before_call: Callable[[], None]) -> None:
        self._envs, self._before_call = (a, b), before_call
        self._calls = self._width = 0
        self.refusals = [0, 0]
        """How often the first reset of each has raised."""
        self.error: Exception | None = None

    def play(self, *, in_turns: bool) -> HostArray:
        """What each of the two showed in each call. A call that failed shows infinities."""
        a, b = self._results(0), self._results(1)
        if in_turns:
            pairs = [(next(a), next(b)) for _ in range(self._calls)]
        else:
            first = list(itertools.islice(a, self._calls)) if self._calls else self._for_a_while(a)
            pairs = [(x, next(b)) for x in first]
        self._calls = len(pairs)
        self._width = self._width or max(len(x) for pair in pairs for x in pair)
        return np.array([[np.resize(x, self._width) for x in pair] for pair in pairs])

    @staticmethod
    def _for_a_while(results: Iterator[HostArray]) -> list[HostArray]:
        found = [next(results), next(results)]  # These may include starting up or compiling.
        deadline = time.monotonic() + _SECONDS
        while len(found) < _FEWEST_CALLS or (
            len(found) < MOST_CALLS and time.monotonic() < deadline
        ):
            found.append(next(results))
        return found

    def _results(self, env_index: int) -> Iterator[HostArray]:
        env, generator = self._envs[env_index], np.random.default_rng(env_index)
        result: Any = None
        try:
            actions, ask, ended = ActionSpace(env.action_space), mask_function(env), True
            while True:
                # Copies may well draw from the global generators, which is no state of theirs.
                seed = int(generator.integers(2**30))
                random.seed(seed)
                np.random.seed(seed)  # noqa: NPY002
                self._before_call()
                if ended:
                    result, ended = env.reset(seed=seed), False
                else:
                    mask = masks.find_mask(result[0], result[-1], ask)
                    result = env.step(masks.random_action(actions, mask, generator))
                    ended = bool(result[2] or result[3])
                yield np.concatenate([np.zeros(1), *_numbers(result[:-1])])
        except Exception as error:  # Training reports it in its place, if it comes again.
            self.error = error
            self.refusals[env_index] += result is None
        yield from itertools.repeat(np.array([np.inf]))


def _numbers(value: Any) -> Iterator[HostArray]:
    if isinstance(value, Mapping | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _numbers(part)
    else:
        with contextlib.suppress(TypeError, ValueError):
            yield np.array(value, np.float64).ravel()


def reset_overwrites(env: Env) -> bool:
    """Whether a reset changes the observation that the step before it returned."""
    actions, ask = ActionSpace(env.action_space), mask_function(env)
    generator = np.random.default_rng(0)
    observation, info = env.reset(seed=0)
    for seed in range(1, _FEWEST_CALLS + 1):
        for _ in range(seed):
            action = masks.random_action(
                actions, masks.find_mask(observation, info, ask), generator
            )
            observation, _, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                break
        final, kept = observation, list(_numbers(observation))
        observation, info = env.reset(seed=seed)
        if any(_differ(a, b).any() for a, b in zip(kept, _numbers(final), strict=True)):
            return True
    return False
