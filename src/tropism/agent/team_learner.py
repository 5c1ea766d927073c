"""The learners of a team's groups, with the interface of one learner."""

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from tropism.agent.learner import Learner
from tropism.agent.pool import Pool
from tropism.agent.team_layout import TeamLayout, group_problems
from tropism.algorithms import Algorithm
from tropism.core import devices
from tropism.policy.policy import Policy, random_policy
from tropism.policy.team import Group, TeamPolicy
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.saved import space_from_json
from tropism.spaces.space import Space
from tropism.spaces.teams import AgentSpaces, Membership, Name
from tropism.utils.errors import TropismError


class FixedAgent(NamedTuple):
    """A trained agent that plays in a team without learning, and is saved with it."""

    learner: Learner
    member: int
    samples: bool

    def policy(self) -> Policy:
        return self.learner.policy(0 if self.samples else None, self.member)


class RandomAgent(NamedTuple):
    """A fixed agent that plays at random, with its spaces as a file holds them."""

    observation_space: dict[str, Any]
    action_space: dict[str, Any]

    @classmethod
    def of(cls, observation_space: Any, action_space: Any) -> Self:
        return cls(Space(observation_space).to_json(), ActionSpace(action_space).to_json())

    def policy(self) -> Policy:
        return random_policy(*map(space_from_json, self))


@dataclasses.dataclass
class TeamLearner:
    """Holds a learner for each group. All count the environments' steps, and update together."""

    algorithm: Algorithm
    """The team's settings, from which `group_settings` derives those of each group."""
    layout: TeamLayout
    groups: list[Learner]
    seed: int
    updates: int = 0
    pool: Pool = dataclasses.field(default_factory=Pool)
    fixed: dict[Name, Any] = dataclasses.field(default_factory=dict)
    """For each fixed agent one of the kinds above, a controller, or None if that was not saved."""

    relabelled_copies = 0

    @classmethod
    def create(
        cls, settings: Algorithm, layout: TeamLayout, envs: Any, seed: int, device: Any
    ) -> Self:
        spaces = envs.observation_space, envs.action_space
        groups = []
        for (own, problem), members in zip(
            group_settings(settings, layout, *spaces, envs.size),
            layout.groups.values(),
            strict=True,
        ):
            problem.observations.warn_of_unreadable()
            learner = Learner(own, dataclasses.replace(problem, envs=envs.size * len(members)), 0)
            learner.set_device(device)
            groups.append(learner)
        team = cls(settings, layout, groups, seed)
        team.reseed(seed)
        for learner in groups:
            learner.state = learner.initial_state()
        if layout.self_play:
            team.add_to_pool()
        return team

    def __copy__(self) -> Self:
        return dataclasses.replace(self, groups=list(map(copy.copy, self.groups)))

    @property
    def requested(self) -> Algorithm:
        return self.algorithm

    @property
    def steps(self) -> int:
        return self.groups[0].steps

    @steps.setter
    def steps(self, steps: int) -> None:
        for learner in self.groups:
            learner.steps = steps

    @property
    def rollouts(self) -> int:
        return self.groups[0].rollouts

    @rollouts.setter
    def rollouts(self, rollouts: int) -> None:
        for learner in self.groups:
            learner.rollouts = rollouts

    @property
    def envs(self) -> int:
        problem = self.groups[0].problem
        assert problem.membership is not None
        return problem.envs // problem.membership.members

    @property
    def rollout_shape(self) -> tuple[int, int]:
        return max(learner.rollout_shape[0] for learner in self.groups), self.envs

    @property
    def state(self) -> list[Any]:
        return [learner.state for learner in self.groups]

    @state.setter
    def state(self, states: list[Any]) -> None:
        for learner, state in zip(self.groups, states, strict=True):
            learner.state = state

    def reseed(self, seed: int) -> None:
        self.seed = seed
        for number, learner in enumerate(self.groups):
            learner.reseed(int(np.random.SeedSequence([seed, number]).generate_state(1)[0]))

    def env_seed(self, restarts: int = 0) -> int:
        return self.groups[0].env_seed(restarts)

    def set_device(self, device: devices.DeviceName) -> None:
        for learner in self.groups:
            learner.set_device(device)

    def bind_schedules(self, budget: int) -> None:
        for learner in self.groups:
            learner.bind_schedules(budget)

    def prepare_for_host(self, envs: int) -> None:
        for learner, members in zip(self.groups, self.layout.groups.values(), strict=True):
            learner.prepare_for_host(envs * len(members))

    def add_to_pool(self, in_use: Collection[int] = ()) -> None:
        self.pool.add([learner.flattened_actor for learner in self.groups], self.steps, in_use)

    def require_spaces(self, observation_space: Any, action_space: Any) -> None:
        """Raise an error unless the environment has the team's agents, with their spaces."""
        if not isinstance(observation_space, AgentSpaces):
            raise TropismError("A team needs an environment of several agents, and this has one.")
        if set(observation_space) != set(names := self.layout.names):
            raise TropismError(
                f"The team has the agents {names}, but the environment has {[*observation_space]}."
            )
        if observation_space.turn_based != self.layout.turn_based:
            form = "turn-based" if self.layout.turn_based else "parallel"
            raise TropismError(f"The team learned in the {form} form of its environment. Use that.")
        for learner, (name, *_) in zip(self.groups, self.layout.groups.values(), strict=True):
            learner.require_spaces(observation_space[name], action_space[name])  # type: ignore[index]

    def policy(self, seed: int | None = None) -> TeamPolicy:
        """Return a frozen copy of the policy, which samples if it has a seed."""
        pairs = zip(self.layout.groups.values(), self.groups, strict=True)
        groups = [Group(names, learner.actor, learner.masked) for names, learner in pairs]
        known = {name: x for name, x in self.controllers.items() if x is not None}
        policy = TeamPolicy(groups, known, seed)
        policy.fixed, policy.rewards = tuple(self.fixed), self.layout.rewards
        policy.sides = self.layout.sides if self.layout.self_play else ()
        return policy

    @property
    def controllers(self) -> Mapping[Name, Any]:
        return {
            k: x.policy() if isinstance(x, FixedAgent | RandomAgent) else x
            for k, x in self.fixed.items()
        }

    @property
    def rewards(self) -> Any:
        return self.groups[0].rewards

    @property
    def reward_range(self) -> tuple[float, float] | None:
        ranges = [x for learner in self.groups if (x := learner.reward_range) is not None]
        return (min(x[0] for x in ranges), max(x[1] for x in ranges)) if ranges else None

    def warn_of_outliers(self) -> None:
        for learner in self.groups:
            learner.warn_of_outliers()


AnyLearner = Learner | TeamLearner


def learners_of(learner: AnyLearner) -> list[Learner]:
    return learner.groups if isinstance(learner, TeamLearner) else [learner]


def group_settings(
    settings: Algorithm, layout: TeamLayout, observations: Any, actions: Any, envs: int
) -> list[tuple[Algorithm, Problem]]:
    """Return the settings and the problem of each group, for this many environments."""
    problems = group_problems(settings.network, layout.groups, observations, actions)
    turns, found = len(layout.names) if layout.turn_based else 1, []
    for (network, problem), members in zip(problems, layout.groups.values(), strict=True):
        membership = Membership(len(members), layout.state_size)
        own = settings.replace(network=network)
        problem = own.read(dataclasses.replace(problem, envs=envs, membership=membership))
        found.append((own.for_group(problem, len(members), turns), problem))
    return found
