"""The `Driver` interface, and the choice of a driver for each kind of environment."""

from collections.abc import Callable
from typing import Any, Protocol

from tropism.agent.collector import EnvShard
from tropism.agent.learner import Learner
from tropism.agent.saving import ResumeState
from tropism.agent.team_learner import AnyLearner, TeamLearner
from tropism.drivers.compiled import CompiledDriver
from tropism.drivers.distributed import DistributedDriver
from tropism.drivers.host import HostDriver
from tropism.drivers.multi_agent.driver import TeamDriver
from tropism.drivers.multi_agent.remote import RemoteJointEnvs
from tropism.drivers.worker_group import WorkerGroup
from tropism.envs.compiled.base import AsGymnasium
from tropism.envs.factory import CompiledEnvs
from tropism.envs.goals import goal_functions
from tropism.envs.host import EnvList, HostEnvs
from tropism.envs.multi_agent.batch import JointEnvs, LocalJointEnvs
from tropism.metrics.accumulator import Intervals


class Driver(Protocol):
    """Collects rollouts and updates a learner. Call `start` or `restore` first."""

    def start(self) -> None:
        """Start a new episode in every environment."""

    def restore(self, saved: ResumeState) -> str | None:
        """Continue from a checkpoint. If some episodes had to restart, return the reason."""

    def resume_state(self) -> ResumeState:
        """Return the state that `restore` needs."""

    def run(self, per_row: int, max_rollouts: int, should_pause: Callable[[], bool]) -> Intervals:
        """Collect and learn from `per_row` rollouts, and yield their row's accumulator.

        A driver may continue with further rows of metrics, up to `max_rollouts` in all. One that
        can pause within a row calls `should_pause`, and continues that row in the next call.
        """

    @property
    def row_in_progress(self) -> bool:
        """Whether steps have been collected since the last row of metrics."""

    def finish(self) -> Intervals:
        """End any row in progress early, after learning from its steps so far."""


def runs_compiled(learner: Learner, envs: CompiledEnvs) -> bool:
    """Return whether the whole loop can be compiled. Goals are relabelled only on the host."""
    return not (learner.relabelled_copies and goal_functions(envs.env))


def joint_envs(envs: Any, *, resumable: bool) -> JointEnvs:
    """Return opened environments of several agents in the form that a team's driver steps."""
    if isinstance(envs, WorkerGroup):
        return RemoteJointEnvs(envs)
    return LocalJointEnvs(envs, resumable=resumable)


def driver_for(
    learner: AnyLearner, envs: HostEnvs | CompiledEnvs | WorkerGroup, *, resumable: bool
) -> Driver:
    if isinstance(learner, TeamLearner):
        return TeamDriver(learner, joint_envs(envs, resumable=resumable), resumable=resumable)
    if isinstance(envs, CompiledEnvs):
        if runs_compiled(learner, envs):
            return CompiledDriver(learner, envs.env, envs.size)
        envs = EnvList([AsGymnasium(envs.env) for _ in range(envs.size)])
    learner.prepare_for_host(envs.size)
    if isinstance(envs, WorkerGroup):
        return DistributedDriver(learner, envs, resumable=resumable)
    return HostDriver(learner, envs, EnvShard(), resumable=resumable)
