"""A worker's environments, with recovery from crashes and a time limit for hangs."""

import contextlib
import faulthandler
import time
import traceback
from collections.abc import Callable
from typing import Any

from tropism.envs import shared_state
from tropism.envs.factory import as_host_envs
from tropism.envs.host import Env, EnvList, Listener, mask_function
from tropism.envs.rng_state import ResetState
from tropism.envs.seeding import Seeder
from tropism.envs.source import EnvSource
from tropism.envs.wrappers import simulator
from tropism.utils.errors import TropismError

_SLACK = 0.1
"""Arming the watchdog starts a thread, so it is armed rarely, with this fraction of extra time."""
_PAUSES = (0.0, 2.0, 8.0, 30.0)
"""Seconds to wait before recreating an environment, by its failures since its last good step."""

ONE_PER_WORKER = "Give each worker a single copy, by setting envs to the number of workers."


class RestartableEnvs(EnvList):
    """Environments that are skipped after raising an exception, until `restart` recreates them.

    A step or a reset that takes over `seconds` prints a traceback and ends the process. So does
    making an environment that takes over `making_seconds`, once that limit is given or measured.
    """

    def __init__(
        self, source: EnvSource, size: int, seconds: float, making_seconds: float | None = None
    ) -> None:
        self._source, self._seconds, self._armed_at = source, seconds, -float("inf")
        self._stacks, self._failures = [contextlib.ExitStack() for _ in range(size)], [0] * size
        self.making_seconds, start = making_seconds, time.monotonic()
        self._copies: list[Env] = []
        try:
            for env_index in range(size):
                self._copies.append(self._make(env_index))
        except Exception as error:
            self.close()
            if self._copies:
                reason = f"A second copy of the environment could not be made ({error!r})"
                raise TropismError(f"{reason}. {ONE_PER_WORKER}") from error
            raise
        self.making_seconds = making_seconds or max(seconds, 5 + 10 * (time.monotonic() - start))
        if len({id(simulator(env)) for env in self._copies}) < size:
            raise TropismError("The function must make a new environment on each call.")
        super().__init__(self._copies)
        self.on_crash: Callable[[int, str], None] | None = None
        """Called with the environment's index and the traceback. If None, exceptions propagate."""
        self.next_seed = 0
        """A recreated environment is seeded with this value plus its index."""
        self._broken: set[int] = set()

    def _make(self, env_index: int) -> Env:
        if self.making_seconds is not None:
            faulthandler.dump_traceback_later(self.making_seconds, exit=True, file=2)
        try:
            opened = as_host_envs(self._stacks[env_index].enter_context(self._source.open()))
        finally:
            self.disarm_watchdog()
        if not isinstance(opened, EnvList) or opened.size > 1:
            raise TropismError(
                "Workers make their own environments, so env cannot be a vector of them. Pass an "
                "id or a function that makes one, and give their number as envs."
            )
        return opened.envs[0]

    def close(self) -> None:
        self.disarm_watchdog()
        with contextlib.ExitStack() as closing:
            for stack in self._stacks:
                closing.push(stack)

    def disarm_watchdog(self) -> None:
        """Disarm the watchdog. Call this whenever no simulator is running."""
        faulthandler.cancel_dump_traceback_later()
        self._armed_at = -float("inf")

    def conflict(self) -> str | None:
        """Return why two copies cannot share this process, or None. Call before any episode."""
        try:
            if self.size > 1:
                return shared_state.conflict(self._copies[0], self._copies[1], self._arm_watchdog)
            try:
                other = RestartableEnvs(self._source, 1, self._seconds, self.making_seconds)
            except Exception as error:
                return f"A second copy of the environment could not be made ({error!r})"
            with contextlib.closing(other):
                reason = shared_state.conflict(self._copies[0], other.envs[0], self._arm_watchdog)
            if reason:  # Closing the other copy may have closed a shared resource.
                self._remake(0)
            return reason
        finally:
            self.disarm_watchdog()

    def _arm_watchdog(self) -> None:
        if (now := time.monotonic()) > self._armed_at + _SLACK * self._seconds:
            # This timer runs outside the interpreter, so holding the GIL cannot block it.
            faulthandler.dump_traceback_later((1 + _SLACK) * self._seconds, exit=True, file=2)
            self._armed_at = now

    def _run_guarded(self, env_index: int, work: Callable[..., None], *arguments: Any) -> None:
        """Call `work` under the watchdog, and mark the environment as broken if it raises."""
        self._arm_watchdog()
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
            self._run_guarded(env_index, super().step_env, action, listener)
            if env_index not in self._broken:
                self._failures[env_index] = 0

    def reset_to(self, env_index: int, state: ResetState | None, listener: Listener) -> None:
        self._run_guarded(env_index, super().reset_to, state, listener)

    def restart(self, listener: Listener) -> None:
        for env_index in self.remake_broken():
            self.reset_to(env_index, {"seed": self.next_seed + env_index}, listener)
        super().restart(listener)

    def remake_broken(self) -> list[int]:
        """Recreate the environments that have crashed, and return those that now need a reset."""
        if broken := sorted(self._broken):  # A server that is down needs time, not more attempts.
            self.disarm_watchdog()
            failures = min(max(self._failures[i] for i in broken), len(_PAUSES))
            time.sleep(min(_PAUSES[failures - 1], self._seconds))
        for env_index in broken:
            self._broken.remove(env_index)
            self._run_guarded(env_index, self._remake)
        return [env_index for env_index in broken if env_index not in self._broken]

    def _remake(self, env_index: int) -> None:
        with contextlib.suppress(Exception):  # A crashed environment may also fail to close.
            self._stacks[env_index].close()
        self._copies[env_index] = self._make(env_index)
        self._mask_fns[env_index] = mask_function(self._copies[env_index])
        self._seeders[env_index] = Seeder(self._copies[env_index])
