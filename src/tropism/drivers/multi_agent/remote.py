"""Environments of several agents in workers, which take each step together."""

from collections.abc import Mapping
from typing import Any

from tropism.cluster.remote import ProcessLost, RemoteError, WorkerContext, request
from tropism.drivers.worker_group import WorkerGroup, WorkerHandle
from tropism.envs.multi_agent.batch import LocalJointEnvs, Results
from tropism.envs.restartable import RestartableEnvs
from tropism.envs.rng_state import ResetState
from tropism.utils.errors import TropismError


def _call(
    context: WorkerContext, method: str, arguments: dict[int, Any], reads_state: bool, guarded: bool
) -> tuple[Results, list[ResetState], list[tuple[int, str]]]:
    """Reset or step a worker's environments. Also return their reset states, and any crashes."""
    envs: RestartableEnvs = context.objects["envs"]
    local, crashes = LocalJointEnvs(envs, resumable=True), []
    local.reads_state = reads_state
    envs.on_crash = (lambda *crash: crashes.append(crash)) if guarded else None
    try:
        if method == "reset":
            envs.remake_broken()
        return (
            getattr(local, method)(arguments),
            envs.reset_states if method == "reset" else [],
            crashes,
        )
    finally:
        envs.disarm_watchdog()


class RemoteJointEnvs:
    """Sends each step's actions to the workers. The policies stay in this process."""

    def __init__(self, workers: WorkerGroup) -> None:
        if workers.overlap:
            raise TropismError("A team's workers wait for each action. Leave overlap out.")
        self._workers, self.size, self.reads_state = workers, workers.size, False
        self.reset_states: list[ResetState] = [{} for _ in range(self.size)]
        self._steps = 0
        self._lost: set[int] = set()
        """The environments of a replaced worker that were not part of the call that failed."""

    @property
    def restarts(self) -> int:
        return self._workers.restarts

    def reset(self, states: Mapping[int, ResetState | None]) -> Results:
        return self._call_all("reset", states)

    def step(self, actions: Mapping[int, Any]) -> Results:
        results = self._call_all("step", actions)
        self._steps += len(actions)
        return results

    def _call_all(self, method: str, arguments: Mapping[int, Any]) -> Results:
        workers, calls, results = self._workers, {}, Results.fromkeys(arguments)
        unusable = {
            env
            for env in arguments
            if env in self._lost and not (method == "reset" and arguments[env])
        }
        self._lost -= arguments.keys()
        for handle in workers.handles:
            first = handle.env_indices.start
            own = {
                x - first: arguments[x]
                for x in handle.env_indices
                if x in arguments and x not in unusable
            }
            if own:  # A failure before the first step suggests a mistake, and is raised.
                message = request(_call, method, own, self.reads_state, self._steps > 0)
                calls[handle] = handle.submit(message, workers.timeout(handle))
        for handle, call in calls.items():
            first = handle.env_indices.start
            try:
                own, states, crashes = workers.reply(call).result()
            except (ProcessLost, RemoteError) as error:
                if isinstance(error, RemoteError) and not self._steps:
                    raise
                self._replace(handle, error, arguments)
                continue
            results |= {first + env: step for env, step in own.items()}
            self.reset_states[first : first + len(states)] = states
            for env, traceback in crashes[:1]:  # One step's crashes count as one.
                workers.count_crash(
                    f"At step {self._steps:,}, environment {first + env}", traceback
                )
        return results

    def _replace(self, handle: WorkerHandle, error: Any, called: Mapping[int, Any]) -> None:
        self._workers.replace(handle, error, self._steps)
        self._workers.make_envs([handle])
        self._lost.update(x for x in handle.env_indices if x not in called)
