"""Gymnasium's environments as Tensorforce's, and back."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import find_highest_version, parse_env_id

from tropism.compat.tensorforce.arguments import refusal
from tropism.compat.tensorforce.environment import Environment
from tropism.compat.tensorforce.specs import Interface
from tropism.utils.errors import TropismError


class _Form(NamedTuple):
    spec: dict[str, Any]
    theirs: Callable[[Any], Any]
    """From Gymnasium's value to Tensorforce's."""
    ours: Callable[[Any], Any]


def _form(space: spaces.Space[Any]) -> _Form:
    if isinstance(space, spaces.Dict):
        return _nested(dict(space), list(space), lambda parts: dict(zip(space, parts, strict=True)))
    if isinstance(space, spaces.Tuple):
        return _nested({f"gymtpl{i}": x for i, x in enumerate(space)}, range(len(space)), tuple)
    start = getattr(space, "start", 0)
    if isinstance(space, spaces.MultiDiscrete) and len(set(space.nvec.flat)) > 1:
        places = list(np.ndindex(space.shape))
        parts = [spaces.Discrete(int(space.nvec[i]), start=int(space.start[i])) for i in places]
        named = {f"gymmdc{i}": part for i, part in enumerate(parts)}
        return _nested(named, places, lambda values: np.reshape(values, space.shape))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec.flat[0]
        spec: dict[str, Any] = {"type": "int", "num_values": int(count)}
    elif isinstance(space, spaces.MultiBinary):
        spec = {"type": "bool"}
    elif isinstance(space, spaces.Box):
        spec = {"type": "float", "min_value": space.low, "max_value": space.high}
    else:
        raise refusal(f"the space {space}", "Use Box, Discrete, MultiBinary, Dict or Tuple")
    return _Form(
        {**spec, "shape": space.shape},
        lambda x: np.asarray(x) - start,
        lambda x: np.asarray(x + start, space.dtype)[()],
    )


def _nested(named: Mapping[str, Any], keys: Sequence[Any], join: Callable[[Any], Any]) -> _Form:
    forms = {name: _form(space) for name, space in named.items()}
    return _Form(
        {name: form.spec for name, form in forms.items()},
        lambda x: {n: f.theirs(x[k]) for (n, f), k in zip(forms.items(), keys, strict=True)},
        lambda x: join([form.ours(x[name]) for name, form in forms.items()]),
    )


class FromGymnasium(Environment):
    """Tensorforce's `"gym"`. Its seed is drawn from NumPy's global generator, as theirs are."""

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
                raise refusal(name, "Wrap the Gymnasium environment, and pass that as level")
        kwargs |= {"render_mode": "human"} if visualize else {}
        for module in [import_modules] if isinstance(import_modules, str) else import_modules or ():
            importlib.import_module(module)
        self._longest, self._bonus, self._seeded = None, terminal_reward, False
        if isinstance(level, str):
            level, self._longest = _make(level, kwargs)
        elif isinstance(level, type):
            level = level(**kwargs)
        elif kwargs:
            raise TropismError(f"The environment is made already, and cannot take {list(kwargs)}.")
        elif level.spec is not None:
            self._longest = level.spec.max_episode_steps
        if min_value is not None or max_value is not None:
            level = _clipped(level, min_value, max_value)
        self.environment = level
        self._states, self._actions = _form(level.observation_space), _form(level.action_space)

    def states(self) -> Any:
        return self._states.spec

    def actions(self) -> Any:
        return self._actions.spec

    def max_episode_timesteps(self) -> int | None:
        return self._longest

    def close(self) -> None:
        self.environment.close()

    def reset(self, num_parallel: int | None = None) -> Any:
        seed = None if self._seeded else int(np.random.randint(2**31))  # noqa: NPY002
        self._seeded = True
        return self._seen(*self.environment.reset(seed=seed))

    def execute(self, actions: Any) -> Any:
        observation, reward, ended, cut, info = self.environment.step(self._actions.ours(actions))
        terminal = 1 if ended else 2 * bool(cut)
        return self._seen(observation, info), terminal, float(reward) + self._bonus * bool(ended)

    def _seen(self, observation: Any, info: Mapping[str, Any]) -> Any:
        states = self._states.theirs(observation)
        if (mask := info.get("action_mask")) is None:
            return states
        masks = mask if isinstance(mask, Mapping) else {"action": mask}
        named = states if isinstance(states, dict) else {"state": states}
        return named | {f"{name}_mask": np.asarray(x, bool) for name, x in masks.items()}


def _make(level: str, kwargs: dict[str, Any]) -> tuple[gymnasium.Env[Any, Any], int | None]:
    """Without its time limit, which the caller may raise."""
    try:
        namespace, name, version = parse_env_id(level)
        if version is None and (newest := find_highest_version(namespace, name)) is not None:
            level = f"{level}-v{newest}"
        longest = kwargs.pop("max_episode_steps", gymnasium.spec(level).max_episode_steps)
        return gymnasium.make(level, -1, disable_env_checker=True, **kwargs), longest
    except gymnasium.error.Error as error:
        raise TropismError(f"Gymnasium cannot make {level!r}: {error}") from None


def _clipped(env: Any, low: float | None, high: float | None) -> gymnasium.Env[Any, Any]:
    """The bounds hold where the space has none."""
    if not isinstance(box := env.observation_space, spaces.Box):
        raise refusal("min_value and max_value for this space", "Clip in a Gymnasium wrapper")
    lows = np.where(box.bounded_below, box.low, -np.inf if low is None else low).astype("f")
    highs = np.where(box.bounded_above, box.high, np.inf if high is None else high).astype("f")
    return gymnasium.wrappers.TransformObservation(
        env, lambda x: np.clip(x, lows, highs), spaces.Box(lows, highs)
    )


class AsGymnasium(gymnasium.Env[Any, Any]):
    """A seed cannot reach a Tensorforce environment, so its episodes do not repeat."""

    def __init__(self, environment: Environment) -> None:
        if environment.num_actors() > 1:
            raise TropismError("An environment with several actors is no Gymnasium environment.")
        self.environment = environment
        self._interface = Interface(environment.states(), environment.actions())
        self.observation_space = self._interface.states.space
        self.action_space = self._interface.actions.space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._seen(self.environment.reset())

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        states, terminal, reward = self.environment.execute(self._interface.actions.typed(action))
        observation, info = self._seen(states)
        return observation, reward, terminal == 1, terminal == 2, info

    def _seen(self, states: Any) -> tuple[Any, dict[str, Any]]:
        spec = self._interface.states
        flat = spec.flat(states)
        self._interface.observation(flat)
        fields = spec.fields.items()
        observation = spec.tree({k: np.array(flat[k], x.space.dtype)[()] for k, x in fields})
        mask = self._interface.mask(flat)
        return observation, {} if mask is None else {"action_mask": mask}

    def close(self) -> None:
        self.environment.close()
