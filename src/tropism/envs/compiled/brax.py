"""An adapter for the environments of Brax and of MuJoCo Playground, which share an interface."""

import importlib
import math
from collections.abc import Mapping
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from tropism.envs import foreign
from tropism.envs.compiled.unbatching import raw_key, single
from tropism.utils.errors import TropismError

_BRAX, _PLAYGROUND = "brax.envs.wrappers.training", "mujoco_playground._src.wrapper"
_MODEL = "model_index"
_EPISODE_LENGTH = 1000
"""The time limit that Brax applies by default."""


def is_brax(env: Any) -> bool:
    in_playground = foreign.is_instance(env, "mujoco_playground", "MjxEnv")
    return in_playground or foreign.is_instance(env, "brax.envs.base", "Env")


def _randomizes(layer: Any) -> bool:
    in_playground = foreign.is_instance(layer, _PLAYGROUND, "BraxDomainRandomizationVmapWrapper")
    return in_playground or foreign.is_instance(layer, _BRAX, "DomainRandomizationVmapWrapper")


def _batches(layer: Any) -> bool:
    return _randomizes(layer) or foreign.is_instance(layer, _BRAX, "VmapWrapper")


def _restarts(layer: Any) -> bool:
    in_playground = foreign.is_instance(layer, _PLAYGROUND, "BraxAutoResetWrapper")
    return in_playground or foreign.is_instance(layer, _BRAX, "AutoResetWrapper", "EvalWrapper")


def _with_time_limit(env: Any) -> tuple[Any, int]:
    """Return one environment with Brax's `EpisodeWrapper`, and the most steps of an episode."""
    env, wrapper = single(env, "env", _batches, _restarts), importlib.import_module(_BRAX)
    limits = [x for x in foreign.nested(env, "env") if isinstance(x, wrapper.EpisodeWrapper)]
    if not limits:
        config = getattr(env.unwrapped, "_config", None)  # Playground declares both there.
        length = getattr(config, "episode_length", _EPISODE_LENGTH)
        limits = [env := wrapper.EpisodeWrapper(env, length, getattr(config, "action_repeat", 1))]
    if len(limits) > 1:
        raise TropismError(
            "The environment has two EpisodeWrappers, which count each step twice. Remove one: "
            "brax.envs.create adds its own, and brax.envs.get_environment does not."
        )
    return env, math.ceil(limits[0].episode_length / limits[0].action_repeat)


class _RandomModels:
    """Gives each episode one of the models that a wrapper for domain randomisation holds."""

    def __init__(self, env: Any, wrapper: Any) -> None:
        self._env, self._use, self._axes = env, wrapper.v_env_fn, wrapper._in_axes
        self._models = vars(wrapper).get("_sys_v", vars(wrapper).get("_mjx_model_v"))

    def reset(self, key: Array) -> Any:
        key, model_key = jax.random.split(key)
        axes, arrays = self._flat()
        count = next(
            x.shape[axis] for axis, x in zip(axes, arrays, strict=True) if axis is not None
        )
        index = jax.random.randint(model_key, (), 0, count)
        with self._use(self._model(index)):
            state = self._env.reset(key)
        return state.replace(info={**state.info, _MODEL: index})

    def step(self, state: Any, action: Array) -> Any:
        with self._use(self._model(state.info[_MODEL])):
            return self._env.step(state, action)

    def _flat(self) -> tuple[list[int | None], list[Any]]:
        """Return the batch axis of each of the models' arrays, and the arrays."""
        arrays, structure = jax.tree.flatten(self._models)
        return jax.api_util.flatten_axes("in_axes", structure, self._axes), arrays

    def _model(self, index: Array) -> Any:
        pairs = zip(*self._flat(), strict=True)
        arrays = [x if axis is None else jnp.take(x, index, axis) for axis, x in pairs]
        return jax.tree.unflatten(jax.tree.structure(self._models), arrays)


class BraxEnv:
    """An environment of Brax or MuJoCo Playground behind the `CompiledEnv` protocol.

    With MuJoCo Warp, some arrays of the state are working memory that a whole batch shares, and
    that each step fills anew. They have no batch axis, so they are left out between steps.
    """

    def __init__(self, env: Any) -> None:
        self.unwrapped = env.unwrapped
        self.action_space = spaces.Box(-1, 1, (int(env.action_size),))
        randomizers = [layer for layer in foreign.nested(env, "env") if _randomizes(layer)]
        env, self.max_episode_steps = _with_time_limit(env)
        env = _RandomModels(env, randomizers[0]) if randomizers else env
        # Tracing the physics is slow, and `jit` does it once. New functions have no earlier trace.
        self._reset = jax.jit(lambda key: env.reset(key))
        self._step = jax.jit(lambda state, action: env.step(state, action))
        state = jax.eval_shape(self._reset, jax.ShapeDtypeStruct((2,), jnp.uint32))
        batch = jax.eval_shape(lambda x: jax.vmap(lambda _: x)(jnp.arange(2)), state)
        self._shapes, self._structure = jax.tree.flatten(state)
        pairs = zip(self._shapes, jax.tree.leaves(batch), strict=True)
        self._shared = [one.shape == many.shape for one, many in pairs]
        self.observation_space = _space_of(state.obs)

    def reset(self, key: PRNGKeyArray) -> tuple[Any, Any, dict[str, Any]]:
        state = self._reset(raw_key(key))
        return self._kept(state), state.obs, {}

    def step(self, state: Any, action: Array, key: PRNGKeyArray) -> tuple[Any, ...]:
        pairs = zip(state, self._shapes, strict=True)
        leaves = [jnp.zeros(like.shape, like.dtype) if x is None else x for x, like in pairs]
        after = self._step(jax.tree.unflatten(self._structure, leaves), action)
        # Not `info["time_out"]`, which Brax's own inverted pendulum sets when the pole falls.
        done, truncated = after.done > 0, after.info["truncation"] > 0
        outcome = after.reward, done & ~truncated, truncated
        return self._kept(after), after.obs, *outcome, dict(after.metrics)

    def _kept(self, state: Any) -> list[Array | None]:
        pairs = zip(jax.tree.leaves(state), self._shared, strict=True)
        return [None if shared else x for x, shared in pairs]


def _space_of(observation: Any) -> gymnasium.Space[Any]:
    if isinstance(observation, Mapping):
        return spaces.Dict({key: _space_of(part) for key, part in observation.items()})
    if observation.dtype == np.uint8:
        return spaces.Box(0, 255, observation.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, observation.shape)
