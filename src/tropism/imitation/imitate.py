"""`imitate`: behaviour cloning, with a fitted critic so that training can continue."""

import dataclasses
import math
import sys
from typing import Any

import jax
import numpy as np

from tropism.agent.agent import Agent, core_of
from tropism.agent.provenance import with_data
from tropism.algorithms import Algorithm
from tropism.algorithms.common.critic import Critic
from tropism.algorithms.common.q_critic import QCritic
from tropism.algorithms.common.rewards import RewardTransform
from tropism.core.devices import in_float32
from tropism.core.pytrees import find_nodes, map_nodes
from tropism.data.buffers import join_buffers, split_buffers
from tropism.data.episodes import EpisodeBatch, read_episodes
from tropism.data.trajectory import Trajectory
from tropism.imitation import cloning
from tropism.imitation.critic_fitting import CriticFitter, ImitationData
from tropism.metrics.accumulator import MetricsRow
from tropism.nn.field_warnings import constant_fields
from tropism.policy.actor import Actor
from tropism.policy.persistence import Persistence
from tropism.storage.datasets import open_episodes
from tropism.supervised import tree_fitting
from tropism.supervised.predictor import Predictor
from tropism.supervised.trainer import fit_normalizer
from tropism.utils.errors import TropismError, warn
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
    """Train the agent, in place, by behaviour cloning, and fit its critic to the returns.

    DQN, SAC and TD3 also keep the episodes in their replay, if they have rewards.

    It returns the agent's new `metrics`. The `agreement` is the share of the held-out steps at
    which the agent would take the recorded action, continuous parts to within 5% of their range.

    Args:
        agent: Any agent, new or trained.
        episodes: What `record` returned, a Minari data set or its folder or id, or a list of dicts.
            Each has n + 1 `observations`, n `actions`, n `rewards`, whether it `terminated`, and
            optionally n + 1 `masks` or `infos`. Without rewards, no critic is fitted.
        exploration: The randomness that a stochastic policy keeps for further training: the share
            of random discrete actions, and the minimum standard deviation (1 is half the range).
        validation: The share of the data to hold out. The weights that do best there are kept.
        gradient_steps: The policy's gradient steps. By default 3,000, or more for much data.
        seed: Selects what is held out, and the order of the rest.
        progress: Whether to show the report on standard error.
    """
    if not isinstance(agent, Agent):
        raise TropismError(
            f"imitate needs an Agent, got {agent!r}. Make one with "
            "tropism.Agent(tropism.PPO(), env.observation_space, env.action_space)."
        )
    exploration = _read_fraction("exploration", exploration)
    share = _read_fraction("validation", validation)
    rng = np.random.default_rng(read_count("seed", seed, minimum=0))
    if gradient_steps is not None:
        gradient_steps = read_count("gradient_steps", gradient_steps)
    core_of(agent).require_alone("imitate")
    core_of(agent).require_no_pending_action("imitate")
    learner = core_of(agent).learner
    options: Any = {"scaled": learner.actor.scaled, "masked": learner.masked}
    batch = read_episodes(learner.problem, open_episodes(episodes), **options, needs_rewards=False)
    core_of(agent).leave_own_loop()

    exploring = learner.requested.for_recorded_steps().with_exploration(exploration)
    # Held noise would lead a system far from the states that the episodes show.
    exploring = exploring.replace(correlated_noise=False)
    settings = dataclasses.replace(learner, requested=exploring).current_settings
    actor, recurrent = learner.actor, learner.actor.backbone.carry_size > 0
    actor = map_nodes(Persistence, lambda _: None, actor)
    data = ImitationData(batch, recurrent, _hold_out(batch, recurrent, share, rng))
    steps = gradient_steps or max(_STEPS, len(data.held_out) // 25)
    actor = _clone_behavior(actor, settings, data, exploration, steps, rng)
    buffers, state = split_buffers(map_nodes(Persistence, lambda _: None, learner.state))
    report: MetricsRow = {"episodes": len(batch.lengths), "recorded_steps": len(data.held_out)}
    state, transformed = _update_reward_statistics(settings, state, actor, batch)
    if batch.has_rewards:
        critic_steps = math.ceil(steps * _CRITIC_STEPS / _STEPS)
        data = dataclasses.replace(data, episodes=transformed)
        unit = float(settings.q_value_unit(state))
        fitter = CriticFitter(data, actor, float(settings.discount), critic_steps, rng, unit)
        if critics := find_nodes(Critic | QCritic, state):  # Any target network becomes a copy.
            critic = fitter.fit_critic(critics[0])
            state = map_nodes(Critic | QCritic, lambda _: critic, state)
        actor = fitter.fit_q_network() if actor.head.outputs_q_values else actor
        report["explained_variance"] = fitter.explained_variance
    greedy = data.greedy_actions(actor)[0]
    error = np.sqrt(np.square(greedy - batch.steps.action).mean(0))
    head = actor.head.with_std(np.maximum(error, max(exploration, 0.01)))
    actor = actor.with_parameters({**actor.parameters, "head": head})
    if actor.tree is not None:
        actor = cloning.count_visits(actor, batch.to_trajectory(1))
    state = settings.after_pretraining(map_nodes(Actor, lambda _: actor, state))

    cloned = cloning.as_executed(actor.actions, greedy, actor.scaled)
    recorded = cloning.as_executed(actor.actions, batch.steps.action, actor.scaled)
    for name, same in cloning.agreement(actor.actions, cloned, recorded).items():
        report[name] = float(same[data.held_out].mean()) if data.held_out.any() else None
    with uninterrupted():
        learner.replace_settings(exploring)
        learner.state = join_buffers(buffers, state)
        learner.masked.update(batch.masked)
        learner.updates += 1
        core_of(agent).metrics = report
        core_of(agent).data = with_data(core_of(agent).data, "imitate", batch)
        if batch.has_rewards and batch.has_costs and settings.keeps_imitated_steps:
            core_of(agent).offline_queue.store(batch)
    learner.warn_of_outliers()
    if constant := constant_fields(actor.normalizer):
        warn(
            f"These readings never varied in the episodes, so the policy ignores them: "
            f"{', '.join(constant)}. If they matter, record episodes in which they vary.",
            stacklevel=3,
        )
    if progress:
        print(summary(report), file=sys.stderr)
    return dict(report)


def summary(report: Any) -> str:
    """Format the report of `imitate`."""
    text = f"Imitated {report['episodes']:,} episodes, of {report['recorded_steps']:,} steps."
    if report["agreement"] is not None:
        parts = [f"{k[10:]} {x:.0%}" for k, x in report.items() if k.startswith("agreement/")]
        text += f" The policy agrees on {report['agreement']:.1%} of the held-out steps"
        text += f" ({', '.join(parts)})." if parts else "."
    else:
        text += " Nothing could be held out, so the agreement is unknown."
    if "explained_variance" not in report:
        text += " There were no rewards, so the critic is unchanged."
    return text


def _read_fraction(name: str, value: Any) -> float:
    if (share := read_number(name, value, 0)) is None or share >= 1:
        raise TropismError(f"{name} must be a share from 0 to below 1, got {value!r}.")
    return share


def _hold_out(batch: EpisodeBatch, recurrent: bool, share: float, rng: np.random.Generator) -> Any:
    """Select the steps to hold out.

    Neighbouring steps are alike, so it selects whole episodes, unless they are few and the network
    is not recurrent.
    """
    lengths = batch.lengths
    if len(lengths) < _MANY_EPISODES and not recurrent:
        lengths = np.ones(lengths.sum(), int)
    count = min(math.ceil(share * len(lengths) - 1e-9), len(lengths) - 1)
    return np.repeat(rng.permutation(len(lengths)) < count, lengths)


def _clone_behavior(
    actor: Actor,
    settings: Algorithm,
    data: ImitationData,
    exploration: float,
    gradient_steps: int,
    rng: np.random.Generator,
) -> Actor:
    steps = data.episodes.steps
    loss = cloning.cloning_loss(actor.head, steps.action, exploration, actor.scaled)
    examples, held_out = data.split((steps.action, steps.mask))
    actor = actor.with_normalizer(fit_normalizer(actor.normalizer, examples))
    predictor = Predictor(actor.normalizer, actor.backbone, actor.head.output)
    network, config = settings.network, data.fit_config(gradient_steps)
    fitted, _ = tree_fitting.train(predictor, network, loss, examples, held_out, config, rng)
    return actor.with_predictor(fitted.backbone, fitted.output)


def _update_reward_statistics(
    settings: Algorithm, state: Any, actor: Actor, batch: EpisodeBatch
) -> tuple[Any, EpisodeBatch]:
    """Add the episodes to the state's reward statistics, and transform the episodes' rewards.

    This also ends the warm-up, which a cloned policy does not need.
    """
    if not (transforms := find_nodes(RewardTransform, state)):
        return state, batch
    rewards, steps = transforms[0], batch.steps
    if batch.has_rewards:
        envs = len(rewards.episode_lengths)
        rewards = _update_transform(rewards.regroup(1), actor, batch.to_trajectory(1)).regroup(envs)
    if batch.has_rewards and settings.scale_rewards:
        steps = steps.replace(reward=np.asarray(rewards(steps.reward, steps.action)))
    rewards = settings.end_warmup(rewards)
    return map_nodes(RewardTransform, lambda _: rewards, state), batch._replace(steps=steps)


@jax.jit
def _update_transform(rewards: RewardTransform, actor: Actor, steps: Trajectory) -> RewardTransform:
    carry = actor.carries(steps)[..., : actor.backbone.carry_size]
    return rewards.update(steps, actor.normalizer(steps.observation), carry)
