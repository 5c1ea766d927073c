"""Runs episodes for a run: evaluations during training, and the comparison at its end."""

import contextlib
import math
from typing import NamedTuple

from tropism.agent.team_learner import AnyLearner
from tropism.cluster.remote import ProcessLost, RemoteError, WorkerContext, last_line
from tropism.drivers.worker_group import WorkerGroup
from tropism.envs import shared_state
from tropism.envs.factory import CompiledEnvs, as_host_envs, open_envs
from tropism.envs.host import HostEnvs, VectorEnvs, refuse_running_statistics
from tropism.envs.restartable import RestartableEnvs
from tropism.envs.source import EnvSource
from tropism.evaluation.runner import (
    MAX_STEPS,
    Controller,
    Episode,
    EpisodeRunner,
    step_limit,
    time_limit,
)
from tropism.metrics.accumulator import EpisodeWindow
from tropism.training.config import Envs, RunConfig
from tropism.utils.credentials import redact
from tropism.utils.errors import TropismError, warn

_MIN_INTERVAL = 5000
SPACING = {"host": 20, "compiled": 200}
"""Training steps per evaluation step. Evaluation always steps from Python, which is slower."""

STEP_SHARE, _PERIODIC_SHARE = 0.09, 0.06
"""The most steps for automatic evaluation, as a share of training: in all, and before the end.
With the few steps that test whether copies share state, the total stays within a tenth."""

SEED = 2**31
"""The seed of every evaluation during training, far from the usual seeds of `evaluate`."""
_FRESH_SEED = 2**32
"""The seed of the final comparison, whose episodes had no part in choosing the candidates."""


class _Request(NamedTuple):
    policy: Controller
    seed: int
    first: int
    episodes: int | None
    """The number of episodes, or None for one in each environment."""
    longest: int
    budget: float


class _Result(NamedTuple):
    episodes: list[Episode]
    steps: int
    time_limit: int


def _run_episodes(request: _Request, envs: HostEnvs, declared_limit: int) -> _Result:
    """Run the requested episodes, stopping at the first that reaches the step limit."""
    limit = max(step_limit(envs, request.longest), declared_limit)
    runner, episodes = EpisodeRunner(request.policy, envs, limit, request.seed, request.budget), []
    count = request.episodes or (envs.size if isinstance(envs, VectorEnvs) else 1)
    for _, episode in runner.episodes(count, request.first):
        episodes.append(episode)
        if not episode.ended:
            break
    return _Result(episodes, runner.steps, declared_limit)


def _run_in_worker(
    context: WorkerContext, source: EnvSource, seconds: float, request: _Request, finished: bool
) -> _Result:
    """Run the request in a worker, reusing a single simulator, since a second may not open."""
    if "eval_envs" not in context.objects:
        train_envs = context.objects["envs"]
        if finished and train_envs.size == 1:
            train_envs.on_crash, context.objects["eval_envs"] = None, train_envs
        else:
            envs = RestartableEnvs(source, 1, seconds, train_envs.making_seconds)
            context.objects["eval_envs"] = context.enter_context(contextlib.closing(envs))
    envs = context.objects["eval_envs"]
    try:
        return _run_episodes(request, envs, time_limit(envs))
    except Exception:
        with contextlib.suppress(Exception):
            context.objects.pop("eval_envs").close()
        raise
    finally:
        envs.disarm_watchdog()


def _share_state(first: Envs, second: Envs) -> bool:
    isolated = CompiledEnvs, WorkerGroup
    if isinstance(first, isolated) or isinstance(second, isolated):
        return False
    return shared_state.interfere(first, second)


class Evaluator:
    """Schedules and runs evaluations. The schedule is in steps, so a resumed run keeps it."""

    def __init__(self, config: RunConfig, train_envs: Envs, stack: contextlib.ExitStack) -> None:
        self._config, self._stack = config, stack
        self._spacing = SPACING["compiled" if isinstance(train_envs, CompiledEnvs) else "host"]
        self._spacing *= max(config.staffing.workers, 1)
        self._train_envs = train_envs
        self._envs: Envs | None = None
        self._host_envs: tuple[HostEnvs, int] | None = None
        """The environments as Python steps them, and their time limit."""
        self.last_step = self.next_step = 0
        self.steps_used = 0
        """The simulator steps that count towards `STEP_SHARE`."""
        self.time_limit = 0
        self._failed = self._warned_of_truncation = False
        self._separate = True
        """Whether evaluating leaves the training episodes in progress undisturbed."""
        if config.eval_env is not None:
            kwargs = config.env_kwargs if config.eval_env == config.env else None
            self._envs = stack.enter_context(
                open_envs(config.with_fixed(config.eval_env), None, 1, kwargs)
            )
            refuse_running_statistics(self._envs)
        elif isinstance(train_envs, CompiledEnvs):
            self._envs = train_envs

    @staticmethod
    def is_possible(config: RunConfig, train_envs: Envs) -> bool:
        """Return whether a separate environment is available. The user's own is in mid-episode."""
        can_copy = isinstance(train_envs, CompiledEnvs) or train_envs.repeatable
        return config.eval_episodes > 0 and (config.eval_env is not None or can_copy)

    def prepare(self, learner: AnyLearner) -> None:
        """Choose where to evaluate. This may reset environments, so call it before training."""
        envs, train_envs = self._envs, self._train_envs
        if envs is not None:
            if _share_state(train_envs, envs):
                raise TropismError(
                    "eval_env must be separate from env, and share no state with it, or evaluating "
                    "would interrupt the training episodes."
                )
            learner.require_spaces(envs.observation_space, envs.action_space)
        elif isinstance(train_envs, WorkerGroup):
            self._separate = train_envs.can_evaluate()
        elif train_envs.size == 1:  # With more, copies are already known to be independent.
            envs = self._envs = self._open_another(quiet=False)
            self._separate = envs is not train_envs and not _share_state(train_envs, envs)

    def schedule_next(self, steps: int) -> None:
        every = self._config.eval_every
        self.last_step = steps
        self.next_step = (steps // every + 1) * every if every else steps + _MIN_INTERVAL

    def is_due(self, steps: int, recent: EpisodeWindow, *, final: bool) -> bool:
        """Return whether to evaluate now. Without `eval_every`, the final row has none."""
        config = self._config
        if config.eval_every is not None:
            return final or steps >= self.next_step
        if final or steps < self.next_step:
            return False
        if not recent.episodes:  # Episodes may never end.
            self.next_step = steps + _MIN_INTERVAL
            return False
        cost = config.eval_episodes * recent.mean_length
        self.next_step = self.last_step + round(self._spacing * cost)
        return steps >= self.next_step

    def evaluate(self, learner: AnyLearner, trained: int, longest: int) -> list[float]:
        """Return the policy's returns on the fixed episodes, after `trained` steps of training.

        Only episodes that end within the step budget count. If one is truncated at the step limit,
        the result is empty.
        """
        automatic = self._config.eval_every is None
        budget = trained * _PERIODIC_SHARE - self.steps_used if automatic else math.inf
        request = _Request(learner.policy(), SEED, 0, self._config.eval_episodes, longest, budget)
        if not self._open_for_evaluation():
            return []
        episodes, steps = self._dispatch(request, finished=False)
        if automatic:
            self.steps_used += steps
        if episodes and not episodes[-1].ended and episodes[-1].length >= MAX_STEPS:
            if not self._warned_of_truncation:
                warn(
                    f"An episode of an evaluation had not ended after {episodes[-1].length:,} "
                    "steps, so that evaluation is left out. If episodes may last longer, declare "
                    "their limit with max_episode_steps or Gymnasium's TimeLimit."
                )
            self._warned_of_truncation = True
            return []
        return [episode.total for episode in episodes if episode.ended]

    def run_fresh_episodes(
        self, longest: int, learner: AnyLearner, first: int, budget: float
    ) -> tuple[list[Episode], int]:
        """Run episodes for the comparison. Training has ended, so its environments may be used."""
        self._open_for_comparison()
        request = _Request(learner.policy(), _FRESH_SEED, first, None, longest, budget)
        episodes, steps = self._dispatch(request, finished=True)
        self.steps_used += steps
        return episodes, steps

    def run_unseen_episodes(
        self,
        policy: Controller,
        first: int,
        count: int,
        longest: int,
        budget: float,
        *,
        finished: bool,
    ) -> list[Episode]:
        """Run up to `count` episodes from number `first` on, and return those that ended."""
        if finished:
            self._open_for_comparison()
        elif not self._open_for_evaluation():
            return []
        request = _Request(policy, _FRESH_SEED, first, count, longest, budget)
        episodes, steps = self._dispatch(request, finished=finished)
        self.steps_used += steps
        return [episode for episode in episodes if episode.ended]

    def _open_for_evaluation(self) -> bool:
        """Return whether there is an environment to evaluate in while training goes on."""
        if self._envs is None and not isinstance(self._train_envs, WorkerGroup):
            self._envs = self._open_another(quiet=False)
            self._separate = self._envs is not self._train_envs
        return self._separate

    def _open_for_comparison(self) -> None:
        train_envs = self._train_envs
        if self._envs is None and not isinstance(train_envs, WorkerGroup):
            # If training used a single simulator, a second one may fail to open.
            several = train_envs.size > 1 and getattr(train_envs, "repeatable", False)
            self._envs = self._open_another(quiet=True) if several else train_envs

    def _dispatch(self, request: _Request, *, finished: bool) -> tuple[list[Episode], int]:
        if self._envs is None or isinstance(self._envs, WorkerGroup):
            result = self._send_to_worker(request, finished)
        else:
            self._host_envs = self._host_envs or (as_host_envs(self._envs), time_limit(self._envs))
            result = _run_episodes(request, *self._host_envs)
        self.time_limit = result.time_limit
        return result.episodes, result.steps

    def _send_to_worker(self, request: _Request, finished: bool) -> _Result:
        """Run the request in a worker, since the simulator may crash or be installed only there."""
        workers = self._train_envs
        assert isinstance(workers, WorkerGroup)
        steps = (request.episodes or 1) * (request.longest or MAX_STEPS)
        try:
            result = workers.call_first_worker(
                steps, _run_in_worker, workers.source, workers.step_seconds, request, finished
            )
        except (RemoteError, ProcessLost) as error:
            self._separate = not self._failed
            message = f"An evaluation failed, and is left out: {last_line(str(error.args[0]))}."
            if self._failed and not finished:
                message += " No more are made."
            self._failed = True
            warn(redact(message, self._config.env_kwargs))
            return _Result([], 0, self.time_limit)
        self._failed = False
        return result

    def _open_another(self, *, quiet: bool) -> Envs:
        """Open a further environment, or return the training ones if the simulator refuses."""
        config = self._config
        try:
            return self._stack.enter_context(open_envs(config.source, None, 1, config.env_kwargs))
        except Exception as error:
            if not quiet:
                problem = "No further environment could be made for evaluating"
                outcome = "Training continues without evaluations, and selects a policy at its end."
                self.warn_of_error(problem, error, outcome)
            return self._train_envs

    def warn_of_error(self, problem: str, error: Exception, outcome: str) -> None:
        warn(f"{problem} ({redact(repr(error), self._config.env_kwargs)}). {outcome}")
