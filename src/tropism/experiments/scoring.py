"""Scores an agent for `train_many` and `tune`, where no caller can raise the limit on episodes."""

import math
import statistics
from typing import NamedTuple

from tropism.agent.agent import Agent, core_of
from tropism.envs.factory import CompiledEnvs, as_host_envs
from tropism.envs.host import HostEnvs
from tropism.evaluation.runner import MAX_STEPS, EpisodeRunner, step_limit
from tropism.training import evaluator
from tropism.training.limit_checks import Measured

HORIZON = 5 * MAX_STEPS
"""The length at which episodes are truncated, unless they are known to last longer."""
SEED = evaluator.SEED + 16
"""The seed of episodes that had no part in selecting a policy. `tune` also uses the next few."""


class Score(NamedTuple):
    mean: float
    horizon: int | None = None
    """The step limit, if an episode reached it. The mean then covers the rewards within it."""


def score(
    agent: Agent,
    envs: HostEnvs | CompiledEnvs,
    episodes: int,
    seed: int = SEED,
    *,
    strict: bool = False,
) -> Score:
    """Return the mean return of the agent's selected policy.

    Truncated episodes count, since dropping them would leave only the failures of a policy whose
    task is to survive. Scoring stops once they have taken `MAX_STEPS` per requested episode.
    With `strict`, a policy that clearly breaks a limit scores minus infinity.
    """
    core = core_of(agent)
    limit, policy = max(HORIZON, step_limit(envs, core.longest_episode)), core.selected.policy()
    episodes_run, truncated = [], 0
    for _, episode in EpisodeRunner(policy, as_host_envs(envs), limit, seed).episodes(episodes):
        episodes_run.append(episode)
        truncated += not episode.ended
        if truncated * limit >= episodes * MAX_STEPS:
            break
    mean = statistics.fmean(episode.total for episode in episodes_run)
    if strict and (limits := core.learner.algorithm.limits) and len(episodes_run) > 1:
        measured = Measured.of(core.selected, limits, episodes_run)
        broken = measured.means - 2 * measured.errors > [*limits.values()]
        mean = -math.inf if broken.any() else mean
    return Score(mean, limit if truncated else None)


def truncation_message(horizon: int) -> str:
    return (
        f"Some episodes had not ended after {horizon:,} steps, so the scores are returns within "
        "that many steps, and not those of whole episodes. If episodes do end, declare their "
        "limit with max_episode_steps or Gymnasium's TimeLimit."
    )
