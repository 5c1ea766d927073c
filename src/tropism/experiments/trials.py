"""The job that trains one seed of a trial up to its next evaluation."""

import dataclasses
import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from tropism.agent import saving
from tropism.agent.agent import Agent, agent_from, core_of
from tropism.agent.learner import Learner
from tropism.algorithms import Algorithm
from tropism.cluster.remote import WorkerContext
from tropism.envs import watchdog
from tropism.envs.factory import open_envs
from tropism.envs.source import EnvSource
from tropism.experiments import scoring
from tropism.experiments.pool_training import take_agent
from tropism.spaces.problem import Problem
from tropism.training.train import train
from tropism.utils.errors import TropismWarning


class Outcome(NamedTuple):
    score: float
    horizon: int | None
    """The step limit, if an episode reached it."""
    steps: int
    saved: Any
    """The agent's arrays and header, if its training may continue."""


@dataclasses.dataclass(frozen=True)
class TrialRunner:
    """Trains and scores the trials of a study, in any process."""

    source: EnvSource
    steps: int
    envs: int | None
    device: str | None
    step_seconds: float

    def _make_learner(self, settings: Algorithm, seed: int) -> Learner:
        env, kwargs = self.source.load()
        with open_envs(env, self.envs, settings.default_envs, kwargs) as envs:
            problem = Problem.of(envs, envs.size)
        learner = Learner(settings, problem, seed)
        learner.set_device(self.device)
        learner.bind_schedules(self.steps)
        return learner

    def check(self, context: WorkerContext, settings: Algorithm) -> None:
        """Raise if no trial could start with this environment and these settings."""
        with watchdog.time_limit(self.step_seconds):
            self._make_learner(settings, 0)

    def run(
        self,
        context: WorkerContext,
        settings: Algorithm,
        seed: int,
        saved: Any,
        until: int,
        episodes: int,
        seed_offset: int,
    ) -> Outcome:
        """Train to a total of `until` steps, and score the episodes that `seed_offset` selects."""
        with watchdog.time_limit(self.step_seconds):
            try:
                agent = self._load_or_create(settings, seed, saved)
                return self._train_and_score(agent, until, episodes, scoring.SEED + seed_offset)
            except Exception as error:
                take_agent(error)
                raise

    def _load_or_create(self, settings: Algorithm, seed: int, saved: Any) -> Agent:
        if saved is not None:
            arrays, header = saved
            return agent_from(*saving.restore(Path(), arrays, header, settings))
        agent = agent_from(learner := self._make_learner(settings, seed))
        learner.state = learner.initial_state()
        return agent

    def _train_and_score(self, agent: Agent, until: int, episodes: int, seed: int) -> Outcome:
        core, (env, kwargs) = core_of(agent), self.source.load()
        if (left := until - agent.steps) > 0:
            options: dict[str, Any] = {"envs": core.learner.problem.envs, "device": self.device}
            if until < self.steps:  # Candidates are compared only at the end.
                options["eval_episodes"] = 0
            with warnings.catch_warnings(action="ignore", category=TropismWarning):
                train(env, agent, steps=left, env_kwargs=kwargs, progress=False, **options)
        with open_envs(env, None, 1, kwargs) as envs:
            score = scoring.score(agent, envs, episodes, seed, strict=until >= self.steps)
        saved = None
        if until < self.steps and math.isfinite(score.mean):
            saved = saving.contents(core.learner, replay=True, progress=core.resume_state())
        return Outcome(*score, agent.steps, saved)
