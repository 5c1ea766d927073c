"""The public `TeamPolicy` class, which acts for several agents."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tropism.core.jit_arguments import Flattened
from tropism.policy.actor import Actor
from tropism.policy.host import BatchActor
from tropism.policy.policy import Policy, draw_noise, problem_of, reseed
from tropism.spaces.batches import BadObservation, read_observations
from tropism.spaces.problem import Problem
from tropism.spaces.teams import MEMBER, AgentSpaces, Name, member_flags
from tropism.utils.errors import TropismError, suggest


class Group(NamedTuple):
    """Agents that share an actor."""

    names: Sequence[Name]
    actor: Actor
    masked: Collection[str]


class Player:
    """One agent's policy or function, with a memory of its own and one way to be called."""

    def __init__(self, controller: Callable[..., Any]) -> None:
        if isinstance(controller, Policy):
            controller = controller.copy()
        elif hasattr(controller, "reset"):
            controller = copy.deepcopy(controller)
        self.controller = controller
        self._takes_info = "info" in inspect.signature(controller).parameters

    def reset(self, seed: int | None = None) -> None:
        if isinstance(self.controller, Policy) and seed is not None:
            reseed(self.controller, seed)
        if hasattr(self.controller, "reset"):
            self.controller.reset()

    def __call__(self, observation: Any, info: Any) -> Any:
        act = self.controller
        return act(observation, info=info) if self._takes_info else act(observation)


class _GroupPolicy:
    """Acts for any of a group's members in one call."""

    def __init__(self, group: Group, *, noisy: bool) -> None:
        actor, self._masked = group.actor.deployed(None), sorted(group.masked)
        self.problem = Problem(actor.normalizer.space, actor.actions, 1)
        self.index = {name: i for i, name in enumerate(group.names)}
        self._flags = member_flags(len(self.index))
        self._member_at = self.problem.observations.array_names.index(MEMBER)
        self._act = BatchActor(Flattened.of(actor), len(self.index), noisy=noisy)
        self.carry = np.zeros((len(self.index), actor.carry_size), np.float32)

    def __call__(
        self, names: list[Name], observations: Mapping[Name, Any], infos: Any, rng: Any
    ) -> list[Any]:
        values, rows = [observations[x] for x in names], [self.index[x] for x in names]
        try:
            checked = read_observations(
                self.problem, values, [*map(infos.get, names)], self._masked
            )
        except BadObservation as error:
            raise TropismError(f"For {names[error.index]}, {error}") from None
        checked.fields[self._member_at], before = self._flags[rows], self.carry[rows]
        pairs = zip(checked.fields, self.problem.observations.packs, strict=False)
        fields = [x.astype(pack.leaf.storage) for x, pack in pairs]
        fields += checked.fields[len(fields) :]
        noise = None if rng is None else draw_noise(rng, len(rows), self._act.noise_size)
        self.carry[rows], action = self._act(before, fields, checked.mask, noise)
        return self._act.to_user(self._act.executed(before, action))


class TeamPolicy(Mapping[Name, Any]):
    """A frozen copy of what a team has learned, made by `Team.policy`.

    Call it with the observations of the agents that are to act, by name, to get their actions.
    Call `reset` at the start of each episode. `policy[name]` is that agent's own `Policy`, which
    has a memory of its own, or the function that a fixed agent was given.
    """

    longest_episode = 0
    sides: Sequence[Sequence[Name]] = ()
    """After self-play, the agents that play together."""
    fixed: Collection[Name] = ()
    """The agents that did not learn."""
    rewards: str | None = None
    """As declared to `train`."""

    def __init__(
        self, groups: Sequence[Group], others: Mapping[Name, Callable[..., Any]], seed: int | None
    ) -> None:
        """`others` has a policy or a function for further agents, or for some of the groups'."""
        self._groups, self._others, self._seed = groups, dict(others), seed
        self._batched = [_GroupPolicy(group, noisy=seed is not None) for group in groups]
        self._players = {name: Player(controller) for name, controller in others.items()}
        self._owner = {name: i for i, group in enumerate(groups) for name in group.names}
        self._rng = None if seed is None else np.random.default_rng(seed)
        self._members: dict[Name, Any] = dict(others)
        for number, player in enumerate(self._players.values() if seed is not None else ()):
            player.reset(hash((seed, number)) % 2**63)

    def __iter__(self) -> Iterator[Name]:
        return iter({**self._owner, **self._others})

    def __len__(self) -> int:
        return len({*self._owner, *self._others})

    def __contains__(self, name: object) -> bool:
        return name in self._owner or name in self._others

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __repr__(self) -> str:
        return f"<TeamPolicy for {', '.join(map(str, self))}>"

    def __getitem__(self, name: Name) -> Any:
        if name not in self._members:
            group = self._groups[self._owner[self._known(name)]]
            number = list(self).index(name)
            seed = None if self._seed is None else hash((self._seed, number)) % 2**63
            policy = Policy(group.actor.deployed(group.names.index(name)), group.masked, seed)
            policy.longest_episode, policy.team = self.longest_episode, (name, self)
            self._members[name] = policy
        return self._members[name]

    def _known(self, name: Name) -> Name:
        if name in self:
            return name
        if name in self.fixed:
            raise TropismError(missing_player_message(name))
        hint = suggest(str(name), map(str, self))
        raise TropismError(f"The policy has no agent called {name!r}. {hint}")

    def reset(self) -> None:
        """Reset every agent's memory for a new episode."""
        for group in self._batched:
            group.carry[:] = 0
        for member in (*self._players.values(), *self._members.values()):
            if isinstance(member, Player | Policy):
                member.reset()

    def copy(self, *, seed: int = 0) -> Self:
        """Return a copy at the start of an episode. If it samples, `seed` selects its noise."""
        return self.replace({}, None if self._seed is None else hash((self._seed, seed)) % 2**63)

    def replace(self, others: Mapping[Name, Callable[..., Any]], seed: int | None) -> Self:
        """Return a copy in which `others` act for some agents. With a seed, the rest sample."""
        changed = type(self)(self._groups, {**self._others, **others}, seed)
        vars(changed).update(self._description())
        return changed

    def for_spaces(self, observation_spaces: Any, action_spaces: Any, *, seed: int) -> Self:
        """Return a `copy` for an environment, after checking that it can act for every agent."""
        if not isinstance(observation_spaces, AgentSpaces):
            raise TropismError("The environment has one agent. Pass one policy, as policy[name].")
        checked: list[Any] = []
        for name in observation_spaces:
            spaces = observation_spaces[name], action_spaces[name]
            if isinstance(other := self._others.get(self._known(name)), Policy):
                problem_of(other).require_spaces(*spaces)
            elif other is None and (case := (self._owner[name], spaces)) not in checked:
                self._batched[case[0]].problem.require_spaces(*spaces)
                checked.append(case)
        return self.copy(seed=seed)

    def _description(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("longest_episode", "sides", "fixed", "rewards")
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the policy for another process, at the start of an episode."""
        return type(self), (self._groups, self._others, self._seed), self._description()

    def __call__(
        self, observations: Mapping[Name, Any], info: Mapping[Name, Any] | None = None
    ) -> dict[Name, Any]:
        """Return an action for each agent in `observations`. `info` has their infos, by name."""
        if not isinstance(observations, Mapping):
            raise TropismError("A team's policy takes a dict of observations by the agents' names.")
        infos, actions = info or {}, dict.fromkeys(observations)
        by_group: dict[int, list[Name]] = {}
        for name, observation in observations.items():
            if name in self._players:
                try:
                    actions[name] = self._players[name](observation, infos.get(name) or {})
                except TropismError as error:
                    raise TropismError(f"For {name}, {error}") from None
            else:
                by_group.setdefault(self._owner[self._known(name)], []).append(name)
        for index, names in by_group.items():
            chosen = self._batched[index](names, observations, infos, self._rng)
            actions.update(zip(names, chosen, strict=True))
        return actions


def missing_player_message(name: Name) -> str:
    return (
        f"{name} was fixed to a function or a policy, and files hold no code. Give it again, as "
        f"fixed={{{name!r}: ...}} or --fixed {name}=MODULE:FUNCTION."
    )
