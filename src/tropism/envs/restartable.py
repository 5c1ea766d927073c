"""A worker's environments, which may crash or hang."""

import contextlib
import faulthandler
import time
import traceback
from collections.abc import Callable
from typing import Any

from tropism.envs import shared_state
from tropism.envs.factory import on_host
from tropism.envs.host import Env, EnvList, Listener, mask_function
from tropism.envs.rng_state import ResetState
from tropism.envs.seeding import Seeder
from tropism.envs.source import EnvSource
from tropism.utils.errors import TropismError

_SLACK = 0.1
"""Setting the watchdog costs a thread's start, so it gets this share more, and is set rarely."""
_PAUSES = (0.0, 2.0, 8.0, 30.0)
"""Seconds before a lane is made anew, by how often it has failed since its last good step."""

ONE_EACH = "Give each worker a single copy, by setting envs to the number of workers."


class RestartableEnvs(EnvList):
    """An exception in a simulator does not pass: its lane rests until `restart` makes it anew.

    A step or a reset that takes over `seconds` ends the process, after showing where it hangs.
    """

    def __init__(
        self, source: EnvSource, size: int, seconds: float, making_seconds: float | None = None
    ) -> None:
        """Making one is limited too, if it is known how long that may take."""
        self._source, self._seconds, self._set_at = source, seconds, -float("inf")
        self._stacks, self._failures = [contextlib.ExitStack() for _ in range(size)], [0] * size
        self.making_seconds, began = making_seconds, time.monotonic()
        self._made: list[Env] = []
        try:
            for env_index in range(size):
                self._made.append(self._make(env_index))
        except Exception as error:
            self.close()
            if self._made:
                reason = f"A second copy of the environment could not be made ({error!r})"
                raise TropismError(f"{reason}. {ONE_EACH}") from error
            raise
        self.making_seconds = making_seconds or max(seconds, 5 + 10 * (time.monotonic() - began))
        if len({id(env.unwrapped) for env in self._made}) < size:
            raise TropismError("The function must make a new environment on each call.")
        super().__init__(self._made)
        self.on_crash: Callable[[int, str], None] | None = None
        """Hears of the lane and the traceback. Without it, the exception passes after all."""
        self.next_seed = 0
        """Plus its lane, the seed of an environment that is made anew."""
        self._broken: set[int] = set()

    def _make(self, env_index: int) -> Env:
        if self.making_seconds is not None:
            faulthandler.dump_traceback_later(self.making_seconds, exit=True, file=2)
        try:
            opened = on_host(self._stacks[env_index].enter_context(self._source.open()))
        finally:
            self.rest()
        if not isinstance(opened, EnvList) or opened.size > 1:
            raise TropismError(
                "Workers make their own environments, so env cannot be a vector of them. Pass an "
                "id or a function that makes one, and give their number as envs."
            )
        return opened.envs[0]

    def close(self) -> None:
        self.rest()
        with contextlib.ExitStack() as every:
            for stack in self._stacks:
                every.push(stack)

    def rest(self) -> None:
        """Call it whenever no simulator is running."""
        faulthandler.cancel_dump_traceback_later()
        self._set_at = -float("inf")

    def conflict(self) -> str | None:
        """Why two copies cannot run here side by side. Call it before any episode has begun."""
        try:
            if self.size > 1:
                return shared_state.conflict(self._made[0], self._made[1], self._watch)
            try:
                other = RestartableEnvs(self._source, 1, self._seconds, self.making_seconds)
            except Exception as error:
                return f"A second copy of the environment could not be made ({error!r})"
            with contextlib.closing(other):
                reason = shared_state.conflict(self._made[0], other.envs[0], self._watch)
            if reason:  # Closing the other may have closed what both use.
                self._remake(0)
            return reason
        finally:
            self.rest()

    def _watch(self) -> None:
        if (now := time.monotonic()) > self._set_at + _SLACK * self._seconds:
            # It runs outside the interpreter, so a simulator that holds the lock cannot stop it.
            faulthandler.dump_traceback_later((1 + _SLACK) * self._seconds, exit=True, file=2)
            self._set_at = now

    def _guarded(self, env_index: int, work: Callable[..., None], *arguments: Any) -> None:
        self._watch()
        try:
            work(env_index, *arguments)
        except Exception as error:
            if isinstance(error, TropismError) or self.on_crash is None:
                raise
            self._broken.add(env_index)
            self._failures[env_index] += 1
            self._ended = [other for other in self._ended if other != env_index]
            self.on_crash(env_index, traceback.format_exc())

    def step_env(self, env_index: int, action: Any, listener: Listener) -> None:
        if env_index not in self._broken:
            self._guarded(env_index, super().step_env, action, listener)
            self._failures[env_index] *= env_index in self._broken

    def _start(self, env_index: int, origin: ResetState | None, listener: Listener) -> None:
        self._guarded(env_index, super()._start, origin, listener)

    def restart(self, listener: Listener) -> None:
        if self._broken:  # A server that is down needs time, not more attempts.
            self.rest()
            failures = min(
                max(self._failures[env_index] for env_index in self._broken), len(_PAUSES)
            )
            time.sleep(min(_PAUSES[failures - 1], self._seconds))
        for env_index in sorted(self._broken):
            self._broken.remove(env_index)
            self._guarded(env_index, self._renew, listener)
        super().restart(listener)

    def _renew(self, env_index: int, listener: Listener) -> None:
        self._remake(env_index)
        self.reset_to(env_index, {"seed": self.next_seed + env_index}, listener)

    def _remake(self, env_index: int) -> None:
        with contextlib.suppress(Exception):  # What has crashed may not close either.
            self._stacks[env_index].close()
        self._made[env_index] = self._make(env_index)
        self._maskers[env_index] = mask_function(self._made[env_index])
        self._seeders[env_index] = Seeder(self._made[env_index])
