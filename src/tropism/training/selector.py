"""Selects a run's best policy, during training and at its end."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from tropism.agent.checkpointer import Checkpointer, read_best
from tropism.agent.core import Core
from tropism.agent.saving import ResumeState
from tropism.agent.selection import Selection
from tropism.agent.team_learner import AnyLearner
from tropism.envs.factory import CompiledEnvs
from tropism.metrics.accumulator import ROW_STEPS, EpisodeWindow, MetricsAccumulator
from tropism.metrics.significance import exceeds
from tropism.training.candidates import Candidate, Candidates
from tropism.training.comparison import Comparison
from tropism.training.config import Envs, RunConfig
from tropism.training.diagnosis import Diagnosis
from tropism.training.evaluator import SPACING, STEP_SHARE, Evaluator
from tropism.utils.errors import TropismError

_COMPILED_INTERVAL = 4000
"""The fewest steps between candidates of a compiled run, which returns to Python for each."""


class PolicySelector:
    """Keeps candidates, evaluates periodically, and compares them once training has ended.

    It never changes the learner, so it has no effect on training.
    """

    within_limits = True

    def __init__(
        self, core: Core[Any], envs: Envs, config: RunConfig, stack: ExitStack, *, has_folder: bool
    ) -> None:
        self._core, self._learner, self._config = core, core.learner, config
        learner = core.learner
        self._cheap_steps = isinstance(envs, CompiledEnvs) and not learner.algorithm.uses_replay
        spacing = _COMPILED_INTERVAL if self._cheap_steps else 0
        self.candidates = Candidates(learner, core.selection, spacing)
        self.candidates.longest = core.longest_episode
        self._evaluator = Evaluator(config, envs, stack) if config.eval_episodes else None
        requested = config.eval_env is not None or config.eval_every is not None
        self._logs_evaluations = has_folder or requested
        periodic = self._logs_evaluations and Evaluator.is_possible(config, envs)
        self._periodic = self._evaluator if periodic else None
        if self._periodic:
            self._periodic.prepare(learner)
            self._periodic.schedule_next(learner.steps)
        elif requested and config.eval_episodes:
            raise TropismError(
                "Evaluating needs an environment of its own. Pass eval_env, or give env as an id "
                "or a function that makes a new one."
            )
        self.checkpointer: Checkpointer | None = None
        self.finished = self.had_rivals = False
        self.findings: list[str] = []
        self._peak: AnyLearner | None = None
        """The policy from before a collapse, if the last one is still selected."""
        self._written: Candidate | None = None

    @property
    def next_step(self) -> int:
        """The next step at which the learner's state is needed."""
        steps = self.candidates.next_step
        return min(steps, self._periodic.next_step) if self._periodic else steps

    def add(self, accumulator: MetricsAccumulator) -> None:
        self.candidates.add(accumulator)
        self._core.longest_episode = self.candidates.longest

    def end_row(self, recent: EpisodeWindow, stop: Callable[[], bool]) -> list[float]:
        """Keep a candidate, evaluate or finish, as due, and return any evaluation's returns."""
        learner, candidates, evaluator = self._learner, self.candidates, self._periodic
        final = learner.steps >= self._config.steps
        changed, returns = candidates.end_interval_if_due(learner), []
        if evaluator and evaluator.is_due(learner.steps, recent, final=final):
            evaluator.schedule_next(learner.steps)
            returns = self._evaluate(evaluator)
        if final:
            fresh = self.finish(stop)
            return returns if self._config.eval_every or not self._logs_evaluations else fresh
        if self.checkpointer is not None and (changed or returns):
            best = next(iter(candidates.known_better(learner)), None)
            if returns or best is not self._written:  # The process may die before a checkpoint.
                self._written = best
                self.write_best(candidates.select(learner))
        return returns

    def _evaluate(self, evaluator: Evaluator) -> list[float]:
        candidates, count = self.candidates, self._config.eval_episodes
        trained = self._learner.steps - candidates.origin
        returns = evaluator.evaluate(self._learner, trained, candidates.longest)
        if len(returns) == count:
            candidates.add_evaluation(self._learner, returns)
            start = candidates.start
            if start.evaluation is None and start.learner.updates:
                start_returns = evaluator.evaluate(start.learner, trained, candidates.longest)
                start.evaluation = start_returns if len(start_returns) == count else None
        return returns

    def finish(self, stop: Callable[[], bool]) -> list[float]:
        """Select the agent's policy, and return the last policy's returns on fresh episodes."""
        evaluator, config = self._evaluator, self._config
        comparison = Comparison(self.candidates, self._learner)
        if evaluator is not None:
            run_episodes = functools.partial(evaluator.run_fresh_episodes, self.candidates.longest)
            report = self._logs_evaluations and config.eval_every is None
            budget = self._budget(comparison) - evaluator.steps_used
            try:
                comparison.run(run_episodes, budget, config.eval_episodes, report=report, stop=stop)
            except Exception as error:  # Training is done, and its result must not be lost now.
                problem = "The comparison of the best policy with the last ended early"
                outcome = "The policy is selected by what was measured until then."
                evaluator.warn_of_error(problem, error, outcome)
        chosen, self._core.selection = comparison.select()
        same_task = config.eval_env is None or config.eval_env == config.env
        limit = evaluator.time_limit if evaluator and same_task else 0
        diagnosis = Diagnosis(comparison, chosen, same_task=same_task, time_limit=limit)
        self.findings = diagnosis.findings()
        if chosen is comparison.last and self.candidates.peak and diagnosis.collapse_warning():
            self._peak = self.candidates.peak.learner
        self.finished, self.had_rivals = True, bool(comparison.rivals)
        return comparison.returns(comparison.last)

    def _budget(self, comparison: Comparison) -> float:
        """Return the simulator steps that selection may take in the whole run."""
        peak, start = self.candidates.peak, self.candidates.start
        trained = self._learner.steps - self.candidates.origin
        if self._logs_evaluations:
            return trained * STEP_SHARE
        if trained < ROW_STEPS:  # So that calling `train` for each rollout stays cheap.
            return 0
        # A step from Python costs as much as dozens of compiled ones, so use few without cause.
        fell = peak is not None and exceeds(peak.training, comparison.last.training, 2)
        if self._cheap_steps and not (fell or start.learner.updates):
            return trained / SPACING["compiled"]
        return trained * STEP_SHARE

    def selection(self) -> Selection:
        """Return the selection made at the end, or until then one from the recorded returns."""
        final = self._core.selection if self.finished else None
        return final or self.candidates.select(self._learner)

    def write_best(self, selection: Selection) -> None:
        assert self.checkpointer is not None
        best = self._peak or selection.earlier or self._learner
        at, longest = self._learner.steps, self.candidates.longest
        self.checkpointer.save_best(best, at, selection.reason, longest)

    def resume_state(self, selection: Selection) -> ResumeState:
        periodic = self._periodic
        return {
            **self.candidates.resume_state(self._learner),
            **selection.resume_state(self._learner),
            "longest_episode": self.candidates.longest,
            "evaluations": periodic and [periodic.last_step, periodic.next_step],
            "evaluation_steps": self._evaluator.steps_used if self._evaluator else 0,
        }

    def restore(self, state: ResumeState, checkpointer: Checkpointer, *, same_task: bool) -> None:
        learner, candidates = self._learner, self.candidates
        if self._periodic and state.get("evaluations"):
            self._periodic.last_step, self._periodic.next_step = state["evaluations"]
        if self._evaluator:
            self._evaluator.steps_used = state.get("evaluation_steps", 0)
        if "candidates" in state:
            candidates.restore(learner, state)
            if not same_task:
                candidates.reset_scores(learner)
        elif (best := read_best(checkpointer.run, learner)) and best[1]["at"] <= learner.steps:
            candidates.start = Candidate(best[0])
