"""Finds the policy that a run hands over, as training goes and at its end."""

import contextlib
import functools
import warnings
from collections.abc import Callable

from tropism.agent.checkpointer import Checkpointer, read_best
from tropism.agent.core import AgentCore
from tropism.agent.learner import Learner
from tropism.agent.saving import ResumeState
from tropism.agent.selection import Selection
from tropism.envs.factory import CompiledEnvs
from tropism.metrics.accumulator import ROW_STEPS, EpisodeWindow, MetricsAccumulator
from tropism.metrics.significance import exceeds
from tropism.training.candidates import Candidate, Candidates
from tropism.training.comparison import Comparison
from tropism.training.config import Envs, RunConfig
from tropism.training.diagnosis import Diagnosis
from tropism.training.evaluator import SHARE, SPACING, Evaluator
from tropism.utils.credentials import redact
from tropism.utils.errors import TropismError, TropismWarning

_COMPILED_STRETCH = 4000
"""A compiled program returns to Python for each candidate, so it offers fewer of them."""


class PolicySelector:
    """Keeps candidates, evaluates now and then, and compares them once training has ended.

    It never changes the learner, so training takes the same course with it and without.
    """

    def __init__(
        self,
        core: AgentCore,
        envs: Envs,
        config: RunConfig,
        stack: contextlib.ExitStack,
        *,
        kept: bool,
    ) -> None:
        self._core, self._learner, self._config = core, core.learner, config
        learner = core.learner
        self._fast = isinstance(envs, CompiledEnvs) and not learner.algorithm.uses_replay
        spacing = _COMPILED_STRETCH if self._fast else 0
        self.candidates = Candidates(learner, core.selection, spacing)
        self.candidates.longest = core.longest_episode
        self._evaluator = Evaluator(config, envs, stack) if config.eval_episodes else None
        asked = config.eval_env is not None or config.eval_every is not None
        self._reports = kept or asked
        self._periodic = (
            self._evaluator if self._reports and Evaluator.possible(config, envs) else None
        )
        if self._periodic:
            self._periodic.prepare(learner)
            self._periodic.wait_from(learner.steps)
        elif asked and config.eval_episodes:
            raise TropismError(
                "Evaluating needs an environment of its own. Pass eval_env, or give env as an id "
                "or a function that makes a new one."
            )
        self.checkpointer: Checkpointer | None = None
        self.finished = self.had_rivals = False
        self.findings: list[str] = []
        self._peak: Learner | None = None
        """The policy from before a fall, if the last one is used all the same."""
        self._written: Candidate | None = None

    @property
    def next_step(self) -> int:
        """The step at which it next needs the learner's state."""
        steps = self.candidates.next_step
        return min(steps, self._periodic.next_step) if self._periodic else steps

    def add(self, accumulator: MetricsAccumulator) -> None:
        self.candidates.add(accumulator)
        self._core.longest_episode = self.candidates.longest

    def end_row(self, recent: EpisodeWindow, stop: Callable[[], bool]) -> list[float]:
        """Do what is due with the learner's state, and return the returns of any evaluation."""
        learner, candidates, evaluator = self._learner, self.candidates, self._periodic
        final = learner.steps >= self._config.steps
        changed, returns = candidates.offer(learner), []
        if evaluator and evaluator.due(learner.steps, recent, final=final):
            evaluator.wait_from(learner.steps)
            returns = self._evaluate(evaluator)
        if final:
            fresh = self.finish(stop)
            return returns if self._config.eval_every or not self._reports else fresh
        if self.checkpointer is not None and (changed or returns):
            best = next(iter(candidates.proven(learner)), None)
            if returns or best is not self._written:  # A kill would not wait for a checkpoint.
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
                found = evaluator.evaluate(start.learner, trained, candidates.longest)
                start.evaluation = found if len(found) == count else None
        return returns

    def finish(self, stop: Callable[[], bool]) -> list[float]:
        """Select the agent's policy, and return the last policy's returns on fresh episodes."""
        evaluator, config = self._evaluator, self._config
        comparison = Comparison(self.candidates, self._learner)
        if evaluator is not None:
            play = functools.partial(evaluator.play_fresh, self.candidates.longest)
            report = self._reports and config.eval_every is None
            budget = self._budget(comparison) - evaluator.spent
            try:
                comparison.run(play, budget, config.eval_episodes, report=report, stop=stop)
            except Exception as error:  # Training is done, and its result must not be lost now.
                cause = redact(repr(error), config.env_kwargs)
                warnings.warn(
                    f"The comparison of the best policy with the last ended early ({cause}). The "
                    "policy is selected by what was measured until then.",
                    TropismWarning,
                    stacklevel=1,
                )
        chosen, self._core.selection = comparison.select()
        same_task = config.eval_env is None or config.eval_env == config.env
        limit = evaluator.time_limit if evaluator and same_task else 0
        diagnosis = Diagnosis(comparison, chosen, same_task=same_task, time_limit=limit)
        self.findings = diagnosis.findings()
        if chosen is comparison.last and self.candidates.peak and diagnosis.fall():
            self._peak = self.candidates.peak.learner
        self.finished, self.had_rivals = True, bool(comparison.rivals)
        return comparison.returns(comparison.last)

    def _budget(self, comparison: Comparison) -> float:
        """Return the simulator steps that selecting may take in the whole run."""
        peak, start = self.candidates.peak, self.candidates.start
        trained = self._learner.steps - self.candidates.origin
        if self._reports:
            return trained * SHARE
        if trained < ROW_STEPS:  # So that calling `train` for each rollout stays cheap.
            return 0
        # A step from Python costs as much as dozens of compiled ones, so it needs a reason.
        fell = peak is not None and exceeds(peak.training, comparison.last.training, 2)
        if self._fast and not (fell or start.learner.updates):
            return trained / SPACING["compiled"]
        return trained * SHARE

    def selection(self) -> Selection:
        """Return the selection made at the end, or until then one from the records."""
        made = self._core.selection if self.finished else None
        return made or self.candidates.select(self._learner)

    def write_best(self, selection: Selection) -> None:
        assert self.checkpointer is not None
        best = self._peak or selection.earlier or self._learner
        at, longest = self._learner.steps, self.candidates.longest
        self.checkpointer.save_best(best, at, selection.reason, longest)

    def progress(self, selection: Selection) -> ResumeState:
        periodic = self._periodic
        return {
            **self.candidates.progress(self._learner),
            **selection.progress(self._learner),
            "longest_episode": self.candidates.longest,
            "evaluations": periodic and [periodic.last_step, periodic.next_step],
            "evaluation_steps": self._evaluator.spent if self._evaluator else 0,
        }

    def restore(
        self, progress: ResumeState, checkpointer: Checkpointer, *, same_task: bool
    ) -> None:
        learner, candidates = self._learner, self.candidates
        if self._periodic and progress.get("evaluations"):
            self._periodic.last_step, self._periodic.next_step = progress["evaluations"]
        if self._evaluator:
            self._evaluator.spent = progress.get("evaluation_steps", 0)
        if "candidates" in progress:
            candidates.restore(learner, progress)
            if not same_task:
                candidates.rescore(learner)
        elif (best := read_best(checkpointer.run, learner)) and best[1]["at"] <= learner.steps:
            candidates.start = Candidate(best[0])
