"""Scores an agent for `train_many` and `tune`, where no caller can raise the limit on episodes."""

import statistics
from typing import NamedTuple

from tropism.agent.agent import Agent, core_of
from tropism.envs.factory import CompiledEnvs, on_host
from tropism.envs.host import HostEnvs
from tropism.evaluation.runner import MAX_STEPS, EpisodeRunner, step_limit
from tropism.training import evaluator

HORIZON = 5 * MAX_STEPS
"""Episodes are played this far, or further if they are known to last longer."""
SEED = evaluator.SEED + 16
"""Selects episodes on which no policy was picked. `tune` uses the next few as well."""


class Score(NamedTuple):
    mean: float
    horizon: int | None = None
    """If an episode was cut, its length. The mean is then of the returns within so many steps."""


def score(agent: Agent, envs: HostEnvs | CompiledEnvs, episodes: int, seed: int = SEED) -> Score:
    """Return the mean return of the agent's selected policy.

    An episode that is cut is not dropped, since that would leave only the failures of a policy
    whose task is to last. Playing ends early once the cut ones have taken `MAX_STEPS` an episode.
    """
    limit = max(HORIZON, step_limit(envs, core_of(agent).longest_episode))
    policy = core_of(agent).selected.policy()
    returns, cut = [], 0
    for _, episode in EpisodeRunner(policy, on_host(envs), limit, seed).episodes(episodes):
        returns.append(episode.total)
        cut += not episode.ended
        if cut * limit >= episodes * MAX_STEPS:
            break
    return Score(statistics.fmean(returns), limit if cut else None)


def cut_message(horizon: int) -> str:
    return (
        f"Some episodes had not ended after {horizon:,} steps, so the scores are returns within "
        "that many steps, and not those of whole episodes. If episodes do end, declare their "
        "limit with max_episode_steps or Gymnasium's TimeLimit."
    )
