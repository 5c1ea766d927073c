"""The stretch of one training between two evaluations, as a job for any engine."""

import dataclasses
import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from tropism.agent import saving
from tropism.agent.agent import agent_from, core_of
from tropism.agent.learner import Learner
from tropism.algorithms import Algorithm
from tropism.cluster.remote import WorkerContext
from tropism.envs import watchdog
from tropism.envs.factory import open_envs
from tropism.envs.source import EnvSource
from tropism.experiments import scoring
from tropism.experiments.runs import take_agent
from tropism.spaces.space import Problem
from tropism.training.train import train
from tropism.utils.errors import TropismWarning


class Outcome(NamedTuple):
    score: float
    horizon: int | None
    """As in `Score`."""
    steps: int
    saved: Any
    """The agent, if it may go on."""


@dataclasses.dataclass(frozen=True)
class TrialRunner:
    """What all the trainings of a study share."""

    source: EnvSource
    steps: int
    envs: int | None
    device: str | None
    step_seconds: float

    def _learner(self, settings: Algorithm, seed: int) -> Learner:
        env, kwargs = self.source.unpacked()
        with open_envs(env, self.envs, settings.default_envs, kwargs) as envs:
            problem = Problem.of(envs, envs.size)
        learner = Learner(settings, problem, seed)
        learner.prefer(self.device)
        learner.bind(self.steps)
        return learner

    def check(self, home: WorkerContext, settings: Algorithm) -> None:
        """Refuse an environment, or settings, with which no trial could begin."""
        with watchdog.limit(self.step_seconds):
            self._learner(settings, 0)

    def run(
        self,
        home: WorkerContext,
        settings: Algorithm,
        seed: int,
        saved: Any,
        until: int,
        *exam: int,
    ) -> Outcome:
        """Train to `until` steps in all, and play the `exam`'s episodes, from its seed's offset."""
        with watchdog.limit(self.step_seconds):
            try:
                return self._run(settings, seed, saved, until, *exam)
            except Exception as error:
                take_agent(error)
                raise

    def _run(self, settings: Algorithm, seed: int, saved: Any, until: int, *exam: int) -> Outcome:
        if saved is None:
            agent = agent_from(learner := self._learner(settings, seed))
            learner.state = learner.initial_state()
        else:
            arrays, header = saved
            agent = agent_from(*saving.restore(Path(), arrays, header, settings))
        env, kwargs = self.source.unpacked()
        if (left := until - agent.steps) > 0:
            given: dict[str, Any] = {
                "envs": core_of(agent).learner.problem.envs,
                "device": self.device,
            }
            if until < self.steps:  # Candidates are played against each other only at the end.
                given["eval_episodes"] = 0
            with warnings.catch_warnings(action="ignore", category=TropismWarning):
                train(env, agent, steps=left, env_kwargs=kwargs, progress=False, **given)
        episodes, offset = exam
        with open_envs(env, None, 1, kwargs) as envs:
            score = scoring.score(agent, envs, episodes, scoring.SEED + offset)
        saved = None
        if until < self.steps and math.isfinite(score.mean):
            saved = saving.contents(
                core_of(agent).learner, replay=True, progress=core_of(agent).resume_state()
            )
        return Outcome(*score, agent.steps, saved)
