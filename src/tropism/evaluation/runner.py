"""Runs whole episodes with an agent, a policy or any function, each from a seed of its own."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tropism.agent.agent import Agent
from tropism.agent.team import Team
from tropism.envs.factory import CompiledEnvs
from tropism.envs.host import EnvList, HostEnvs, single_envs
from tropism.envs.multi_agent.joint import TURN
from tropism.envs.wrappers import layers
from tropism.evaluation.players import RANDOM, controller_for
from tropism.policy.policy import Policy, problem_of, random_policy
from tropism.policy.team import TeamPolicy
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.space import MASK_KEY
from tropism.spaces.teams import AgentSpaces
from tropism.spaces.validation import TimeStep, info_scalars, locate_error
from tropism.utils.errors import TropismError

Controller = Callable[..., Any]
"""A policy, or any function from an observation to an action."""

MAX_STEPS = 10_000
"""The length at which episodes are truncated, unless they are known to last longer."""


def time_limit(envs: HostEnvs | CompiledEnvs) -> int:
    """Return the environment's declared time limit, or 0 if it has none."""
    holders = []
    for env in [getattr(envs, "env", None), *single_envs(envs)]:
        holders += [*layers(env), getattr(env, "spec", None), getattr(env, "params", None)]
    names = "max_episode_steps", "_max_episode_steps", "max_steps_in_episode"
    limits = [getattr(holder, name, None) for holder in holders for name in names]
    return max((int(x) for x in limits if isinstance(x, int | np.integer)), default=0)


def step_limit(envs: HostEnvs | CompiledEnvs, longest: int = 0) -> int:
    """Return the length at which to truncate episodes, given the longest one in training."""
    return max(MAX_STEPS, time_limit(envs), 2 * longest)


def first_seed(seed: int) -> int:
    """Return the seed with which the first episode resets. Each later one has the next."""
    return int(np.random.SeedSequence(seed, spawn_key=(0, 0)).generate_state(1)[0] >> 2)


class _RandomPlay:
    """Stands for the word "random" until the environment's spaces are known."""

    def __call__(self, observation_space: Any, action_space: Any) -> Controller:
        if not isinstance(observation_space, AgentSpaces):
            return random_policy(observation_space, action_space)
        players = {k: random_policy(x, action_space[k]) for k, x in observation_space.items()}
        return TeamPolicy([], players, 0)  # type: ignore[arg-type]


def as_policy(actor: Any, argument: str) -> Controller:
    if isinstance(actor, str) and actor == RANDOM:
        return _RandomPlay()
    policy = actor.policy() if isinstance(actor, Agent | Team) else actor
    if isinstance(policy, Mapping) and not isinstance(policy, TeamPolicy):
        players = {name: controller_for(name, x) for name, x in policy.items()}
        for name in (name for name, x in players.items() if isinstance(x, str)):
            raise TropismError(f"To have {name} play at random, pass fixed={{{name!r}: 'random'}}.")
        policy = TeamPolicy([], players, 0)
    if not callable(policy):
        raise TropismError(f"{argument} must be an agent, a policy or a function, got {actor!r}.")
    return policy


@dataclasses.dataclass
class Episode:
    total: float = 0.0
    length: int = 0
    ended: bool = False
    terminated: bool = False
    last_reward: float = 0.0
    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    last: dict[str, float] = dataclasses.field(default_factory=dict)
    """The sums and the latest values of the numbers and flags in `info`."""
    changes: dict[str, float] = dataclasses.field(default_factory=dict)
    """For each continuous action part, the sum of its elements' mean changes between steps."""
    by_agent: dict[Any, float] = dataclasses.field(default_factory=dict)
    """With several agents, the return of each."""
    side: tuple[Any, ...] = ()


class EpisodeRunner:
    """Runs episode `i` in environment `i` modulo their number, since the environments may differ.

    The copies in a vector environment run together and wait for each other, so that short episodes
    are not favoured. A controller that may have state runs in one of them at a time.
    """

    def __init__(
        self, policy: Controller, envs: HostEnvs, limit: int, seed: int, budget: float = math.inf
    ) -> None:
        """Limit each episode to `limit` steps, and all of them together to `budget` steps."""
        if isinstance(policy, _RandomPlay):
            policy = policy(envs.observation_space, envs.action_space)
        self._groups: list[HostEnvs] = [envs]
        if isinstance(envs, EnvList) and envs.size > 1:  # They gain nothing by stepping together.
            self._groups = [EnvList([env]) for env in envs.envs]
        size = self._groups[0].size
        self._policy, self._max_steps, self._budget, self.steps = policy, limit, budget, 0
        self._seed = first_seed(seed)
        # The filler is a random policy, for the copies in which a stateful controller is not run.
        self._policies, self._filler = [policy] * size, None
        if isinstance(policy, TeamPolicy):
            spaces = envs.observation_space, envs.action_space
            self._policies = [policy.for_spaces(*spaces, seed=self._seed)]
        elif isinstance(policy, Policy) and isinstance(envs.observation_space, AgentSpaces):
            raise TropismError(
                "The environment has several agents, and this policy acts for one. Pass a team, "
                "or a dict with a policy for each agent's name."
            )
        elif isinstance(policy, Policy):
            problem_of(policy).require_spaces(envs.observation_space, envs.action_space)
            self._policies = [policy.copy(seed=self._seed + i) for i in range(size)]
        elif hasattr(policy, "problem") and isinstance(policy.problem, Problem):
            policy.problem.require_spaces(envs.observation_space, envs.action_space)
        if size > 1 and not isinstance(policy, Policy) and _may_have_state(policy):
            self._filler = random_policy(envs.observation_space, envs.action_space)
        self._takes_info = "info" in inspect.signature(policy).parameters
        self._several = isinstance(envs.observation_space, AgentSpaces)
        self._actions: list[Any] = [None] * size
        self._previous: list[dict[str, Any]] = [{}] * size
        self._continuous: ActionSpace | None = None
        with contextlib.suppress(TropismError):  # A controller may use any space.
            actions = ActionSpace(envs.action_space)
            self._continuous = actions if actions.boxes else None

    def episodes(self, count: int, first: int = 0) -> Iterator[tuple[int, Episode]]:
        """Yield each episode and the index of its environment, before that starts another."""
        number, end = first, first + count
        while number < end:
            envs = self._groups[number % len(self._groups)]
            indices = range(envs.size)
            if self._filler is not None:
                indices = range(number % envs.size, number % envs.size + 1)
                self._policies = [self._filler] * envs.size
                self._policies[indices.start] = self._policy
            self.current = [Episode(ended=i not in indices) for i in range(envs.size)]
            envs.reset(self._seed + number - indices.start, self)
            for _ in range(int(min(self._max_steps, (self._budget - self.steps) / envs.size))):
                envs.restart(self)
                envs.step(self._actions, self)
                self.steps += envs.size
                if all(episode.ended for episode in self.current):
                    break
            yield from ((i, self.current[i]) for i in indices[: end - number])
            number += len(indices)

    def started(self, env_index: int, step: TimeStep) -> None:
        if hasattr(policy := self._policies[env_index], "reset"):
            policy.reset()
        self._actions[env_index] = self.choose_action(env_index, step)
        self._count_change(env_index, None)

    def stepped(self, env_index: int, step: TimeStep) -> None:
        episode = self.current[env_index]
        try:
            done = step.check()
        except TropismError as error:
            raise locate_error(error, env_index, episode.length + 1) from None
        if not episode.ended:
            episode.total += step.reward
            episode.length += 1
            episode.ended, episode.terminated = done, step.terminated
            episode.last_reward = step.reward
            if self._several:
                episode.by_agent = dict(step.info[TURN].returns)
                episode.side = step.info[TURN].side
            for name, value in info_scalars(step.info) if hasattr(step.info, "items") else ():
                episode.sums[name] = episode.sums.get(name, 0.0) + float(value)
                episode.last[name] = value if isinstance(value, bool) else float(value)
        if not done:
            self._actions[env_index] = self.choose_action(env_index, step)
            self._count_change(env_index, None if episode.ended else episode)

    def _count_change(self, env_index: int, episode: Episode | None) -> None:
        """Keep the continuous parts of the next action, and add their changes to the episode."""
        if (actions := self._continuous) is None:
            return
        try:
            parts = zip(actions.leaves, actions.split(self._actions[env_index]), strict=True)
            values = {x.name: np.array(part, float).ravel() for x, part in parts if x.continuous}
        except (TropismError, TypeError, ValueError):  # It is for the environment to refuse.
            values = {}
        for name, x in values.items() if episode else ():
            if episode and x.shape == (before := self._previous[env_index].get(name, x)).shape:
                episode.changes[name] = episode.changes.get(name, 0.0) + abs(x - before).mean()
        self._previous[env_index] = values

    def choose_action(self, env_index: int, step: TimeStep) -> Any:
        info = step.info if step.mask is None else {**(step.info or {}), MASK_KEY: step.mask}
        if self._several:
            if not step.observation:  # Only fixed agents act.
                return {}
            info = {name: step.info[TURN].infos.get(name) or {} for name in step.observation}
        policy = self._policies[env_index]
        takes_info = self._takes_info or policy is self._filler
        try:
            return policy(step.observation, info=info) if takes_info else policy(step.observation)
        except TropismError as error:
            raise locate_error(error, env_index, self.current[env_index].length) from None


def _may_have_state(policy: Controller) -> bool:
    return not inspect.isfunction(policy) or bool(policy.__closure__) or hasattr(policy, "reset")
