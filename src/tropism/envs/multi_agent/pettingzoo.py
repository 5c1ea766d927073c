"""One interface for PettingZoo's parallel and turn-based environments, which need no import."""

import copy
import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from tropism.envs.multi_agent.turn_infos import TurnInfos
from tropism.spaces.leaf import LARGEST
from tropism.spaces.teams import Name
from tropism.spaces.validation import RESET, STEP, TimeStep, read_reward, require_result
from tropism.utils.errors import TropismError

_LARGEST = float(LARGEST)
_ALL = "__all__"
"""The key by which RLlib's environments end every agent's episode."""
_PLAIN_NUMBERS = frozenset({float, int, np.float64, np.float32, np.int64})


@dataclasses.dataclass(slots=True)
class Turn:
    """What a reset or a step did to each agent."""

    observations: dict[Name, Any]
    """The observations of the agents that act next. There are none once the episode is over."""
    infos: dict[Name, Any]
    present: list[Name]
    """The agents in the episode, whether or not they act next."""
    rewards: dict[Name, float] = dataclasses.field(default_factory=dict)
    """The step's reward for each agent that was present before it."""
    left: dict[Name, TimeStep] = dataclasses.field(default_factory=dict)
    """The agents whose episodes the step ended. Only a truncated one has an observation."""
    reports: dict[Name, Any] = dataclasses.field(default_factory=dict)
    """What the step has put into each agent's `info`."""
    side: tuple[Name, ...] = ()
    """Against an opponent, the agents that it does not play."""
    returns: dict[Name, float] | None = None
    """Each agent's return so far. The environment goes on adding to this dict."""
    state: Any = None
    """The environment's `state()` as one vector, if it was asked for."""


def is_pettingzoo(env: Any) -> bool:
    bases = {(x.__module__.partition(".")[0], x.__name__) for x in type(env).__mro__}
    return not bases.isdisjoint({("pettingzoo", "AECEnv"), ("pettingzoo", "ParallelEnv")})


class ParallelTurns:
    """Steps a `ParallelEnv`, in which all agents act at once."""

    turn_based = False

    def __init__(self, env: Any) -> None:
        self._env = env
        self._present: list[Name] = []

    def reset(self, seed: int | None) -> Turn:
        observations, infos = require_result(self._env.reset(seed=seed), "reset", RESET)
        self._present, self._ended = list(self._env.agents), set[Name]()
        return self._turn(observations, infos)

    def step(self, actions: dict[Name, Any]) -> Turn:
        before, result = self._present, require_result(self._env.step(actions), "step", STEP)
        observations, rewards, terminations, truncations, infos = result
        for label, part in zip(STEP, result, strict=True):
            if type(part) is not dict and not isinstance(part, Mapping):
                raise TropismError(f"step must give {label} by agent, got {reprlib.repr(part)}.")
        agents, left = self._env.agents, {}
        if agents != before or any(terminations.values()) or any(truncations.values()):
            if terminations.get(_ALL) or truncations.get(_ALL):
                flags = terminations if terminations.get(_ALL) else truncations
                truncations = {**truncations, **dict.fromkeys(before, flags is truncations)}
                agents = []
            # An agent that has ended may still be listed, and is then left out of the flags.
            ended = {
                x for x in agents if terminations.get(x, x in self._ended) or truncations.get(x)
            }
            self._present, self._ended = [x for x in agents if x not in ended], ended
            present = set(self._present)
            for name in (x for x in before if x not in present):
                cut = name in observations and truncations.get(name) and not terminations.get(name)
                left[name] = _last_step(observations[name] if cut else None, infos.get(name), cut)
        turn = self._turn(observations, infos)
        turn.rewards, turn.left = _read_rewards(rewards, before), left
        turn.reports = turn.infos | {name: x.info for name, x in left.items() if x.info}
        return turn

    def _turn(self, observations: Any, infos: Any) -> Turn:
        present = self._present
        try:
            acting = {name: observations[name] for name in present}
        except (KeyError, IndexError, TypeError):
            raise TropismError(
                f"The observations must be a dict with an entry for each of the agents {present}, "
                f"got {reprlib.repr(observations)}."
            ) from None
        infos = {x: infos.get(x) for x in present} if infos and any(infos.values()) else {}
        return Turn(acting, infos, present)


class SequentialTurns:
    """Steps an `AECEnv`, in which one agent acts at a time. Ended agents take their last step."""

    turn_based = True

    def __init__(self, env: Any) -> None:
        self._env = env
        self._present: list[Name] = []

    def reset(self, seed: int | None) -> Turn:
        self._env.reset(seed=seed)
        self._present, self._infos = [], TurnInfos()
        self._infos.new_values(self._env.infos, ())
        return self._turn({})

    def step(self, actions: dict[Name, Any]) -> Turn:
        env, before = self._env, self._present
        self._infos.moved(self._acting)
        env.step(actions[self._acting])
        infos = env.infos
        infos = {name: infos[name] for name in before if infos.get(name)}  # Ended ones get removed.
        turn = self._turn(_read_rewards(env.rewards, before))
        if infos:
            turn.reports = self._infos.new_values(infos, [*turn.observations, *turn.left])
        return turn

    def _turn(self, rewards: dict[Name, float]) -> Turn:
        env, before, left = self._env, self._present, {}
        while True:
            terminations, truncations, infos = env.terminations, env.truncations, env.infos
            present = [x for x in env.agents if not (terminations[x] or truncations[x])]
            for name in (x for x in before if x not in present and x not in left):
                cut = truncations.get(name) and not terminations.get(name)
                observation = copy.deepcopy(env.observe(name)) if cut else None
                left[name] = _last_step(observation, infos.get(name), cut)
            self._present, self._acting = present, env.agent_selection
            if not present:
                return Turn({}, {}, present, rewards, left)
            if (name := self._acting) in present:
                return Turn({name: env.observe(name)}, {name: infos[name]}, present, rewards, left)
            env.step(None)
            if env.agent_selection == name and name in env.agents:
                raise TropismError(
                    f"{name} has ended, but step(None) did not remove it. Begin step by calling "
                    "self._was_dead_step(action) for an agent that has ended."
                )


def _last_step(observation: Any, info: Any, truncated: Any) -> TimeStep:
    return TimeStep(observation, info, None, 0.0, not truncated, bool(truncated))


def _read_rewards(rewards: Mapping[Name, Any], names: list[Name]) -> dict[Name, float]:
    """Return these agents' rewards as floats. An agent without an entry gets 0."""
    given = [*rewards.values()] if [*rewards] == names else [rewards.get(x, 0.0) for x in names]
    if _PLAIN_NUMBERS.issuperset(map(type, given)) and abs(sum(map(float, given))) <= _LARGEST:
        return dict(zip(names, map(float, given), strict=True))
    checked = {}
    for name, reward in zip(names, given, strict=True):
        try:
            checked[name] = read_reward(reward)
        except TropismError as error:
            raise TropismError(f"For {name}, {error}") from None
    return checked
