"""A PettingZoo environment as a Gymnasium one, whose observations and actions are dicts by name.

Seeding, copies, workers, videos and the running of episodes then need no second version.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium
import jax
import numpy as np

from tropism.core.types import HostArray
from tropism.envs.multi_agent.pettingzoo import ParallelTurns, SequentialTurns, Turn
from tropism.envs.multi_agent.score import TeamScore
from tropism.spaces import masks
from tropism.spaces.actions import ActionSpace
from tropism.spaces.teams import AgentSpaces, Name, find_name
from tropism.utils.errors import TropismError

TURN = "tropism.turn"
"""The key in `info` of the step's `Turn`. The other entries are the team's numbers and flags."""


class Player(Protocol):
    """Chooses the actions of one agent that does not learn."""

    def reset(self, seed: int) -> None: ...

    def __call__(self, observation: Any, info: Any) -> Any: ...


PlayerMaker = Callable[[Name, gymnasium.Space[Any], gymnasium.Space[Any]], Player]


class Lineup(NamedTuple):
    """The agents that the environment plays by itself."""

    fixed: Mapping[Name, PlayerMaker]
    opponent: PlayerMaker | None = None
    """Plays every side but one, and that one changes from episode to episode."""
    sides: Sequence[Sequence[Name]] = ()
    """By default each agent is a side."""
    rewards: str | None = None
    """As declared to `train`, which decides how the team's return is counted."""


class JointEnv(gymnasium.Env[Any, Any]):
    """Observes and acts for the agents whose turn it is, and gives the team's reward."""

    def __init__(self, env: Any) -> None:
        self.inner = env
        self._turns = (SequentialTurns if hasattr(env, "agent_iter") else ParallelTurns)(env)
        self.metadata = getattr(env, "metadata", None) or {}
        self.render_mode = getattr(env, "render_mode", None)
        names = list(getattr(env, "possible_agents", ()))
        if not names or not all(isinstance(name, str | int) for name in names):
            raise TropismError(
                f"{type(env.unwrapped).__name__} needs possible_agents: a list with a string or "
                "an integer for each agent that can ever take part."
            )
        self._spaces = {
            name: (env.observation_space(name), env.action_space(name)) for name in names
        }
        self.names = names
        self.set_lineup(Lineup({}))

    def set_lineup(self, lineup: Lineup) -> None:
        spaces, turn_based = self._spaces, self._turns.turn_based
        self._fixed = {self.name(x): make for x, make in lineup.fixed.items()}
        if not (free := [name for name in spaces if name not in self._fixed]):
            raise TropismError("Every agent is fixed. Leave at least one of them out of fixed.")
        fixed = {name: spaces[name] for name in self._fixed}
        self.observation_space = AgentSpaces({x: spaces[x][0] for x in free}, turn_based, fixed)
        self.action_space = AgentSpaces({x: spaces[x][1] for x in free}, turn_based, fixed)
        makers, self._sides, self._rewards = dict(self._fixed), [free], lineup.rewards
        if lineup.opponent is not None:
            sides = [[x for x in side if x in free] for side in lineup.sides or zip(free)]
            makers, self._sides = (
                dict.fromkeys(free, lineup.opponent) | makers,
                [*filter(None, sides)],
            )
        self._players = {name: make(name, *spaces[name]) for name, make in makers.items()}

    def name(self, given: Any) -> Name:
        """Return the agent that has this name, which may be a number written as text."""
        return find_name(given, self._spaces, f"No agent is called {given!r}.")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._others: set[Name] = set()
        if self._players:
            super().reset(seed=None if seed is None else seed + 2**40)  # Unlike the simulator's.
            number = int(self.np_random.integers(2**30)) if seed is None else seed
            self._others = self._spaces.keys() - self._sides[number % len(self._sides)]
            for player in self._players.values():
                player.reset(int(self.np_random.integers(2**62)))
        self._score, self._returns = TeamScore(self._rewards), dict.fromkeys(self._spaces, 0.0)
        turn = self._for_free_agents(self._turns.reset(seed))
        return turn.observations, {TURN: turn}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        try:
            actions = {name: action[name] for name in self._acting}
        except (KeyError, IndexError, TypeError):
            raise TropismError(
                f"The actions must be a dict with an entry for each of {[*self._acting]}, got "
                f"{action!r}."
            ) from None
        turn = self._turns.step(self._other_actions | actions)
        over, cut = not turn.present, any(last.truncated for last in turn.left.values())
        for name, reward in turn.rewards.items():
            self._returns[name] += reward
        turn = self._for_free_agents(turn)
        info = self._score.info(turn.reports.items()) if turn.reports else {}
        info[TURN] = turn
        return turn.observations, self._score.reward(turn.rewards), over > cut, over and cut, info

    def _for_free_agents(self, turn: Turn) -> Turn:
        """Let the players choose their actions, and return the turn without their agents."""
        if not self._returns.keys() >= turn.observations.keys():
            unknown = next(name for name in turn.observations if name not in self._returns)
            raise TropismError(f"The agent {unknown!r} acts, so add it to possible_agents.")
        self._other_actions: dict[Name, Any] = {}
        if others := self._others:
            self._other_actions = dict.fromkeys(turn.observations)  # It keeps the agents' order.
            for name in (x for x in turn.observations if x in others):
                player, observation = self._players[name], turn.observations[name]
                self._other_actions[name] = player(observation, turn.infos.get(name) or {})
            for part in (turn.observations, turn.infos, turn.rewards, turn.left, turn.reports):
                for name in others:
                    part.pop(name, None)
            turn.present = [name for name in turn.present if name not in others]
            if len(self._sides) > 1:
                turn.side = tuple(name for name in self._spaces if name not in others)
        self._acting, turn.returns = turn.observations.keys(), self._returns
        return turn

    def state(self) -> HostArray | None:
        """Return the environment's `state()` as one finite vector, or None if it has none."""
        if not callable(self.inner.unwrapped.state):
            return None
        try:
            state = self.inner.state()
        except NotImplementedError:
            return None
        if not isinstance(state, np.ndarray):
            parts = [np.ravel(x) for x in jax.tree.leaves(state) if not isinstance(x, str)]
            state = np.concatenate([np.zeros(0), *parts])
        return state.astype(np.float32).ravel()

    def random_action(self, observations: Any, info: Any, rng: np.random.Generator) -> Any:
        """Draw legal actions, given the result of a reset or a step."""
        found = {x: masks.find_mask(o, info[TURN].infos.get(x)) for x, o in observations.items()}
        return {
            name: masks.random_action(self._action_spaces[name], mask, rng)
            for name, mask in found.items()
        }

    @functools.cached_property
    def _action_spaces(self) -> dict[Name, ActionSpace]:
        return {name: ActionSpace(space) for name, (_, space) in self._spaces.items()}

    @property
    def inner_layers(self) -> Iterator[Any]:
        """PettingZoo's wrappers from the outside in, and then the environment itself."""
        env = self.inner
        while env is not None:
            yield env
            env = None if env is env.unwrapped else vars(env).get("env") or vars(env).get("aec_env")

    def render(self) -> Any:
        return self.inner.render()

    def close(self) -> None:
        self.inner.close()
