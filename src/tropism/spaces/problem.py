"""The spaces of an environment, as an algorithm gets them."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from tropism.spaces import declarations
from tropism.spaces.actions import ActionSpace
from tropism.spaces.leaf import Leaf
from tropism.spaces.space import GymSpace, Space
from tropism.spaces.teams import Membership
from tropism.utils.errors import TropismError


@dataclasses.dataclass(frozen=True)
class Problem:
    """The environments as given to an algorithm: their spaces and their number."""

    observations: Space
    actions: ActionSpace
    envs: int
    costs: tuple[str, ...] = ()
    """The entries of `info` that have a limit, in sorted order."""
    membership: Membership | None = None
    """For a group of a team's agents, each of which counts as one of the `envs`."""

    @classmethod
    def of(
        cls,
        env: Any,
        envs: int = 1,
        missing: Mapping[str, Any] | None = None,
        ignore: Collection[str] = (),
    ) -> Self:
        """Make the problem for any object with an `observation_space` and an `action_space`."""
        observations = Space(env.observation_space, missing=missing, ignore=ignore)
        return cls(observations, ActionSpace(env.action_space), envs)

    @property
    def reading(self) -> dict[str, Any]:
        """The settings with which another `Network` reads these spaces in the same way."""
        actions = {"pointers": self.actions.pointers, "joint": self.actions.joint}
        return {**self.observations.reading, **actions}

    def read_as(
        self, *, pointers: Mapping[str, str], joint: Sequence[str] | None, **settings: Any
    ) -> Self:
        """Return the same problem with these settings of a `Network` for reading it."""
        spaces = declarations.read(self.observations, self.actions, pointers, joint, settings)
        return dataclasses.replace(self, observations=spaces[0], actions=spaces[1])

    def with_max_change(self, max_change: Any) -> Self:
        """Return the same problem with this limit on the change of actions, or with none."""
        actions = self.actions.with_max_change(max_change)
        added = actions.rate_limit.spaces if actions.rate_limit else {}
        added = {**added, **(self.membership.spaces if self.membership else {})}
        observations = self.observations.with_added(added)
        return dataclasses.replace(self, observations=observations, actions=actions)

    def require_spaces(self, observation_space: GymSpace, action_space: GymSpace) -> None:
        """Raise an error if a policy for this problem cannot be used with these spaces."""
        own = self.observations.given, ActionSpace(self.actions.gymnasium).leaves
        ignore = tuple(self.observations.ignored)
        others = Space(observation_space, ignore=ignore).leaves, ActionSpace(action_space).leaves
        for expected, actual in zip(own, others, strict=True):
            for a, b in itertools.zip_longest(expected, actual):
                if a is None or b is None or (a.name, a.signature()) != (b.name, b.signature()):
                    raise TropismError(
                        f"The environment has {_describe(b)} where the agent has {_describe(a)}. "
                        "Use an environment with the agent's spaces, or carry what the agent has "
                        "learned over to this one with tropism.transfer."
                    )


def _describe(leaf: Leaf | None) -> str:
    return "nothing" if leaf is None else f"{leaf.name} as {leaf.space}"
