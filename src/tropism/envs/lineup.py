"""Sources of environments in which some agents are fixed, or all but one."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium

from tropism.envs import factory
from tropism.envs.multi_agent.joint import TURN, JointEnv, Lineup
from tropism.spaces.teams import Name
from tropism.utils.errors import TropismError


def with_lineup(source: Any, lineup: Lineup) -> Any:
    """Return a source of environments that play the lineup's agents by themselves."""
    if not (lineup.fixed or lineup.opponent or lineup.rewards):
        return source
    return wrapped_source(source, functools.partial(set_lineup, lineup=lineup))


def wrapped_source(source: Any, wrap: Callable[[Any], Any]) -> Any:
    if isinstance(source, str) or factory.is_factory(source):
        return functools.partial(_make, source, wrap)
    return wrap(factory.adapted(source))


def _make(source: Any, wrap: Callable[[Any], Any], /, **kwargs: Any) -> Any:
    source = factory.resolve_env(source) if isinstance(source, str) else source
    return wrap(
        factory.call_factory(source, kwargs)
        if factory.is_factory(source)
        else factory.adapted(source)
    )


def require_joint(env: Any) -> JointEnv:
    if not isinstance(env := factory.adapted(env), JointEnv):
        name = type(getattr(env, "unwrapped", env)).__name__
        raise TropismError(f"{name} has one agent, and this needs a PettingZoo environment.")
    return env


def set_lineup(env: Any, lineup: Lineup) -> JointEnv:
    (joint := require_joint(env)).set_lineup(lineup)
    return joint


class SingleAgentEnv(gymnasium.Env[Any, Any]):
    """One agent's view of an environment that plays the others. A step runs to its next turn."""

    def __init__(self, joint: JointEnv) -> None:
        self.joint, self.metadata, self.render_mode = joint, joint.metadata, joint.render_mode
        spaces: Any = joint.observation_space, joint.action_space
        (self._name,) = spaces[0].keys()
        self.observation_space, self.action_space = (x[self._name] for x in spaces)

    @property
    def inner_layers(self) -> list[Any]:
        return [self.joint, *self.joint.inner_layers]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        name: Name = self._name
        for attempt in range(100):
            turn = self.joint.reset(seed=None if attempt else seed)[1][TURN]
            over = False
            while name not in turn.observations and not over:
                *_, terminated, truncated, info = self.joint.step({})
                turn, over = info[TURN], terminated or truncated
            if not over:
                self._seen = turn.observations[name]
                return self._seen, turn.infos.get(name) or {}
        raise TropismError(f"{name} had no turn in 100 episodes.")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        name, actions, reward = self._name, {self._name: action}, 0.0
        while True:
            turn, actions = self.joint.step(actions)[4][TURN], {}
            reward += turn.rewards.get(name, 0.0)
            if last := turn.left.get(name):
                final = last.observation if last.truncated else self._seen  # It has no other.
                return final, reward, last.terminated, last.truncated, last.info or {}
            if name in turn.observations:
                self._seen = turn.observations[name]
                return self._seen, reward, False, False, turn.infos.get(name) or {}

    def render(self) -> Any:
        return self.joint.render()

    def close(self) -> None:
        self.joint.close()
