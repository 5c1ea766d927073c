"""The internal state of an `Agent` or a `Team`, for the code that trains and saves it."""

import math
import os
from typing import Any, Generic, Self, TypeVar

from tropism.agent import saving
from tropism.agent.checkpointer import Checkpointer
from tropism.agent.collector import Collector, EnvShard
from tropism.agent.learner import Learner
from tropism.agent.offline import OfflineQueue
from tropism.agent.provenance import Record
from tropism.agent.saving import ResumeState
from tropism.agent.selection import Selection, version
from tropism.agent.team_learner import AnyLearner
from tropism.envs.goals import goal_functions
from tropism.metrics.accumulator import ROW_STEPS, MetricsAccumulator, MetricsRow
from tropism.storage.runs import RunFolder
from tropism.utils.errors import TropismError, warn
from tropism.utils.html import html_table

L = TypeVar("L", bound=AnyLearner)


class Core(Generic[L]):
    """Holds the learner of an agent or a team, and what its last run left."""

    def __init__(self, learner: L, saved: ResumeState | None = None) -> None:
        self.learner = learner
        self._selection: Selection | None = Selection.restore(learner, saved or {})
        self.longest_episode: int = (saved or {}).get("longest_episode", 0)
        self.data: list[Record] = (saved or {}).get("data", [])
        """The recorded episodes that the agent has learned from."""
        self.metrics: MetricsRow = {}
        self.curve: list[MetricsRow] = []
        """The returns and costs of training without a run folder."""
        self._run: tuple[RunFolder, Any] | None = None

    @property
    def selection(self) -> Selection | None:
        """The selection of the last run, or None once the learner has been updated again."""
        if self._selection is not None and self._selection.last_version != version(self.learner):
            self._selection = None
        return self._selection

    @selection.setter
    def selection(self, selection: Selection | None) -> None:
        self._selection = selection

    @property
    def selected(self) -> L:
        """The learner whose policy the agent uses. It is read-only, and may have no replay."""
        return (self.selection and self.selection.earlier) or self.learner

    def resume_state(self) -> ResumeState:
        """Return the state to save beside the learner, which the constructor reads back."""
        selected = self.selection.resume_state(self.learner) if self.selection else {}
        return {**selected, "longest_episode": self.longest_episode, "data": self.data}

    @property
    def run_folder(self) -> RunFolder | None:
        """The folder of the run that made the agent, unless the agent has learned since."""
        run, then = self._run or (None, None)
        return run if run and then == version(self.learner) and run.exists else None

    def remember_run(self, run: RunFolder | None) -> None:
        self._run = (run, version(self.learner)) if run else None

    def html(self, *facts: tuple[str, str]) -> str:
        """Return a table for notebooks, with these facts among its rows."""
        learner = self.learner
        rows: list[tuple[str, object]] = [("Algorithm", type(learner.algorithm).__name__), *facts]
        rows += [("Steps", f"{learner.steps:,}"), ("Updates", f"{learner.updates:,}")]
        latest = {x: self.metrics.get(x) for x in ("return", "rating", "evaluation")}
        rows += [(f"Latest {name}", x) for name, x in latest.items() if x is not None]
        return html_table((), rows, filter(None, [self.selection]))

    def warn_if_untrained(self, stacklevel: int = 3) -> None:
        if (learner := self.learner).steps and not learner.updates:
            warn(
                f"The agent has learned nothing yet: it has taken {learner.steps} steps, and "
                f"updates after every {math.prod(learner.rollout_shape)}, once any warm-up is "
                "over. VPG also waits for whole episodes. Take more steps, or after experience "
                "call update.",
                stacklevel=stacklevel,
            )


class AgentCore(Core[Learner]):
    """Also holds the user's own loop."""

    def __init__(self, learner: Learner, saved: ResumeState | None = None) -> None:
        super().__init__(learner, saved)
        self.envs = 1
        self.offline_queue = OfflineQueue(learner)
        self.checkpointer: Checkpointer | None = None
        """The writer of the run folder, if the user's own loop has one."""
        self.pending: set[int] = set()
        """The environments of the user's own loop that have an action but no outcome yet."""
        self.goal_env: Any = None
        """The object whose `compute_reward` relabels goals in the user's own loop."""
        self._collector: Collector | None = None
        self._pid = os.getpid()

    @classmethod
    def reopen(
        cls, checkpointer: Checkpointer, requested: Learner, device: str | None, goal_env: Any
    ) -> Self:
        """Resume the user's own loop from its folder, truncating the saved episodes."""
        learner, saved = saving.restore(*checkpointer.run.read_newest(), requested.requested)
        if not isinstance(learner, Learner):
            raise TropismError(f"{checkpointer.run.folder} holds a team. Choose another folder.")
        problem = requested.problem
        learner.problem.require_spaces(problem.observations.gymnasium, problem.actions.gymnasium)
        learner.set_device(device)
        core = cls(learner, saved)
        core.envs, core.goal_env = learner.problem.envs, goal_env
        if (collector := core.collector_for(0)).restore(saved):
            for env_index in range(core.envs):
                collector.truncate(env_index)
        core.metrics = checkpointer.reopen(learner, saved)
        settings = {**saving.describe(learner), "settings_apply": True}
        checkpointer.run.write_description({**checkpointer.run.describe(), **settings})
        return core

    def checkpoint(self) -> None:
        if self.checkpointer is not None:
            rollout = self._collector.resume_state() if self._collector else {}
            self.checkpointer.checkpoint(self.learner, {**rollout, **self.resume_state()})

    def checkpoint_if_due(self) -> None:
        if self.checkpointer is not None and self.checkpointer.due:
            self.checkpoint()

    def close(self) -> None:
        if self.checkpointer is not None:
            with self.checkpointer:
                try:
                    self.checkpoint()
                finally:
                    self.checkpointer = None
        self.learner.warn_of_outliers()

    def close_if_abandoned(self) -> None:
        """Close an agent that is garbage-collected or open at exit, except in a forked child."""
        if os.getpid() == self._pid and self.checkpointer and self.checkpointer.run.exists:
            self.close()

    def collector_for(self, env: int) -> Collector:
        """Return the collector of the user's own loop, after checking the environment's index."""
        if not hasattr(env, "__index__") or not 0 <= env < self.envs:
            raise TropismError(
                f"env must be from 0 to {self.envs - 1}, got {env!r}. "
                "For more simulators, make the Agent with envs=N, or set agent.envs."
            )
        if self._collector is None:
            self.require_alone("your own loop")
            self.learner.prepare_for_host(self.envs)
            self.learner.unbind_default_schedules()
            # A simulator may wait for its step while another finishes a rollout.
            shard, goals = EnvShard(stale=self.envs > 1), goal_functions(self.goal_env)
            self._collector = Collector(self.learner, self.envs, shard, goals, together=False)
        return self._collector

    def require_no_pending_action(self, method: str) -> None:
        if self.pending:
            raise TropismError(
                f"{method} was called with an action pending for environment {min(self.pending)}. "
                "Call observe first, or abort_episode."
            )

    def flush(self) -> bool:
        """Learn from the steps of the user's own loop, and return whether there were any."""
        if self._collector is None or not any(self._collector.filled):
            return False
        self._collector.flush()
        self._update_metrics(ROW_STEPS)
        return True

    def _update_metrics(self, row_steps: int) -> None:
        """Publish the current row of metrics, and log it if it covers at least `row_steps`."""
        if self._collector is not None and (accumulator := self._collector.accumulator).steps:
            if complete := accumulator.steps >= row_steps:
                self._collector.take_accumulator()
            self.publish(accumulator, log=complete)

    def publish(self, accumulator: MetricsAccumulator, *, log: bool) -> None:
        """Set `metrics` from the accumulator. With `log`, also write it to any run folder."""
        self.longest_episode = max(self.longest_episode, accumulator.longest)
        counts = {"steps": self.learner.steps, "updates": self.learner.updates}
        seconds = {"seconds": self.checkpointer.elapsed} if self.checkpointer else {}
        self.metrics = {**counts, **seconds, **accumulator.row()}
        if log and self.checkpointer is not None:
            self.checkpointer.log(self.metrics)

    def end_own_loop(self) -> None:
        """Learn from the steps of the user's own loop, and end its episodes."""
        self.flush()
        self._update_metrics(1)
        self._collector = None
        self.pending.clear()

    def leave_own_loop(self) -> None:
        """End the user's own loop, and learn from queued episodes before the policy changes."""
        self.end_own_loop()
        self.offline_queue.learn_from_queue(MetricsAccumulator())

    def warn_if_untrained(self, stacklevel: int = 3) -> None:
        if self.offline_queue.queued:
            message = "The agent has yet to learn from the episodes it was given. Call update."
            warn(message, stacklevel=stacklevel)
        else:
            super().warn_if_untrained(stacklevel + 1)

    def require_alone(self, use: str) -> None:
        if self.learner.problem.membership:
            raise TropismError(
                f"The agent belongs to a team, whose states and rewards {use} would lack. Train "
                "the team as a whole, or take this agent's policy as team.policy()[name]."
            )

    def require_one_role(self) -> None:
        if (membership := self.learner.problem.membership) and membership.members > 1:
            raise TropismError(
                f"{membership.members} agents of a team share this one, and each may act in its "
                "own way. Take the policy of one of them, as team.policy()[name]."
            )
