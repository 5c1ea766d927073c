"""`imitate`: behaviour cloning, with a critic to train on from."""

import dataclasses
import functools
import math
import sys
import warnings
from typing import Any

import jax
import numpy as np

from tropism.agent.agent import Agent, core_of
from tropism.algorithms import Algorithm
from tropism.algorithms.common.critic import Critic
from tropism.algorithms.common.q_critic import QCritic
from tropism.algorithms.common.rewards import RewardTransform
from tropism.core.devices import in_float32
from tropism.data.buffers import join_buffers, split_buffers
from tropism.data.episodes import EpisodeBatch, read_episodes
from tropism.data.trajectory import Trajectory
from tropism.imitation import cloning
from tropism.imitation.critic_fitting import CriticFitter, ImitationData
from tropism.metrics.accumulator import MetricsRow
from tropism.nn.field_warnings import constant_fields
from tropism.policy.actor import Actor, map_actors
from tropism.storage.datasets import open_episodes
from tropism.supervised import tree_fitting
from tropism.supervised.predictor import Predictor
from tropism.supervised.trainer import with_statistics
from tropism.utils.errors import TropismError, TropismWarning
from tropism.utils.parsing import read_count, read_number
from tropism.utils.signals import uninterrupted

_STEPS, _CRITIC_STEPS = 3000, 1500
_MANY_EPISODES = 10


@in_float32
def imitate(
    agent: Agent,
    episodes: Any,
    *,
    exploration: float = 0.3,
    validation: float = 0.1,
    gradient_steps: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> MetricsRow:
    """Train the agent, in place, to act as the episodes do, and its critic on their returns.

    It returns the agent's new `metrics`. The `agreement` is the share of the held-out steps at
    which the agent would take the recorded action, with numbers within a twentieth of their range.

    Args:
        agent: Any agent, new or trained.
        episodes: What `record` returned, a Minari data set or its folder or id, or a list of dicts.
            Each has n + 1 `observations`, n `actions`, n `rewards`, whether it `terminated`, and
            optionally n + 1 `masks` or `infos`. Without rewards, no critic is fitted.
        exploration: What a stochastic policy keeps, to train on with: this share of random choices,
            and for numbers at least this standard deviation, where 1 is half their range.
        validation: The share to hold out. The weights that do best there are kept.
        gradient_steps: For the policy. By default 3,000, or more for very many episodes.
        seed: Selects what is held out, and the order of the rest.
        progress: Whether to show the report on standard error.
    """
    if not isinstance(agent, Agent):
        raise TropismError(
            f"imitate needs an Agent, got {agent!r}. Make one with "
            "tropism.Agent(tropism.PPO(), env.observation_space, env.action_space)."
        )
    exploration, share = _share("exploration", exploration), _share("validation", validation)
    random = np.random.default_rng(read_count("seed", seed, minimum=0))
    wanted = None if gradient_steps is None else read_count("gradient_steps", gradient_steps)
    core_of(agent).require_no_pending_action("imitate")
    learner = core_of(agent).learner
    needs: Any = {"scaled": learner.actor.scaled, "masked": learner.masked}
    recording = read_episodes(
        learner.problem, open_episodes(episodes), **needs, needs_rewards=False
    )
    core_of(agent).leave_own_loop()

    explorer = learner.requested.with_exploration(exploration)
    settings, actor = dataclasses.replace(learner, requested=explorer).now, learner.actor
    recurrent = actor.backbone.carry_size > 0
    data = ImitationData(recording, recurrent, _held_out(recording, recurrent, share, random))
    steps = wanted or max(_STEPS, len(data.held) // 25)
    actor = _cloned(actor, settings, data, exploration, steps, random)
    buffers, state = split_buffers(learner.state)
    report: MetricsRow = {"episodes": len(recording.lengths), "recorded_steps": len(data.held)}
    state, transformed = _with_rewards(settings, state, actor, recording)
    if recording.rewarded:
        critic_steps = math.ceil(steps * _CRITIC_STEPS / _STEPS)
        data = dataclasses.replace(data, recording=transformed)
        critic_fitter = CriticFitter(data, actor, float(settings.discount), critic_steps, random)
        state = _valued(settings, state, critic_fitter)
        actor = critic_fitter.q_network() if actor.head.outputs_q_values else actor
        report["explained_variance"] = critic_fitter.explained_variance
    best = data.best_actions(actor)[0]
    error = np.sqrt(np.square(best - recording.steps.action).mean(0))
    head = actor.head.with_std(np.maximum(error, max(exploration, 0.01)))
    actor = actor.with_parameters({**actor.parameters, "head": head})
    actor = (
        cloning.count_visits(actor, recording.to_trajectory(1)) if actor.tree is not None else actor
    )
    state = settings.after_pretraining(map_actors(lambda _: actor, state))

    both = (cloning.settled(actor.actions, x, actor.scaled) for x in (best, recording.steps.action))
    for name, same in cloning.agreement(actor.actions, *both).items():
        report[name] = float(same[data.held].mean()) if data.held.any() else None
    with uninterrupted():
        learner.amend(explorer)
        learner.state = join_buffers(buffers, state)
        learner.masked.update(recording.masked)
        learner.updates += 1
        core_of(agent).metrics = report
    learner.warn_of_outliers()
    if constant := constant_fields(actor.normalizer):
        warnings.warn(
            f"These readings never varied in the episodes, so the policy ignores them: "
            f"{', '.join(constant)}. If they matter, record episodes in which they vary.",
            TropismWarning,
            stacklevel=3,
        )
    if progress:
        print(summary(report), file=sys.stderr)
    return dict(report)


def summary(report: Any) -> str:
    text = f"Imitated {report['episodes']:,} episodes, of {report['recorded_steps']:,} steps."
    if report["agreement"] is not None:
        parts = [f"{k[10:]} {x:.0%}" for k, x in report.items() if k.startswith("agreement/")]
        text += f" The policy agrees on {report['agreement']:.1%} of the held-out steps"
        text += f" ({', '.join(parts)})." if parts else "."
    else:
        text += " Nothing could be held out, so the agreement is unknown."
    if "explained_variance" not in report:
        text += " There were no rewards, so the critic is as it was."
    return text


def _share(name: str, value: Any) -> float:
    if (share := read_number(name, value, 0)) is None or share >= 1:
        raise TropismError(f"{name} must be a share from 0 to below 1, got {value!r}.")
    return share


def _held_out(
    recording: EpisodeBatch, recurrent: bool, share: float, random: np.random.Generator
) -> Any:
    """Whole episodes, since neighbouring steps are alike. Of only a few, single steps if it can."""
    lengths = recording.lengths
    if len(lengths) < _MANY_EPISODES and not recurrent:
        lengths = np.ones(lengths.sum(), int)
    count = min(math.ceil(share * len(lengths) - 1e-9), len(lengths) - 1)
    return np.repeat(random.permutation(len(lengths)) < count, lengths)


def _cloned(
    actor: Actor,
    settings: Algorithm,
    data: ImitationData,
    exploration: float,
    gradient_steps: int,
    random: np.random.Generator,
) -> Actor:
    steps = data.recording.steps
    loss = cloning.cloning_loss(actor.head, steps.action, exploration, actor.scaled)
    examples, held_out = data.split((steps.action, steps.mask))
    actor = actor.with_normalizer(with_statistics(actor.normalizer, examples))
    predictor = Predictor(actor.normalizer, actor.backbone, actor.head.output)
    descent = data.descent(gradient_steps)
    fitted, _ = tree_fitting.train(
        predictor, settings.network, loss, examples, held_out, descent, random
    )
    return actor.with_predictor(fitted.backbone, fitted.output)


def _with_rewards(
    settings: Algorithm, state: Any, actor: Actor, recording: EpisodeBatch
) -> tuple[Any, EpisodeBatch]:
    """The state with statistics of the rewards, and the recording with the rewards to learn from.

    Their count ends the warm-up, which a policy that works has no use for.
    """

    def is_transform(node: Any) -> bool:
        return isinstance(node, RewardTransform)

    found = [node for node in jax.tree.leaves(state, is_transform) if is_transform(node)]
    if not found:
        return state, recording
    rewards, steps = found[0], recording.steps
    if recording.rewarded:
        envs = len(rewards.episode_lengths)
        rewards = _seen(rewards.regroup(1), actor, recording.to_trajectory(1)).regroup(envs)
    if recording.rewarded and settings.scale_rewards:
        steps = steps.replace(reward=np.asarray(rewards(steps.reward, steps.action)))
    rewards = settings.end_warmup(rewards)
    state = jax.tree.map(lambda x: rewards if is_transform(x) else x, state, is_leaf=is_transform)
    return state, recording._replace(steps=steps)


@jax.jit
def _seen(rewards: RewardTransform, actor: Actor, rows: Trajectory) -> RewardTransform:
    carry = actor.carries(rows)[..., : actor.backbone.carry_size]
    return rewards.update(rows, actor.normalizer(rows.observation), carry)


def _valued(settings: Algorithm, state: Any, critic_fitter: CriticFitter) -> Any:
    """The state with its critic fitted, and any target network as a copy of it."""
    critic_fitter.unit = float(settings.reward_unit(state))

    def is_critic(node: Any) -> bool:
        return isinstance(node, Critic | QCritic)

    critics = [node for node in jax.tree.leaves(state, is_critic) if is_critic(node)]
    fitted = functools.cache(lambda: critic_fitter.critic(critics[0]))
    return jax.tree.map(lambda x: fitted() if is_critic(x) else x, state, is_leaf=is_critic)
