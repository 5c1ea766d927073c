"""Selects the policy of a run with `limits`: the best that keeps within them.

Training measures the sampling policy, whose weights also fluctuate around each limit. The user
gets a deterministic one. So the run averages its recent weights, measures that deterministic
policy's costs, and shifts the multipliers' targets by the difference to those of training.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import jax
import numpy as np

from tropism.agent.checkpointer import Checkpointer
from tropism.agent.core import Core
from tropism.agent.saving import ResumeState, add_prefix, strip_prefix
from tropism.agent.selection import Selection, pack, snapshot, unpack
from tropism.agent.team_learner import AnyLearner, learners_of
from tropism.core.pytrees import map_nodes
from tropism.core.types import HostArray
from tropism.metrics.accumulator import ROW_STEPS, EpisodeStats, EpisodeWindow, MetricsAccumulator
from tropism.policy.multipliers import Multipliers
from tropism.spaces.costs import absent_cost_error
from tropism.storage import naming
from tropism.training.averaging import (
    averaged_learner,
    can_average,
    interpolate,
    parameters_of,
    with_parameters,
)
from tropism.training.config import Envs, RunConfig
from tropism.training.diagnosis import MIN_EPISODES, MIN_STEPS, can_show_progress, constant_reward
from tropism.training.evaluator import Evaluator
from tropism.training.limit_checks import (
    SLACK,
    Measured,
    choose,
    no_progress_warning,
    shortfall_warning,
    unmet_warnings,
)

_AVERAGED_SHARE = 0.1
"""The weights are averaged over about this share of the run so far."""
_PERIODIC_SHARE, _TOTAL_SHARE = 0.09, 0.17
"""The most steps for evaluating, as a share of training: before the end, and in all."""
_MIN_INTERVAL, _INTERVAL_SHARE = 5000, 0.15
_MOST_EPISODES, _MOST_FINAL_EPISODES = 150, 400
_SHORT_EPISODE = 60
"""Shorter episodes are cheap, so that more of them are run."""
_MARGIN = 0.01
"""The share of a limit by which training aims within it, unless costs are measured more finely."""
_CHANGE = 1.5
"""The standard errors by which a difference in cost has changed."""
_KEPT_PER_EVALUATION = 0.7
"""The weight that earlier evaluations keep in the estimate of the difference in cost."""


@dataclasses.dataclass
class _Progress:
    """The numbers that a checkpoint holds."""

    origin: int
    averaged_at: int
    next_evaluation: int
    longest: int
    episodes_run: int = 0
    training_episodes: int = 0
    returns: Any = ()
    first_returns: Any = ()
    late_returns: Any = ()
    """The `EpisodeStats` of all training, of its first episodes, and decaying ones."""
    gaps: Any = None
    """Decaying sums over evaluations, by limit: of weights, differences in cost, and variances."""
    seen: list[str] = dataclasses.field(default_factory=list)
    """The numbers that `info` has held."""


class LimitedSelector:
    """Does for a run with limits what `PolicySelector` does for any other."""

    def __init__(
        self, core: Core[Any], envs: Envs, config: RunConfig, stack: ExitStack, *, has_folder: bool
    ) -> None:
        self._core, self._learner, self._config = core, core.learner, config
        steps = self._learner.steps
        self._progress = _Progress(steps, steps, steps + self._interval(0), core.longest_episode)
        # Runs with other seeds measure on other episodes, so that they do not share an error.
        self._progress.episodes_run = int(np.random.default_rng(self._learner.seed).integers(2**28))
        self._limits = dict(sorted(self._learner.algorithm.limits.items()))
        self._average: Any = None
        """The averages of the actor's parameters, of the prices and of the costs of training."""
        self._start = snapshot(core.selected) if core.selected.updates else None
        self._best: Measured | None = None
        self._evaluator = Evaluator(config, envs, stack) if config.eval_episodes else None
        self._periodic = self._evaluator if Evaluator.is_possible(config, envs) else None
        if self._periodic:
            self._periodic.prepare(self._learner)
        self.checkpointer: Checkpointer | None = None
        self.finished = self.had_rivals = False
        self.findings: list[str] = []

    def _interval(self, trained: int) -> int:
        return self._config.eval_every or max(_MIN_INTERVAL, int(_INTERVAL_SHARE * trained))

    @property
    def _trained(self) -> int:
        return self._learner.steps - self._progress.origin

    @property
    def next_step(self) -> int:
        """The next step at which the learner's state is needed."""
        progress = self._progress
        return progress.averaged_at + max(
            ROW_STEPS, (progress.averaged_at - progress.origin) // 100
        )

    @property
    def within_limits(self) -> bool:
        """Whether the recent training episodes keep within the limits."""
        multipliers = _multipliers(self._learner)
        return bool(multipliers.episodes and all(multipliers.cost <= [*self._limits.values()]))

    def add(self, accumulator: MetricsAccumulator) -> None:
        progress = self._progress
        progress.longest = self._core.longest_episode = max(progress.longest, accumulator.longest)
        progress.training_episodes += accumulator.episodes
        progress.returns = EpisodeStats(*progress.returns).merge(accumulator.episode_stats)
        if EpisodeStats(*progress.first_returns).episodes < MIN_EPISODES:
            progress.first_returns = progress.returns
        late = EpisodeStats(*progress.late_returns)
        kept = max(
            1 - accumulator.episodes / max(_AVERAGED_SHARE * progress.training_episodes, 1), 0
        )
        progress.late_returns = EpisodeStats._make(kept * x for x in late).merge(
            accumulator.episode_stats
        )
        progress.seen = sorted({*progress.seen, *accumulator.info, *accumulator.flags})

    def end_row(self, recent: EpisodeWindow, stop: Callable[[], bool]) -> list[float]:
        """Average, evaluate or finish, as due, and return any evaluation's returns."""
        steps, progress = self._learner.steps, self._progress
        if steps >= self._config.steps:
            return self.finish(stop)
        if steps < self.next_step:
            return []
        self._update_average()
        if not (self._periodic and steps >= progress.next_evaluation and recent.episodes):
            return []
        progress.next_evaluation = steps + self._interval(self._trained)
        budget = _PERIODIC_SHARE * self._trained - self._periodic.steps_used
        count = _affordable(budget, recent.mean_length, _MOST_EPISODES)
        if self._config.eval_every:
            count, budget = max(count, self._config.eval_episodes), math.inf
        measured = self._measure(self._averaged_learner(), count if count > 1 else 0, 2 * budget)
        progress.episodes_run += count
        if measured.episodes > 1:
            self._shift_targets(measured)
            self._best = min(filter(None, (measured, self._best)), key=Measured.rank)
        return measured.returns

    def _update_average(self) -> None:
        learner, progress = self._learner, self._progress
        multipliers = _multipliers(learner)
        now = parameters_of(learner), multipliers.price, multipliers.cost
        weight = (learner.steps - progress.averaged_at) / max(_AVERAGED_SHARE * self._trained, 1)
        keeps = self._average is not None and weight < 1 and can_average(learner)
        self._average = interpolate(self._average, now, weight) if keeps else now
        progress.averaged_at = learner.steps

    def _averaged_learner(self) -> AnyLearner:
        """Return a snapshot with the averaged weights and prices."""
        if self._average is None:
            return self._learner
        parameters, price, cost = self._average
        now = _multipliers(self._learner)
        limits = np.array([*self._limits.values()])
        slack = (now.price == 0) & (cost - now.shift < limits - SLACK * abs(limits))
        price = np.where(slack, np.float32(0), price)
        averaged = averaged_learner(self._learner, parameters)
        _set_multipliers(averaged, price=price)
        return averaged

    def _measure(
        self, learner: AnyLearner, count: int, budget: float, final: bool = False
    ) -> Measured:
        episodes, progress = [], self._progress
        if self._evaluator and count and budget >= 1:
            arguments = learner.policy(), progress.episodes_run, count, progress.longest, budget
            episodes = self._evaluator.run_unseen_episodes(*arguments, finished=final)
        return Measured.of(learner, self._limits, episodes)

    def _shift_targets(self, measured: Measured) -> None:
        """Aim training so that the deterministic policy is up to a standard error within."""
        count, earlier = measured.episodes, np.asarray(self._progress.gaps or 0.0)
        gap = measured.means - self._average[2]
        terms = np.stack([np.ones_like(gap), gap, measured.costs.var(0, ddof=1)]) * count
        if earlier.ndim:  # Earlier gaps are forgotten if this one is clearly higher.
            noise = np.sqrt(terms[2] / count**2 + earlier[2] / earlier[0] ** 2)
            earlier = earlier * (gap - earlier[1] / earlier[0] <= _CHANGE * noise)
        sums = _KEPT_PER_EVALUATION * earlier + terms
        self._progress.gaps = sums.tolist()
        gap, error = sums[1] / sums[0], np.sqrt(sums[2]) / sums[0]
        # A raised target needs evidence, which a rare cost gives slowly. A lowered one is safe.
        shift = np.where(gap < 0, np.maximum(-gap - error, 0), -gap - np.minimum(gap, error))
        limits, now = np.array([*self._limits.values()]), _multipliers(self._learner)
        shift = np.minimum(shift, -gap - np.minimum(error, _MARGIN * abs(limits)))
        # Exploration alone may break a limit, and wind its price up until rewards are ignored. So
        # the level falls by the share of the limit that the deterministic policy leaves unused.
        unused = (limits - measured.means - measured.errors) / np.where(limits, abs(limits), 1)
        unused = np.where((limits == 0) & ~measured.costs.any(0), 1, unused.clip(0, 1))
        unused *= gap < -2 * now.spread / np.sqrt(sums[0])
        changes: Any = {"shift": shift, "integral": np.maximum(now.integral - unused, 0)}
        changes = {name: np.asarray(x, np.float32) for name, x in changes.items()}
        _set_multipliers(self._learner, **changes)

    def finish(self, stop: Callable[[], bool]) -> list[float]:
        """Select the agent's policy, and return its returns on fresh episodes."""
        self.finished, progress = True, self._progress
        for name in self._limits.keys() - progress.seen if progress.training_episodes else ():
            raise absent_cost_error(name, progress.seen)
        before = self._average, progress.averaged_at, self._evaluator and self._evaluator.steps_used
        try:
            return self._select(stop)
        finally:  # A run that is resumed must go on as if it had not stopped.
            self._average, progress.averaged_at, used = before
            if self._evaluator:
                self._evaluator.steps_used = used or 0

    def _select(self, stop: Callable[[], bool]) -> list[float]:
        progress = self._progress
        if self._learner.steps > progress.averaged_at:
            self._update_average()
        named = {"averaged": self._averaged_learner(), "last": self._learner}
        named |= {"earlier": self._best.learner} if self._best else {}
        named |= {"starting": self._start} if self._start else {}
        measure = functools.partial(self._measure, final=True)
        budget, length = 0.0, self._trained / max(progress.training_episodes, 1)
        if self._evaluator and self._trained >= ROW_STEPS and not stop():
            budget = _TOTAL_SHARE * self._trained - min(
                self._evaluator.steps_used, _PERIODIC_SHARE * self._trained
            )
        count = _affordable(budget, length, _MOST_FINAL_EPISODES)
        blend = _blend if can_average(self._learner) else None
        try:
            chosen, reason = choose(named, lambda x, n: measure(x, n, 2 * n * length), count, blend)
        except Exception as error:  # Training is done, and its result must not be lost now.
            assert self._evaluator is not None
            outcome = "The average of the last policies is used."
            self._evaluator.warn_of_error("The final evaluation ended early", error, outcome)
            chosen, reason = choose(named, lambda x, _: measure(x, 0, 0), 0)
        selected = chosen.learner
        if selected is not self._learner:  # An earlier policy's own price had not settled yet.
            selected = snapshot(selected)
            _set_multipliers(selected, price=_multipliers(named["averaged"]).price)
        self._core.selection = Selection.of(selected, self._learner, reason)
        trained = self._average[2] if progress.training_episodes and self._average else None
        self.findings, self.had_rivals = unmet_warnings(chosen, trained), True
        self.findings += filter(None, [self._return_warning(chosen, trained)])
        return chosen.returns

    def _return_warning(self, chosen: Measured, training_costs: HostArray | None) -> str | None:
        progress, steps = self._progress, self._trained
        if steps < MIN_STEPS:
            return None
        stored = progress.returns, progress.first_returns, progress.late_returns
        every, first, late = (EpisodeStats(*x) for x in stored)
        if not self._start and (message := constant_reward(self._learner, every, steps)):
            return message
        if self._config.eval_env is not None or training_costs is None:
            return None
        message = shortfall_warning(chosen, late, training_costs)
        if message or self._start or not can_show_progress(first, steps):
            return message
        return no_progress_warning(chosen, first)

    def selection(self) -> Selection:
        """Return the selection made at the end, or until then the average of the last policies."""
        final = self._core.selection if self.finished else None
        reason = "it averages the last policies, and the run did not reach its final evaluation"
        return final or Selection.of(self._averaged_learner(), self._learner, reason)

    def write_best(self, selection: Selection) -> None:
        assert self.checkpointer is not None
        best, longest = selection.earlier or self._learner, self._progress.longest
        self.checkpointer.save_best(best, self._learner.steps, selection.reason, longest)

    def resume_state(self, selection: Selection) -> ResumeState:
        saved = add_prefix("average/", naming.name_arrays(self._average))
        header = {"progress": vars(self._progress), "limits": self._limits}
        if self._start is not None:
            header["start"] = pack(self._start, self._learner, saved)
        if (best := self._best) is not None:
            header["best"] = pack(best.learner, self._learner, saved)
            saved |= {"best_returns": best.returns, "best_costs": best.costs}
        used = self._evaluator.steps_used if self._evaluator else 0
        saved |= {
            "limits": header,
            "evaluation_steps": used,
            "longest_episode": self._progress.longest,
        }
        return saved | selection.resume_state(self._learner)

    def restore(self, state: ResumeState, checkpointer: Checkpointer, *, same_task: bool) -> None:
        header, learner = state.get("limits", {}), self._learner
        if not same_task or header.get("limits") != self._limits:
            return
        self._progress = _Progress(**header["progress"])
        self._start = unpack(header["start"], learner, state) if "start" in header else None
        if "best" in header:
            best = unpack(header["best"], learner, state)
            self._best = Measured(best, self._limits, state["best_returns"], state["best_costs"])
        if arrays := strip_prefix("average/", state):
            like = parameters_of(learner), *(_multipliers(learner).price,) * 2
            self._average = naming.fill(like, arrays)
        if self._evaluator:
            self._evaluator.steps_used = state["evaluation_steps"]


def _blend(first: AnyLearner, second: AnyLearner, share: float) -> AnyLearner:
    return with_parameters(first, interpolate(parameters_of(first), parameters_of(second), share))


def _affordable(steps: float, length: float, most: int) -> int:
    return int(min(steps, most * max(length, _SHORT_EPISODE)) / max(length, 1))


def _multipliers(learner: AnyLearner) -> Any:
    """Return the multipliers. In a team, every group's count the same costs."""
    return jax.device_get(learners_of(learner)[0].flattened_actor.tree().multipliers)


def _set_multipliers(learner: AnyLearner, **changes: Any) -> None:
    learner.state = map_nodes(
        Multipliers, lambda x: dataclasses.replace(x, **changes), learner.state
    )
