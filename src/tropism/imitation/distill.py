"""`distill`: fits a soft decision tree to any agent's policy."""

import contextlib
import dataclasses
import math
import os
import sys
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
from tropism.drivers.sampler import Sampler, as_deterministic
from tropism.envs.factory import CompiledEnvs, open_envs
from tropism.envs.host import HostEnvs
from tropism.evaluation.evaluate import evaluate_policy
from tropism.evaluation.players import own_view
from tropism.evaluation.runner import step_limit
from tropism.imitation import cloning
from tropism.imitation.critic_fitting import CriticFitter, ImitationData
from tropism.nn.network import SoftTree
from tropism.policy.actor import Actor
from tropism.policy.policy import Policy, actor_of, problem_of
from tropism.storage.runs import RunFolder
from tropism.supervised import tree_fitting
from tropism.supervised.predictor import Examples, Predictor
from tropism.supervised.trainer import FitConfig, epochs_for, fit_normalizer
from tropism.training.config import RunConfig
from tropism.utils.errors import TropismError, warn
from tropism.utils.parsing import read_count

_ROUNDS, _ENVS = 10, 4
_STEPS, _LAST_STEPS, _CRITIC_STEPS = 1000, 6000, 1200
"""Gradient steps in each round, in the last round, and for the critic."""
_BATCH, _RATE, _MAX_EPOCHS = 256, 3e-3, 300

_FINE_TUNING = {
    "learning_rate": Linear(3e-4, 1e-4, 200_000),
    "initial_std": 0.15,
    "entropy_weight": 0,
}
"""PPO's settings for fine-tuning a policy that is already good."""

_UNFINISHED = (
    "No episode ended while the tree was learning, so it was never trained on the later steps of "
    "an episode. Raise steps, or lower envs."
)


def distill(
    agent: Agent | Policy,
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
    """Distil an agent into a PPO agent whose policy is a soft decision tree.

    The tree learns from the teacher's episodes, and then from its own, relabelled by the teacher
    (DAgger, Ross et al. 2011). Its `metrics` are the `return` and the `teacher_return` on the same
    episodes, and the `agreement`: the share of its steps at which the teacher would do the same.

    Args:
        agent: The teacher, which is not changed. It may be a policy, such as that of one member
            of a team, which then plays among the others in their PettingZoo environment.
        env: The environment, in any form that `train` accepts.
        depth: The maximum number of gates on a path, up to 12.
        linear_leaves: Whether the leaves are linear models instead of constants.
        max_leaves: The maximum number of reachable leaves.
        sparsity: The penalty on a gate's number of terms. See `SoftTree`.
        steps: Environment steps to learn from.
        episodes: How many episodes the teacher and the tree each run for the report.
        seed: On a CPU, the same seed gives the same tree.
        envs: How many environments to run. By default 4, unless an instance fixes that.
        env_kwargs: Arguments for making the environment.
        out: A run folder for the tree.
        progress: Whether to show progress and the report on standard error.
    """
    if not isinstance(agent, Agent | Policy):
        raise TropismError(
            f"The teacher must be an Agent or a Policy, such as team.policy()[name], got {agent!r}."
        )
    teacher, discount = (
        (agent, PPO().discount)
        if isinstance(agent, Policy)
        else (agent.policy(), core_of(agent).selected.current_settings.discount)
    )
    env, longest = own_view(teacher, env), teacher.longest_episode
    teacher = Policy(*actor_of(teacher), None)
    if problem_of(teacher).actions.rate_limit:
        raise TropismError("A tree cannot keep to the agent's max_action_change.")
    network = SoftTree(
        depth=depth, linear_leaves=linear_leaves, max_leaves=max_leaves, sparsity=sparsity
    )
    steps, episodes = read_count("steps", steps), read_count("episodes", episodes)
    seed, envs = read_count("seed", seed, minimum=0), envs and read_count("envs", envs)
    run = None if out is None else RunFolder(Path(out).expanduser())
    if run is not None:
        run.require_unused()
        description = {**RunConfig(env, env_kwargs, 1).to_json(), "steps": None}

    def log(text: str) -> None:
        if progress:
            print(text, file=sys.stderr, flush=True)

    with contextlib.ExitStack() as stack:
        checkpointer = None if run is None else stack.enter_context(_reserve_folder(run))
        opened = stack.enter_context(open_envs(env, envs, _ENVS, env_kwargs))
        limit = step_limit(opened, longest)
        problem_of(teacher).require_spaces(opened.observation_space, opened.action_space)
        rollout_length = math.ceil(steps / (_ROUNDS + 1) / opened.size)
        dagger = _Dagger(teacher, float(discount), network, opened, rollout_length, seed)
        for number in range(_ROUNDS):
            agreement = dagger.run_round(last=number == _ROUNDS - 1)
            if number:
                log(f"Round {number + 1} of {_ROUNDS}: agreement {agreement:.1%}")
        student, report = dagger.finish(limit)
        for prefix, policy in [("", student.policy()), ("teacher_", teacher)]:
            result = evaluate_policy(policy, opened, episodes, seed, limit)
            report |= {f"{prefix}return": result.mean, f"{prefix}stderr": result.stderr}
            if result.unfinished:
                report[f"{prefix}unfinished"] = result.unfinished
        tree = agent_from(student, {"longest_episode": longest})
        core_of(tree).metrics = {name: None if math.isnan(x) else x for name, x in report.items()}
        if checkpointer is not None:
            description |= {"envs": opened.size, "distilled": tree.metrics}
            checkpointer.create(student, description, core_of(tree).resume_state())
    log(summary(tree))
    if "memory" in report:
        warn(_recurrent_teacher_warning(report), stacklevel=2)
    return tree


@contextlib.contextmanager
def _reserve_folder(run: RunFolder) -> Iterator[Checkpointer]:
    """Lock the run folder before training, and remove it if training fails."""
    with Checkpointer(run, None) as checkpointer:
        run.require_unused()
        try:
            yield checkpointer
        except BaseException:
            if not run.exists:
                checkpointer.discard()
            raise


def summary(tree: Agent) -> str:
    """Format the report of `distill`."""
    metrics: Any = tree.metrics

    def format_return(prefix: str) -> str:
        mean, error = metrics.get(f"{prefix}return"), metrics.get(f"{prefix}stderr")
        unfinished = metrics.get(f"{prefix}unfinished")
        text = "unknown" if mean is None else f"{mean:.6g}"
        if error:
            text += f" ± {error:.2g}"
        return f"{text} (without {unfinished} unfinished episodes)" if unfinished else text

    tree_return, teacher_return = format_return(""), format_return("teacher_")
    return (
        f"Return {tree_return} with {tree.rules().leaves} leaves; the teacher's is "
        f"{teacher_return}. They agree on {metrics['agreement']:.1%} of the tree's steps."
    )


def _recurrent_teacher_warning(report: dict[str, float]) -> str:
    parts = ", ".join(f"{k[7:]} {x:.0%}" for k, x in report.items() if k.startswith("memory/"))
    details = f" ({parts})" if parts else ""
    return (
        "The teacher is recurrent, but the tree cannot see earlier observations of the episode. "
        f"Without its recurrent state, the teacher acts differently on {report['memory']:.0%} of "
        f"the steps{details}. Put what the teacher remembers into the observation."
    )


class _Dagger:
    """DAgger: each round collects steps, adds the teacher's labels, and refits the tree."""

    def __init__(
        self,
        teacher: Policy,
        discount: float,
        tree: SoftTree,
        envs: HostEnvs | CompiledEnvs,
        steps: int,
        seed: int,
    ) -> None:
        self._network = network = tree.replace(**problem_of(teacher).reading)
        self._teacher, masked = actor_of(teacher)
        self._envs, self._length, self._discount = envs, steps, discount
        settings = PPO(network=network, discount=round(self._discount, 6), **_FINE_TUNING)  # type: ignore[arg-type]
        problem = dataclasses.replace(problem_of(teacher), envs=envs.size)
        self._student = Learner(settings, problem, seed, masked=set(masked))
        self._student.state = self._student.initial_state()
        self._actor, self._rng = self._student.actor, np.random.default_rng(seed)
        self._dataset: list[Examples] = []
        self._saw_episode_end = False

    def _reset_envs(self, actor: Actor) -> None:
        seed, envs = int(self._rng.integers(2**31)), self._envs
        masked = self._student.masked
        self._sampler = Sampler(as_deterministic(actor), envs, masked, self._length, seed)
        self._teacher_carry = np.zeros((envs.size, self._teacher.backbone.carry_size), np.float32)

    def _collect(self, actor: Actor) -> tuple[Trajectory, Any]:
        """Collect the next rollout, and return it with the teacher's actions as labels."""
        steps = self._sampler(as_deterministic(actor))
        self._teacher_carry, labels = _teacher_actions(self._teacher, self._teacher_carry, steps)
        return steps, self._as_executed(labels)

    def _as_executed(self, labels: Array) -> Any:
        return cloning.as_executed(self._actor.actions, np.asarray(labels), self._teacher.scaled)

    def _agreement(self, steps: Trajectory, a: Any, b: Any) -> dict[str, float]:
        same = cloning.agreement(self._actor.actions, a, b)
        return {name: float(x[steps.valid].mean()) for name, x in same.items()}

    def _agreement_with_teacher(self, steps: Trajectory, labels: Any) -> dict[str, float]:
        taken = cloning.as_executed(self._actor.actions, steps.action, self._actor.scaled)
        return self._agreement(steps, labels, taken)

    def run_round(self, *, last: bool) -> float:
        """Run one round, and return the teacher's agreement with the policy that collected it."""
        actor = self._actor
        policy = actor if self._dataset else self._teacher
        if len(self._dataset) < 2:
            self._reset_envs(policy)
        steps, labels = self._collect(policy)
        self._saw_episode_end |= bool(steps.done.any())
        targets = labels, steps.mask if self._student.masked else None
        fields = steps.observation, targets, steps.valid
        self._dataset.append(Examples(*jax.tree.map(lambda x: x[steps.valid][:, None], fields)))
        examples = jax.tree.map(lambda *xs: np.concatenate(xs), *self._dataset)
        if len(self._dataset) <= 2:  # The first tree visits states that the teacher does not.
            actor = actor.with_normalizer(fit_normalizer(actor.normalizer, self._dataset[-1]))
        predictor = Predictor(actor.normalizer, actor.backbone, actor.head.output)
        loss = cloning.cloning_loss(actor.head, labels)
        epochs = epochs_for(_LAST_STEPS if last else _STEPS, len(examples.valid), _BATCH)
        config = FitConfig(min(epochs, _MAX_EPOCHS), _BATCH, _RATE)
        fit = tree_fitting.train if last else tree_fitting.harden
        predictor, _ = fit(predictor, self._network, loss, examples, None, config, self._rng)
        self._actor = actor.with_output(predictor.output)
        return self._agreement_with_teacher(steps, labels)["agreement"]

    def finish(self, limit: int) -> tuple[Learner, dict[str, float]]:
        """Run the final tree for whole episodes, to count visits, report and fit a critic."""
        actor, student, teacher = self._actor, self._student, self._teacher
        self._reset_envs(actor)
        rollouts, ended = list[Any](), np.zeros(self._envs.size, bool)
        while not ended.all() and len(rollouts) * self._length < limit:
            rollouts.append(self._collect(actor))
            ended |= rollouts[-1][0].done.any(0)
        steps, labels = jax.tree.map(lambda *xs: np.concatenate(xs), *rollouts)
        finished = steps.done[::-1].cumsum(0)[::-1] > 0
        steps = steps.replace(valid=steps.valid & (finished | ~ended))
        report = self._agreement_with_teacher(steps, labels)
        if ended.any() and not self._saw_episode_end:
            warn(_UNFINISHED, stacklevel=3)
        assert actor.tree is not None
        actor = actor.with_output(actor.tree.replace(visits=0 * actor.tree.visits))
        actor = cloning.count_visits(actor, steps)
        episodes = EpisodeBatch.of(steps)
        data = ImitationData(episodes, False, np.zeros_like(episodes.steps.valid))
        fitter = CriticFitter(data, actor, self._discount, _CRITIC_STEPS, self._rng)
        critic = fitter.fit_critic(student.state.critic)
        student.state = eqx.tree_at(lambda x: (x.actor, x.critic), student.state, (actor, critic))
        student.updates += 1  # As after `imitate`, this marks the agent as trained.
        if teacher.backbone.carry_size:
            isolated = steps.replace(first=np.ones_like(steps.first))
            _, memoryless = _teacher_actions(teacher, self._teacher_carry, isolated)
            for name, x in self._agreement(steps, labels, self._as_executed(memoryless)).items():
                report[name.replace("agreement", "memory", 1)] = 1 - x
        return student, report


@jax.jit
def _teacher_actions(teacher: Actor, carry: Array, steps: Trajectory) -> tuple[Array, Array]:
    """Unroll the teacher over any policy's steps, and return its last carry and its actions."""
    inputs = teacher.normalizer(steps.observation)
    carries, features = teacher.backbone.unroll(carry, inputs, steps.first, steps.valid)
    return carries[-1], teacher.head(features, steps.mask).mode()
