"""Adapts Gymnasium's environments to Tensorforce's interface, and the reverse."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import find_highest_version, parse_env_id

from tropism.compat.tensorforce.arguments import unsupported_error
from tropism.compat.tensorforce.specs import Interface
from tropism.utils.errors import TropismError


class _Converter(NamedTuple):
    """A space's Tensorforce specification, and functions that convert its values each way."""

    spec: dict[str, Any]
    from_gym: Callable[[Any], Any]
    to_gym: Callable[[Any], Any]


def _converter(space: spaces.Space[Any]) -> _Converter:
    if isinstance(space, spaces.Dict):
        return _nested(dict(space), list(space), lambda parts: dict(zip(space, parts, strict=True)))
    if isinstance(space, spaces.Tuple):
        return _nested({f"gymtpl{i}": x for i, x in enumerate(space)}, range(len(space)), tuple)
    start = getattr(space, "start", 0)
    if isinstance(space, spaces.MultiDiscrete) and len(set(space.nvec.flat)) > 1:
        indices = list(np.ndindex(space.shape))
        parts = [spaces.Discrete(int(space.nvec[i]), start=int(space.start[i])) for i in indices]
        named = {f"gymmdc{i}": part for i, part in enumerate(parts)}
        return _nested(named, indices, lambda values: np.reshape(values, space.shape))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec.flat[0]
        spec: dict[str, Any] = {"type": "int", "num_values": int(count)}
    elif isinstance(space, spaces.MultiBinary):
        spec = {"type": "bool"}
    elif isinstance(space, spaces.Box):
        spec = {"type": "float", "min_value": space.low, "max_value": space.high}
    else:
        raise unsupported_error(
            f"the space {space}", "Use Box, Discrete, MultiBinary, Dict or Tuple"
        )
    return _Converter(
        {**spec, "shape": space.shape},
        lambda x: np.asarray(x) - start,
        lambda x: np.asarray(x + start, space.dtype)[()],
    )


def _nested(named: Mapping[str, Any], keys: Sequence[Any], join: Callable[..., Any]) -> _Converter:
    """Combine the converters of subspaces. `keys` index a Gymnasium value; `join` builds one."""
    parts = {name: _converter(space) for name, space in named.items()}
    return _Converter(
        {name: part.spec for name, part in parts.items()},
        lambda x: {n: p.from_gym(x[k]) for (n, p), k in zip(parts.items(), keys, strict=True)},
        lambda x: join([part.to_gym(x[name]) for name, part in parts.items()]),
    )


class GymnasiumMixin:
    """Tensorforce's `"gym"` adapter. As there, the seed comes from NumPy's global generator."""

    def __init__(
        self,
        level: Any,
        visualize: bool = False,
        import_modules: Sequence[str] | str = (),
        min_value: float | None = None,
        max_value: float | None = None,
        terminal_reward: float = 0.0,
        **kwargs: Any,
    ) -> None:
        for name in ("drop_states_indices", "reward_threshold", "visualize_directory"):
            if kwargs.pop(name, None) is not None:
                raise unsupported_error(
                    name, "Wrap the Gymnasium environment, and pass that as level"
                )
        kwargs |= {"render_mode": "human"} if visualize else {}
        for module in [import_modules] if isinstance(import_modules, str) else import_modules or ():
            importlib.import_module(module)
        self._time_limit, self._terminal_reward, self._seeded = None, terminal_reward, False
        if isinstance(level, str):
            level, self._time_limit = _make(level, kwargs)
        elif isinstance(level, type):
            level = level(**kwargs)
        elif kwargs:
            raise TropismError(f"The environment already exists, and cannot take {list(kwargs)}.")
        elif level.spec is not None:
            self._time_limit = level.spec.max_episode_steps
        if min_value is not None or max_value is not None:
            level = _clip_observations(level, min_value, max_value)
        self.environment = level
        self._states = _converter(level.observation_space)
        self._actions = _converter(level.action_space)

    def states(self) -> Any:
        return self._states.spec

    def actions(self) -> Any:
        return self._actions.spec

    def max_episode_timesteps(self) -> int | None:
        return self._time_limit

    def close(self) -> None:
        self.environment.close()

    def reset(self, num_parallel: int | None = None) -> Any:
        seed = None if self._seeded else int(np.random.randint(2**31))  # noqa: NPY002
        self._seeded = True
        return self._to_states(*self.environment.reset(seed=seed))

    def execute(self, actions: Any) -> Any:
        action = self._actions.to_gym(actions)
        observation, reward, terminated, truncated, info = self.environment.step(action)
        terminal = 1 if terminated else 2 * bool(truncated)
        states = self._to_states(observation, info)
        return states, terminal, float(reward) + self._terminal_reward * bool(terminated)

    def _to_states(self, observation: Any, info: Mapping[str, Any]) -> Any:
        states = self._states.from_gym(observation)
        if (mask := info.get("action_mask")) is None:
            return states
        masks = mask if isinstance(mask, Mapping) else {"action": mask}
        named = states if isinstance(states, dict) else {"state": states}
        return named | {f"{name}_mask": np.asarray(x, bool) for name, x in masks.items()}


def _make(level: str, kwargs: dict[str, Any]) -> tuple[gymnasium.Env[Any, Any], int | None]:
    """Create the environment, and return its time limit separately so that it can be raised."""
    try:
        namespace, name, version = parse_env_id(level)
        if version is None and (newest := find_highest_version(namespace, name)) is not None:
            level = f"{level}-v{newest}"
        limit = kwargs.pop("max_episode_steps", gymnasium.spec(level).max_episode_steps)
        return gymnasium.make(level, -1, disable_env_checker=True, **kwargs), limit
    except gymnasium.error.Error as error:
        raise TropismError(f"Gymnasium cannot make {level!r}: {error}") from None


def _clip_observations(env: Any, low: float | None, high: float | None) -> gymnasium.Env[Any, Any]:
    """Clip observations to `low` and `high`, where the space has no bounds of its own."""
    if not isinstance(box := env.observation_space, spaces.Box):
        raise unsupported_error(
            "min_value and max_value for this space", "Clip in a Gymnasium wrapper"
        )
    lows = np.where(box.bounded_below, box.low, -np.inf if low is None else low).astype("f")
    highs = np.where(box.bounded_above, box.high, np.inf if high is None else high).astype("f")
    bounded = spaces.Box(lows, highs)
    return gymnasium.wrappers.TransformObservation(env, lambda x: np.clip(x, lows, highs), bounded)


class AsGymnasium(gymnasium.Env[Any, Any]):
    """A Tensorforce environment with Gymnasium's interface. Seeds do not affect its episodes."""

    def __init__(self, environment: Any) -> None:
        if environment.num_actors() > 1:
            raise TropismError("An environment with several actors has no Gymnasium equivalent.")
        self.environment = environment
        self._interface = Interface(environment.states(), environment.actions())
        self.observation_space = self._interface.states.space
        self.action_space = self._interface.actions.space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._observation_and_info(self.environment.reset())

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        states, terminal, reward = self.environment.execute(self._interface.actions.cast(action))
        observation, info = self._observation_and_info(states)
        return observation, reward, terminal == 1, terminal == 2, info

    def _observation_and_info(self, states: Any) -> tuple[Any, dict[str, Any]]:
        spec = self._interface.states
        flat = spec.flatten(states)
        self._interface.observation(flat)
        fields = spec.fields.items()
        observation = spec.unflatten({k: np.array(flat[k], x.space.dtype)[()] for k, x in fields})
        mask = self._interface.mask(flat)
        return observation, {} if mask is None else {"action_mask": mask}

    def close(self) -> None:
        self.environment.close()
