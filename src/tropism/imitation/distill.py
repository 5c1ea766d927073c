"""`distill`: any agent as a soft decision tree."""

import contextlib
import dataclasses
import math
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from tropism.agent.agent import Agent, agent_from, core_of
from tropism.agent.checkpointer import Checkpointer
from tropism.agent.learner import Learner
from tropism.algorithms.ppo import PPO
from tropism.core.schedules import Linear
from tropism.data.episodes import EpisodeBatch
from tropism.data.trajectory import Trajectory
from tropism.drivers.sampler import Sampler, deterministic
from tropism.envs.factory import CompiledEnvs, open_envs
from tropism.envs.host import HostEnvs
from tropism.evaluation.evaluate import play
from tropism.evaluation.runner import step_limit
from tropism.imitation import cloning
from tropism.imitation.critic_fitting import CriticFitter, ImitationData
from tropism.nn.network import SoftTree
from tropism.policy.actor import Actor
from tropism.storage.runs import RunFolder
from tropism.supervised import tree_fitting
from tropism.supervised.predictor import Examples, Predictor
from tropism.supervised.trainer import FitConfig, epochs_for, with_statistics
from tropism.training.config import RunConfig
from tropism.utils.errors import TropismError, TropismWarning
from tropism.utils.parsing import read_count

_ROUNDS, _ENVS = 10, 4
_STEPS, _LAST_STEPS, _CRITIC_STEPS = 1000, 6000, 1200
"""Gradient steps in each round, in the last, and for the critic."""
_BATCH, _RATE = 256, 3e-3

_FINE_TUNING = {
    "learning_rate": Linear(3e-4, 1e-4, 200_000),
    "initial_std": 0.15,
    "entropy_weight": 0,
}
"""PPO's settings for a policy that is good already."""

_UNFINISHED = (
    "No episode came to its end while the tree was learning, so it has never been shown their "
    "later steps. Raise steps, or lower envs."
)


def distill(
    agent: Agent,
    env: Any,
    *,
    depth: int,
    linear_leaves: bool = False,
    max_leaves: int | None = None,
    sparsity: float = 0.0,
    steps: int = 100_000,
    episodes: int = 100,
    seed: int = 0,
    envs: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Agent:
    """A PPO agent whose policy is a soft decision tree that acts like this agent.

    The tree learns from the teacher's episodes, and then from its own, relabelled by the teacher
    (DAgger, Ross et al. 2011). Its `metrics` are the `return` and the `teacher_return` on the same
    episodes, and the `agreement`: the share of its steps at which the teacher would do the same.

    Args:
        agent: The teacher, which stays as it is.
        env: As for `train`.
        depth: As for `SoftTree`.
        linear_leaves: As for `SoftTree`.
        max_leaves: As for `SoftTree`.
        sparsity: As for `SoftTree`.
        steps: Environment steps to learn from.
        episodes: How many episodes the teacher and the tree each play for the report.
        seed: On a CPU, the same seed gives the same tree.
        envs: How many environments to run. By default 4, unless an instance fixes that.
        env_kwargs: Arguments for making the environment.
        out: A run folder for the tree.
        progress: Whether to show progress and the report on standard error.
    """
    if not isinstance(agent, Agent):
        raise TropismError(f"The teacher must be an Agent, got {agent!r}.")
    shape = SoftTree(
        depth=depth, linear_leaves=linear_leaves, max_leaves=max_leaves, sparsity=sparsity
    )
    steps, episodes = read_count("steps", steps), read_count("episodes", episodes)
    seed, envs = read_count("seed", seed, minimum=0), envs and read_count("envs", envs)
    run = None if out is None else RunFolder(Path(out).expanduser())
    if run is not None:
        run.require_unused()
        about = {**RunConfig(env, env_kwargs, 1).to_json(), "steps": None}
    core_of(agent).warn_if_untrained()

    def say(text: str) -> None:
        if progress:
            print(text, file=sys.stderr, flush=True)

    with contextlib.ExitStack() as stack:
        checkpointer = None if run is None else stack.enter_context(_reserved(run))
        opened = stack.enter_context(open_envs(env, envs, _ENVS, env_kwargs))
        teacher, limit = core_of(agent).selected, step_limit(opened, core_of(agent).longest_episode)
        teacher.problem.require_spaces(opened.observation_space, opened.action_space)
        lessons = _Dagger(
            teacher, shape, opened, math.ceil(steps / (_ROUNDS + 1) / opened.size), seed
        )
        for number in range(_ROUNDS):
            share = lessons.attend(last=number == _ROUNDS - 1)
            if number:
                say(f"Round {number + 1} of {_ROUNDS}: agreement {share:.1%}")
        student, report = lessons.graduate(limit)
        for prefix, learner in [("", student), ("teacher_", teacher)]:
            result = play(learner.policy(), opened, episodes, seed, limit)
            report |= {f"{prefix}return": result.mean, f"{prefix}stderr": result.stderr}
            if result.unfinished:
                report[f"{prefix}unfinished"] = result.unfinished
        tree = agent_from(student, {"longest_episode": core_of(agent).longest_episode})
        core_of(tree).metrics = {name: None if math.isnan(x) else x for name, x in report.items()}
        if checkpointer is not None:
            about |= {"envs": opened.size, "distilled": tree.metrics}
            checkpointer.create(student, about, core_of(tree).resume_state())
    say(summary(tree))
    if "memory" in report:
        warnings.warn(_about_memory(report), TropismWarning, stacklevel=2)
    return tree


@contextlib.contextmanager
def _reserved(run: RunFolder) -> Iterator[Checkpointer]:
    """Take the folder before the work, and leave none behind if the work fails."""
    with Checkpointer(run, None) as checkpointer:
        run.require_unused()
        try:
            yield checkpointer
        except BaseException:
            if not run.exists:
                checkpointer.discard()
            raise


def summary(tree: Agent) -> str:
    """What `distill` reports."""
    found: Any = tree.metrics

    def shown(who: str) -> str:
        mean, error, cut = (found.get(who + x) for x in ("return", "stderr", "unfinished"))
        text = "unknown" if mean is None else f"{mean:.6g}"
        if error:
            text += f" ± {error:.2g}"
        return f"{text} (without {cut} episodes that were cut)" if cut else text

    tree_return, teacher_return = shown(""), shown("teacher_")
    return (
        f"Return {tree_return} with {tree.rules().leaves} leaves; the teacher's is "
        f"{teacher_return}. They agree on {found['agreement']:.1%} of the tree's steps."
    )


def _about_memory(report: dict[str, float]) -> str:
    parts = ", ".join(f"{k[7:]} {x:.0%}" for k, x in report.items() if k.startswith("memory/"))
    return (
        "The teacher has a memory, and the tree cannot see earlier observations of the episode, "
        f"only the present one. With its memory wiped, the teacher acts otherwise on "
        f"{report['memory']:.0%} of the steps{parts and f' ({parts})'}. To let "
        "the tree see what is remembered, put it into the observation."
    )


class _Dagger:
    """Each round plays, has the teacher label what was seen, and fits the tree to all so far."""

    def __init__(
        self,
        teacher: Learner,
        shape: SoftTree,
        envs: HostEnvs | CompiledEnvs,
        length: int,
        seed: int,
    ) -> None:
        shape = shape.replace(missing=teacher.problem.observations.missing)
        self._teacher, self._shape, self._envs, self._length = teacher.actor, shape, envs, length
        self._discount = float(teacher.schedule_table.at(teacher.steps).discount)
        settings = PPO(network=shape, discount=round(self._discount, 6), **_FINE_TUNING)  # type: ignore[arg-type]
        problem = dataclasses.replace(teacher.problem, envs=envs.size)
        self._student = Learner(settings, problem, seed, masked=set(teacher.masked))
        self._student.state = self._student.initial_state()
        self._actor, self._random = self._student.actor, np.random.default_rng(seed)
        self._seen: list[Examples] = []
        self.ended = False
        """Whether the tree has been taught the end of an episode."""

    def _restart(self, actor: Actor) -> None:
        seed, envs = int(self._random.integers(2**31)), self._envs
        self._gather = Sampler(deterministic(actor), envs, self._student.masked, self._length, seed)
        self._memory = np.zeros((envs.size, self._teacher.backbone.carry_size), np.float32)

    def _play(self, actor: Actor) -> tuple[Trajectory, Any]:
        """The next rows, and the teacher's actions for them."""
        rows = self._gather(deterministic(actor))
        self._memory, labels = _best(self._teacher, self._memory, rows)
        return rows, self._settled(labels)

    def _settled(self, labels: Array) -> Any:
        return cloning.settled(self._actor.actions, np.asarray(labels), self._teacher.scaled)

    def _agreement(self, rows: Trajectory, a: Any, b: Any) -> dict[str, float]:
        same = cloning.agreement(self._actor.actions, a, b)
        return {name: float(x[rows.valid].mean()) for name, x in same.items()}

    def _followed(self, rows: Trajectory, labels: Any) -> dict[str, float]:
        played = cloning.settled(self._actor.actions, rows.action, self._actor.scaled)
        return self._agreement(rows, labels, played)

    def attend(self, *, last: bool) -> float:
        """One round. It returns the agreement of the tree that played it."""
        actor = self._actor
        player = actor if self._seen else self._teacher
        if len(self._seen) < 2:
            self._restart(player)
        rows, labels = self._play(player)
        self.ended |= bool(rows.done.any())
        targets = labels, rows.mask if self._student.masked else None
        self._seen.append(_single_rows(rows, targets))
        examples = jax.tree.map(lambda *xs: np.concatenate(xs), *self._seen)
        if len(self._seen) <= 2:  # The first tree's own steps show where the teacher never goes.
            actor = actor.with_normalizer(with_statistics(actor.normalizer, self._seen[-1]))
        predictor = Predictor(actor.normalizer, actor.backbone, actor.head.output)
        loss = cloning.cloning_loss(actor.head, labels)
        descent = _descent(_LAST_STEPS if last else _STEPS, len(examples.valid))
        stages = tree_fitting.train if last else tree_fitting.harden
        predictor, _ = stages(predictor, self._shape, loss, examples, None, descent, self._random)
        self._actor = actor.with_output(predictor.output)
        return self._followed(rows, labels)["agreement"]

    def graduate(self, limit: int) -> tuple[Learner, dict[str, float]]:
        """The tree's own episodes give its traffic, the report, and a critic to train on with."""
        actor, student, teacher = self._actor, self._student, self._teacher
        self._restart(actor)
        played, ended = list[Any](), np.zeros(self._envs.size, bool)
        while not ended.all() and len(played) * self._length < limit:
            played.append(self._play(actor))
            ended |= played[-1][0].done.any(0)
        rows, labels = jax.tree.map(lambda *xs: np.concatenate(xs), *played)
        whole = rows.done[::-1].cumsum(0)[::-1] > 0
        rows = rows.replace(valid=rows.valid & (whole | ~ended))
        report = self._followed(rows, labels)
        if ended.any() and not self.ended:
            warnings.warn(_UNFINISHED, TropismWarning, stacklevel=3)
        assert actor.tree is not None
        actor = cloning.count_visits(
            actor.with_output(actor.tree.replace(visits=0 * actor.tree.visits)), rows
        )
        recording = EpisodeBatch.of(rows)
        data = ImitationData(recording, False, np.zeros_like(recording.steps.valid))
        critic_fitter = CriticFitter(data, actor, self._discount, _CRITIC_STEPS, self._random)
        critic = critic_fitter.critic(student.state.critic)
        student.state = eqx.tree_at(lambda x: (x.actor, x.critic), student.state, (actor, critic))
        student.updates += 1  # As after `imitate`, it is no longer an untrained agent.
        if teacher.backbone.carry_size:
            wiped = _best(teacher, self._memory, rows.replace(first=np.ones_like(rows.first)))[1]
            for name, x in self._agreement(rows, labels, self._settled(wiped)).items():
                report[name.replace("agreement", "memory", 1)] = 1 - x
        return student, report


def _single_rows(rows: Trajectory, targets: Any) -> Examples:
    """Each real step as an example."""
    fields = rows.observation, targets, rows.valid
    return Examples(*jax.tree.map(lambda x: x[rows.valid][:, None], fields))


def _descent(steps: int, examples: int) -> FitConfig:
    return FitConfig(min(epochs_for(steps, examples, _BATCH), 300), _BATCH, _RATE)


@jax.jit
def _best(teacher: Actor, carry: Array, rows: Trajectory) -> tuple[Array, Array]:
    """Its last carry and its actions, with its own memory of the rows, whoever played them."""
    inputs = teacher.normalizer(rows.observation)
    carries, features = teacher.backbone.unroll(carry, inputs, rows.first, rows.valid)
    return carries[-1], teacher.head(features, rows.mask).mode()
