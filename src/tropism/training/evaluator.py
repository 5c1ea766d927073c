"""Plays episodes for a run: evaluations during training, and the comparison at its end."""

import contextlib
import math
import warnings
from typing import NamedTuple

from tropism.agent.learner import Learner
from tropism.cluster.remote import ProcessLost, RemoteError, WorkerContext, last_line
from tropism.drivers.worker_group import WorkerGroup
from tropism.envs import shared_state
from tropism.envs.factory import CompiledEnvs, on_host, open_envs
from tropism.envs.host import HostEnvs, VectorEnvs, refuse_running_statistics
from tropism.envs.restartable import RestartableEnvs
from tropism.envs.source import EnvSource
from tropism.evaluation.runner import MAX_STEPS, Episode, EpisodeRunner, step_limit, time_limit
from tropism.metrics.accumulator import EpisodeWindow
from tropism.policy.policy import Policy
from tropism.training.config import Envs, RunConfig
from tropism.utils.credentials import redact
from tropism.utils.errors import TropismError, TropismWarning

_FEWEST_STEPS = 5000
SPACING = {"host": 20, "compiled": 200}
"""Steps of training for each one of evaluation, which always steps from Python."""

SHARE, _SHARE_BEFORE_THE_END = 0.09, 0.06
"""All that is played unasked takes at most this share of the steps of training. With the few steps
that test whether copies share state, it stays within a tenth."""

SEED = 2**31
"""Every evaluation plays the same episodes, which no usual seed of `evaluate` selects."""
_FRESH_SEED = 2**32
"""Selects the episodes of the comparison, on which no candidate was picked."""


class _Request(NamedTuple):
    policy: Policy
    seed: int
    first: int
    episodes: int | None
    """None asks for one in each lane."""
    longest: int
    budget: float


class _Played(NamedTuple):
    episodes: list[Episode]
    steps: int
    time_limit: int


def _play(request: _Request, envs: HostEnvs, declared: int) -> _Played:
    """Play until the request is met, or an episode is cut."""
    limit = max(step_limit(envs, request.longest), declared)
    table, played = EpisodeRunner(request.policy, envs, limit, request.seed, request.budget), []
    count = request.episodes or (envs.size if isinstance(envs, VectorEnvs) else 1)
    for _, episode in table.episodes(count, request.first):
        played.append(episode)
        if not episode.ended:
            break
    return _Played(played, table.steps, declared)


def _examine(
    home: WorkerContext, source: EnvSource, seconds: float, request: _Request, finished: bool
) -> _Played:
    """Runs in a worker. If that has one simulator, the process may not allow a second."""
    if "examined" not in home.kept:
        own = home.kept["envs"]
        if finished and own.size == 1:
            own.on_crash, home.kept["examined"] = None, own
        else:
            made = RestartableEnvs(source, 1, seconds, own.making_seconds)
            home.kept["examined"] = home.enter_context(contextlib.closing(made))
    envs = home.kept["examined"]
    try:
        return _play(request, envs, time_limit(envs))
    except Exception:
        with contextlib.suppress(Exception):
            home.kept.pop("examined").close()
        raise
    finally:
        envs.rest()


def _interfere(first: Envs, second: Envs) -> bool:
    if isinstance(first, CompiledEnvs | WorkerGroup) or isinstance(
        second, CompiledEnvs | WorkerGroup
    ):
        return False
    return shared_state.interfere(first, second)


class Evaluator:
    """When it evaluates depends on the steps alone, so a resumed run evaluates at the same ones."""

    def __init__(self, config: RunConfig, trained_on: Envs, stack: contextlib.ExitStack) -> None:
        self._config, self._stack = config, stack
        self._spacing = SPACING["compiled" if isinstance(trained_on, CompiledEnvs) else "host"]
        self._spacing *= max(config.staffing.workers, 1)
        self._trained_on = trained_on
        self._envs: Envs | None = None
        self._stepped: tuple[HostEnvs, int] | None = None
        """The environments as Python steps them, and their time limit."""
        self.last_step = self.next_step = 0
        self.spent = 0
        """The simulator steps that count towards `SHARE`."""
        self.time_limit = 0
        self._failed = self._warned_of_cut = False
        self._separate = True
        """Whether episodes can be played while those of training are under way."""
        if config.eval_env is not None:
            kwargs = config.env_kwargs if config.eval_env == config.env else None
            self._envs = stack.enter_context(open_envs(config.eval_env, None, 1, kwargs))
            refuse_running_statistics(self._envs)
        elif isinstance(trained_on, CompiledEnvs):
            self._envs = trained_on

    @staticmethod
    def possible(config: RunConfig, trained_on: Envs) -> bool:
        """An environment that the user holds is in mid-episode, and cannot be used."""
        again = isinstance(trained_on, CompiledEnvs) or trained_on.repeatable
        return config.eval_episodes > 0 and (config.eval_env is not None or again)

    def prepare(self, learner: Learner) -> None:
        """Find out where to evaluate. This may reset environments, so call it before training."""
        envs, trained_on = self._envs, self._trained_on
        if envs is not None:
            if _interfere(trained_on, envs):
                raise TropismError(
                    "eval_env must be separate from env, and share no state with it, for it would "
                    "cut its episodes."
                )
            learner.problem.require_spaces(envs.observation_space, envs.action_space)
        elif isinstance(trained_on, WorkerGroup):
            self._separate = trained_on.can_evaluate()
        elif trained_on.size == 1:  # With more, it is known that copies can run side by side.
            self._envs = self._open_another(warn=True)
            self._separate = self._envs is not trained_on and not _interfere(trained_on, self._envs)

    def wait_from(self, steps: int) -> None:
        every = self._config.eval_every
        self.last_step = steps
        self.next_step = (steps // every + 1) * every if every else steps + _FEWEST_STEPS

    def due(self, steps: int, recent: EpisodeWindow, *, final: bool) -> bool:
        """Return whether to evaluate now. Without `eval_every`, the comparison ends the run."""
        config = self._config
        if config.eval_every is not None:
            return final or steps >= self.next_step
        if final or steps < self.next_step:
            return False
        if not recent.episodes:  # They may never end.
            self.next_step = steps + _FEWEST_STEPS
            return False
        cost = config.eval_episodes * recent.mean_length
        self.next_step = self.last_step + round(self._spacing * cost)
        return steps >= self.next_step

    def evaluate(self, learner: Learner, trained: int, longest: int) -> list[float]:
        """Return the policy's returns on the usual episodes, after so many steps of training.

        There are fewer than `eval_episodes` if the steps ran out, and none if an episode was cut.
        """
        unasked = self._config.eval_every is None
        budget = trained * _SHARE_BEFORE_THE_END - self.spent if unasked else math.inf
        request = _Request(learner.policy(), SEED, 0, self._config.eval_episodes, longest, budget)
        if self._envs is None and not isinstance(self._trained_on, WorkerGroup):
            self._envs = self._open_another(warn=True)
            self._separate = self._envs is not self._trained_on
        if not self._separate:
            return []
        episodes, steps = self._serve(request, finished=False)
        if unasked:
            self.spent += steps
        if episodes and not episodes[-1].ended and episodes[-1].length >= MAX_STEPS:
            if not self._warned_of_cut:
                warnings.warn(
                    f"An episode of an evaluation had not ended after {episodes[-1].length:,} "
                    "steps, so that evaluation is left out. If episodes may last longer, declare "
                    "their limit with max_episode_steps or Gymnasium's TimeLimit.",
                    TropismWarning,
                    stacklevel=1,
                )
            self._warned_of_cut = True
            return []
        return [episode.total for episode in episodes if episode.ended]

    def play_fresh(
        self, longest: int, learner: Learner, first: int, budget: float
    ) -> tuple[list[Episode], int]:
        """Play for the comparison. Training has ended, so its environments are free to be used."""
        trained_on = self._trained_on
        if self._envs is None and not isinstance(trained_on, WorkerGroup):
            # Where training had one simulator, there may be no second to be had.
            several = trained_on.size > 1 and getattr(trained_on, "repeatable", False)
            self._envs = self._open_another(warn=False) if several else trained_on
        request = _Request(learner.policy(), _FRESH_SEED, first, None, longest, budget)
        episodes, steps = self._serve(request, finished=True)
        self.spent += steps
        return episodes, steps

    def _serve(self, request: _Request, *, finished: bool) -> tuple[list[Episode], int]:
        if self._envs is None or isinstance(self._envs, WorkerGroup):
            played = self._in_a_worker(request, finished)
        else:
            self._stepped = self._stepped or (on_host(self._envs), time_limit(self._envs))
            played = _play(request, *self._stepped)
        self.time_limit = played.time_limit
        return played.episodes, played.steps

    def _in_a_worker(self, request: _Request, finished: bool) -> _Played:
        """The simulator may crash, or be installed on the workers' machines alone."""
        workers = self._trained_on
        assert isinstance(workers, WorkerGroup)
        steps = (request.episodes or 1) * (request.longest or MAX_STEPS)
        try:
            played = workers.borrow(
                steps, _examine, workers.source, workers.step_seconds, request, finished
            )
        except (RemoteError, ProcessLost) as error:
            self._separate = not self._failed
            message = f"An evaluation failed, and is left out: {last_line(str(error.args[0]))}."
            if self._failed and not finished:
                message += " No more are made."
            self._failed = True
            warnings.warn(redact(message, self._config.env_kwargs), TropismWarning, stacklevel=1)
            return _Played([], 0, self.time_limit)
        self._failed = False
        return played

    def _open_another(self, *, warn: bool) -> Envs:
        """A simulator may allow only so many instances, which is no reason to end the run."""
        config = self._config
        try:
            return self._stack.enter_context(open_envs(config.env, None, 1, config.env_kwargs))
        except Exception as error:
            if warn:
                cause = redact(repr(error), config.env_kwargs)
                warnings.warn(
                    f"No further environment could be made for evaluating ({cause}). Training "
                    "goes on without evaluations, and the policy is selected at its end.",
                    TropismWarning,
                    stacklevel=1,
                )
            return self._trained_on
