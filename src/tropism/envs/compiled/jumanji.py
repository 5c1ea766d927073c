"""An adapter for the environments of Jumanji."""

import math
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from tropism.envs import foreign
from tropism.envs.compiled.unbatching import raw_key, single
from tropism.spaces.space import MASK_KEY


def is_jumanji(env: Any) -> bool:
    return foreign.is_instance(env, "jumanji.env", "Environment")


def _batches(layer: Any) -> bool:
    return foreign.is_instance(layer, "jumanji.wrappers", "VmapWrapper")


def _restarts(layer: Any) -> bool:
    return foreign.is_instance(layer, "jumanji.wrappers", "AutoResetWrapper")


class JumanjiEnv:
    """An environment of Jumanji behind the `CompiledEnv` protocol.

    Several agents act as one, which gets the sum of their rewards. If a mask covers the
    combinations of three or more choices, the action is the index of a combination in that mask.
    """

    def __init__(self, env: Any) -> None:
        self.unwrapped = env.unwrapped
        self.max_episode_steps = getattr(env, "time_limit", None)
        env = single(env, "_env", _batches, _restarts)
        # With `jit`, each is traced once. New functions have no earlier trace.
        self._reset = jax.jit(lambda key: env.reset(key))
        self._step = jax.jit(lambda state, action: env.step(state, action))
        with jax.ensure_compile_time_eval():  # Jumanji computes its specs in JAX, on first use.
            self._observation_spec, self._action_spec = env.observation_spec, env.action_spec
        self.observation_space = _observation_space(self._observation_spec)
        mask = getattr(self._observation_spec, MASK_KEY, None)
        mask_shape = tuple(getattr(mask, "shape", ()))
        self.action_space = _action_space(self._action_spec, mask_shape)
        counts = getattr(self.action_space, "nvec", np.zeros(())).tolist()
        self._joint = [*mask_shape] == counts
        """Whether the mask has a flag for each combination of the action's elements."""
        self._combinations = mask_shape if self._joint and len(mask_shape) > 2 else None
        if self._combinations:
            self.action_space = spaces.Discrete(math.prod(mask_shape))

    def reset(self, key: PRNGKeyArray) -> tuple[Any, Any, dict[str, Any]]:
        state, timestep = self._reset(raw_key(key))
        return state, self._observe(timestep), {}

    def step(self, state: Any, action: Array, key: PRNGKeyArray) -> tuple[Any, ...]:
        if self._combinations:
            action = jnp.stack(jnp.unravel_index(action, self._combinations))
        state, timestep = self._step(state, _cast(self._action_spec, action))
        last, continues = timestep.last(), jnp.any(timestep.discount > 0)
        outcome = jnp.sum(timestep.reward), last & ~continues, last & continues
        return state, self._observe(timestep), *outcome, dict(timestep.extras or {})

    def _observe(self, timestep: Any) -> Any:
        """Return the observation, in which a choice with no legal option may take its first.

        Jumanji continues such an episode, for example for an agent that has finished.
        """
        observation = _as_dict(self._observation_spec, timestep.observation)
        if isinstance(observation, dict) and hasattr(observation.get(MASK_KEY), "shape"):
            mask = observation[MASK_KEY]
            choices = jnp.asarray(mask, bool).reshape(
                (1, -1) if self._joint else (-1, mask.shape[-1])
            )
            stuck = ~choices.any(-1) & ~timestep.last()
            observation[MASK_KEY] = choices.at[:, 0].set(choices[:, 0] | stuck).reshape(mask.shape)
        return observation


def _parts(spec: Any) -> dict[str, Any] | None:
    """Return the specs that a spec nests, by name, or None if it describes one array."""
    if foreign.is_instance(spec, "jumanji.specs", "Array"):
        return None
    return {k: x for k, x in vars(spec).items() if foreign.is_instance(x, "jumanji.specs", "Spec")}


def _as_dict(spec: Any, value: Any) -> Any:
    if (parts := _parts(spec)) is None:
        return value
    get = value.get if isinstance(value, dict) else value.__getattribute__
    return {name: _as_dict(part, get(name)) for name, part in parts.items()}


def _cast(spec: Any, action: Any) -> Any:
    if (parts := _parts(spec)) is None:
        return jnp.asarray(action, spec.dtype)
    return spec._constructor(**{name: _cast(x, action[name]) for name, x in parts.items()})


def _observation_space(spec: Any) -> gymnasium.Space[Any]:
    """Make every array a `Box`, since Jumanji's discrete fields leave their declared range."""
    if (parts := _parts(spec)) is None:
        return _box(spec)
    return spaces.Dict({name: _observation_space(part) for name, part in parts.items()})


def _action_space(spec: Any, mask_shape: tuple[int, ...]) -> gymnasium.Space[Any]:
    if (parts := _parts(spec)) is not None:
        return spaces.Dict({name: _action_space(part, ()) for name, part in parts.items()})
    box = _box(spec)
    masked = bool(mask_shape) and mask_shape[:-1] == box.shape
    if hasattr(spec, "num_values"):
        counts = np.asarray(spec.num_values)
    elif masked and np.issubdtype(spec.dtype, np.integer):  # These are choices, and not amounts.
        counts = np.full(box.shape, mask_shape[-1])
    else:
        return box
    if not box.shape:
        return spaces.Discrete(int(counts), start=int(box.low))
    return spaces.MultiDiscrete(counts, start=box.low.astype(int))


def _box(spec: Any) -> spaces.Box:
    dtype = np.dtype(spec.dtype)
    limits: Any = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype).min, np.iinfo(dtype).max
    ends = getattr(spec, "minimum", limits[0]), getattr(spec, "maximum", limits[1])
    low, high = (np.broadcast_to(end, spec.shape).astype(dtype) for end in ends)
    return spaces.Box(low, high, dtype=dtype.type)
