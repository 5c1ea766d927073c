"""Translates the arguments of a Tensorforce agent into Tropism's settings."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import tropism
from tropism.compat.tensorforce.arguments import (
    Arguments,
    read_spec,
    unsupported_error,
    warn_inexact,
)
from tropism.compat.tensorforce.specs import Interface
from tropism.compat.tensorforce.translation.networks import translate_network
from tropism.compat.tensorforce.translation.parameters import Units, translate_parameter
from tropism.spaces.space import Space
from tropism.utils.errors import TropismError
from tropism.utils.parsing import read_count

_MAX_ROLLOUT_STEPS = 1024
"""The initial cap on `rollout_steps`. A longer episode enlarges the buffers, and recompiles."""
_NORMALIZERS = ("linear", "exponential", "instance", "batch")
_LINEAR = "linear_normalization"
_USE_WRAPPER = "Do it in the environment. To use earlier states, give the network an rnn"


@dataclasses.dataclass(frozen=True)
class DecayedAdam:
    """Adam on the loss plus `weight` times half the squared weights."""

    weight: float

    def __call__(self, learning_rate: Any) -> Any:
        import optax

        return optax.chain(optax.add_decayed_weights(self.weight), optax.adam(learning_rate))


@dataclasses.dataclass
class Translation:
    """Native settings, and the parts of a Tensorforce agent that they cannot express."""

    algorithm: Any
    batch_episodes: int | None = None
    """The number of latest episodes in a batch, if the agent learns from whole episodes."""
    update_episodes: float = math.inf
    """The number of episodes between updates."""
    reward_range: tuple[float, float] = (-math.inf, math.inf)


class Translator:
    """Builds a `Translation`. Each method consumes some arguments and adds to the settings."""

    def __init__(self, spec: Arguments, interface: Interface, time_limit: int | None, envs: int):
        self._spec, self._interface = spec, interface
        self._time_limit, self._num_envs = time_limit, envs
        self._settings: dict[str, Any] = {}
        self._units, self._batch = Units(time_limit, None, False), 1

    def translate(self, kind: str) -> Translation:
        result, spec = AGENTS[kind](self, kind), self._spec
        self._set_from("discount", 0.99)
        self._read_state_preprocessing()
        result.reward_range = self._read_reward_processing()
        if weight := spec.take("l2_regularization", 0.0):
            if not isinstance(weight, int | float):
                raise unsupported_error("an l2_regularization that decays", "Give a number")
            self._settings["optimizer"] = DecayedAdam(weight)
        spec.refuse("variable_noise", "Use exploration, or entropy_regularization", 0.0)
        spec.refuse("predict_terminal_values", "Give terminal=2 where a value follows", False)
        spec.refuse("tracking", "Use tropism.appraise(agent.native, states)")
        return dataclasses.replace(result, algorithm=result.algorithm(**self._settings))

    def _set_from(self, name: str, default: Any, native_name: str | None = None) -> None:
        value = self._spec.take(name, default)
        self._settings[native_name or name] = translate_parameter(name, value, self._units)

    def _read_frequency(self, default: float) -> float:
        """Read `batch_size`, and return `update_frequency`. A float is a fraction of the batch."""
        self._batch = read_count("batch_size", self._spec.take("batch_size"))
        value = self._spec.take("update_frequency", None) or default
        if value == "never":
            return math.inf
        if isinstance(value, float) and 0 < value <= 1:
            return max(int(value * self._batch), 1)
        return read_count("update_frequency", value)

    def _read_step_frequency(self, default: float) -> int:
        if (every := self._read_frequency(default)) == math.inf:
            raise unsupported_error("update_frequency='never' here", "Act with independent=True")
        self._units = Units(self._time_limit, int(every), True)
        return int(every)

    def _read_network(self, horizon_setting: str, *critics: str) -> None:
        several = len(self._interface.states.fields) > 1
        source = self._spec.take("network", "auto")
        network = translate_network(source, several_states=several)
        same_critic = {"critic_hidden": None, "critic_layer_norm": False, "critic_action_gain": 1}
        fields = {"activation": "tanh", "layer_norm": False, **same_critic, **network.fields}
        self._settings["network"] = tropism.Network(**fields)
        leaves = Space(self._interface.states.space).leaves
        if network.flattens and any(leaf.image_axis is not None for leaf in leaves):
            how = "a state that is shaped like an image gets convolutions before these layers"
            warn_inexact("network", f"{how}, unless you specify and pass it flat")
        if network.horizon is not None:
            self._settings[horizon_setting] = network.horizon
        for name in critics:
            self._spec.approximate(name, "the critic has the policy's shape", source)
            how = "the critic learns with the policy's optimiser, rate and steps"
            self._spec.approximate(f"{name}_optimizer", how, 1.0)

    def _read_on_policy(self, critic: str) -> None:
        self._read_network("chunk_length", critic)
        self._set_from("entropy_regularization", 0.0, "entropy_weight")
        self._spec.approximate("exploration", "the policy explores by sampling alone", 0.0)
        self._spec.take("memory", None)  # Only the latest batch is ever needed.
        self._read_normalizers("advantage_processing", "advantages are standardised in each update")
        floats = [x for x in self._interface.actions.fields.values() if x.type == "float"]
        if self._spec.take("use_beta_distribution", False) and floats:
            if all(x.space.is_bounded() for x in floats):  # type: ignore[attr-defined]
                self._settings["distribution"] = "beta"
            else:
                warn_inexact("use_beta_distribution", "an action is unbounded, so all are Gaussian")

    def policy_gradient(self, kind: str) -> Translation:
        spec, every = self._spec, self._read_frequency(1.0)
        if self._time_limit is None:
            raise TropismError(f"The agent {kind} needs max_episode_timesteps.")
        steps_per_update = int(min(every, self._batch)) * self._time_limit
        self._units = Units(self._time_limit, steps_per_update, False)
        length = min(self._time_limit, _MAX_ROLLOUT_STEPS)
        self._settings["rollout_steps"] = length
        if kind in ("ppo", "trpo"):
            self._settings["gae_lambda"] = 1.0  # Tensorforce's horizon is the episode.
        algorithm: Any = {"ppo": tropism.PPO, "trpo": tropism.TRPO}.get(kind, tropism.VPG)
        if kind == "trpo":
            self._set_from("learning_rate", 0.01, "max_kl")
            spec.approximate("linesearch_iterations", "TRPO has a line search of its own", 10)
        else:
            self._set_from("learning_rate", 1e-3)
        if kind == "ppo":
            self._set_from("likelihood_ratio_clipping", 0.25, "clip_range")
            self._settings["epochs"] = read_count("multi_step", spec.take("multi_step", 10))
            self._settings["minibatch_size"] = length * self._batch
        if algorithm is tropism.VPG:
            self._settings |= {"baseline": "baseline" in spec, "longest_episode": self._time_limit}
        else:
            spec.approximate("subsampling_fraction", "each step takes the whole batch", 1.0)
        self._read_on_policy("baseline")
        return Translation(algorithm, self._batch, every)

    def actor_critic(self, kind: str) -> Translation:
        if self._read_step_frequency(1.0) != self._batch:
            warn_inexact("update_frequency", "each batch is learned from once")
        if kind == "ac":
            warn_inexact("The agent ac", "it subtracts the critic's value, as a2c does")
        self._settings["rollout_steps"] = math.ceil(self._batch / self._num_envs)
        self._set_from("learning_rate", 1e-3)
        horizon = self._spec.take("horizon", 1)
        horizon = math.inf if horizon == "episode" else read_count("horizon", horizon)
        self._settings["gae_lambda"] = 1 - 1 / horizon
        if horizon > 1:
            warn_inexact("horizon", f"gae_lambda={1 - 1 / horizon:.3g} is about equivalent")
        self._read_on_policy("critic")
        return Translation(tropism.A2C)

    def _read_off_policy(self, default_frequency: float, *critics: str) -> None:
        spec, every = self._spec, self._read_step_frequency(default_frequency)
        self._read_network("sequence_length", *critics)
        self._set_from("learning_rate", 1e-3)
        minimum = 4 * (every + self._num_envs)
        self._settings |= {
            "replay_capacity": max(read_count("memory", spec.take("memory")), minimum),
            "batch_size": self._batch,
            "update_every": every,
            "gradient_steps": 1,
            "warmup_steps": spec.take("start_updating", None) or self._batch,
            "n_step": read_count("horizon", spec.take("horizon", 1)),
        }
        spec.refuse("entropy_regularization", "Use exploration, or tropism.SAC", 0.0)

    def q_learning(self, kind: str) -> Translation:
        self._read_off_policy(0.25)
        self._set_from("target_update_weight", 1.0, "target_rate")
        self._settings |= {
            "double": kind in ("double_dqn", "ddqn"),
            "dueling": kind == "dueling_dqn",
            "huber": self._spec.take("huber_loss", None) or None,
            "target_every": self._spec.take("target_sync_frequency", 1),
        }
        if (exploration := self._read_exploration(None)) is not None:
            self._settings["epsilon"] = translate_parameter("exploration", exploration, self._units)
        return Translation(tropism.DQN)

    def ddpg(self, kind: str) -> Translation:
        self._read_off_policy(1.0, "critic")
        self._spec.take("use_beta_distribution", True)  # Only its mean is used, within the bounds.
        self._settings["ddpg"], noise = True, self._read_exploration(0.1)
        boxes: Any = [x.space for x in self._interface.actions.fields.values() if x.type == "float"]
        half_range = float(np.mean([np.mean(x.high - x.low) / 2 for x in boxes] or [1]))
        if isinstance(noise, Mapping) and noise.get("type") == "ornstein_uhlenbeck":
            spec = Arguments("exploration", noise)
            spec.take("type")
            decay, noise = 1 - spec.take("theta", 0.15), spec.take("sigma", 0.3)
            spec.refuse("mu", "Explore around the policy's action", 0.0)
            spec.refuse("absolute", "Explore around the policy's action", False)
            spec.finish()
            self._settings |= {"noise": "ou", "noise_correlation": decay}
            noise /= math.sqrt(1 - decay**2)
        noise_std = translate_parameter("exploration", noise, self._units, 1 / half_range)
        self._settings["noise_std"] = noise_std
        return Translation(tropism.TD3)

    def _read_exploration(self, default: float | None) -> Any:
        value = self._spec.take("exploration", default)
        if not isinstance(value, Mapping) or "type" in value:
            return value
        spec, fields = Arguments("exploration", value), self._interface.actions.fields
        by_type = {kind: spec.take(kind, 0.0) for kind in ("bool", "int", "float")}
        first, *others = [spec.take(name, by_type[x.type]) for name, x in fields.items()]
        spec.finish()
        if any(other != first for other in others):
            warn_inexact("exploration", f"that of {next(iter(fields))!r} applies to all actions")
        return first

    def _read_state_preprocessing(self) -> None:
        layers = self._spec.take("state_preprocessing", _LINEAR)
        kinds = {kind for kind, _ in _layers(layers)}
        for kind in kinds:
            if kind != "clipping" and not _is_normalizer(kind):
                raise unsupported_error(f"the state_preprocessing {kind!r}", _USE_WRAPPER)
        running = bool(kinds - {_LINEAR, "clipping"})
        self._settings["normalize_observations"] = running or (bool(kinds) and "bounds")
        if kinds and layers != _LINEAR:
            by = "their running mean and variance" if running else "their specified bounds"
            warn_inexact("state_preprocessing", f"all states are scaled by {by}, and then clipped")

    def _read_reward_processing(self) -> tuple[float, float]:
        low, high, others = -math.inf, math.inf, []
        for name in ("reward_processing", "reward_preprocessing"):
            for kind, arguments in _layers(self._spec.take(name, None)):
                if kind == "clipping":
                    spec = Arguments(name, arguments)
                    lower, upper = spec.take("lower", None), spec.take("upper", None)
                    low = low if lower is None else max(low, lower)
                    high = high if upper is None else min(high, upper)
                    spec.finish()
                else:
                    others.append(kind)
        how = "the critic works in units of the observed returns"
        _require_normalizers("reward_processing", others, how)
        self._read_normalizers("return_processing", how)
        return low, high

    def _read_normalizers(self, name: str, how: str) -> None:
        _require_normalizers(name, [kind for kind, _ in _layers(self._spec.take(name, None))], how)


def _is_normalizer(kind: Any) -> bool:
    return kind in [f"{name}_normalization" for name in _NORMALIZERS]


def _require_normalizers(name: str, kinds: list[Any], how: str) -> None:
    for kind in kinds:
        if not _is_normalizer(kind):
            raise unsupported_error(f"the {name} {kind!r}", _USE_WRAPPER)
    if kinds:
        warn_inexact(name, how)


def _layers(spec: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each layer's kind and arguments, from a layer, a list, or a dict of them by state."""
    if isinstance(spec, Mapping) and "type" not in spec:
        spec = list(spec.values())
    if isinstance(spec, list | tuple):
        for inner in spec:
            yield from _layers(inner)
    elif spec is not None:
        yield read_spec(spec, "type", {})


AGENTS: dict[str, Callable[[Translator, str], Translation]] = {
    **dict.fromkeys(["ppo", "trpo", "vpg", "reinforce"], Translator.policy_gradient),
    **dict.fromkeys(["ac", "a2c"], Translator.actor_critic),
    **dict.fromkeys(["dqn", "double_dqn", "ddqn", "dueling_dqn"], Translator.q_learning),
    **dict.fromkeys(["dpg", "ddpg"], Translator.ddpg),
}


def as_source(settings: Any, default: Any = None) -> str:
    """Return Python source for settings that replace `default`, omitting unchanged fields."""
    if not dataclasses.is_dataclass(settings):
        return repr(settings)
    if isinstance(settings, DecayedAdam):
        decay = f"optax.add_decayed_weights({settings.weight})"
        return f"lambda rate: optax.chain({decay}, optax.adam(rate))"
    changed = [
        f"{field.name}={as_source(value, field.default)}"
        for field in dataclasses.fields(settings)
        if (value := getattr(settings, field.name)) != field.default
        or value != getattr(default, field.name, value)
    ]
    return f"tropism.{type(settings).__name__}({', '.join(changed)})"
