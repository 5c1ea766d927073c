"""From the arguments of a Tensorforce agent to Tropism's settings."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import tropism
from tropism.compat.tensorforce.arguments import Arguments, approximated, refusal, specified
from tropism.compat.tensorforce.specs import Interface
from tropism.compat.tensorforce.translation.networks import network
from tropism.compat.tensorforce.translation.parameters import Units, parameter
from tropism.spaces.space import Space
from tropism.utils.errors import TropismError
from tropism.utils.parsing import read_count

_LONGEST_COLUMN = 1024
"""Room for longer episodes is made when they come, at the cost of compiling again."""
_NORMALIZERS = ("linear", "exponential", "instance", "batch")
_LINEAR = "linear_normalization"
_WRAP = "Do it in the environment. For what lies in earlier states, give the network an rnn"


@dataclasses.dataclass(frozen=True)
class DecayedAdam:
    """Adam on the loss plus `weight` times half the squared weights."""

    weight: float

    def __call__(self, learning_rate: Any) -> Any:
        import optax

        return optax.chain(optax.add_decayed_weights(self.weight), optax.adam(learning_rate))


@dataclasses.dataclass
class Translation:
    algorithm: Any
    batch_episodes: int | None = None
    """If it learns from whole episodes: the latest so many,"""
    update_episodes: float = math.inf
    """after every so many."""
    reward_range: tuple[float, float] = (-math.inf, math.inf)


class Translator:
    """Each method takes the arguments that it is about, and adds to the settings."""

    def __init__(self, given: Arguments, interface: Interface, longest: int | None, lanes: int):
        self._given, self._interface, self._longest, self._lanes = given, interface, longest, lanes
        self._settings: dict[str, Any] = {}
        self._units, self._batch = Units(longest, None, False), 1

    def translate(self, kind: str) -> Translation:
        found, given = AGENTS[kind](self, kind), self._given
        self._carry("discount", 0.99)
        self._states()
        found.reward_range = self._rewards()
        if weight := given.take("l2_regularization", 0.0):
            if not isinstance(weight, int | float):
                raise refusal("an l2_regularization that decays", "Give a number")
            self._settings["optimizer"] = DecayedAdam(weight)
        given.refuse("variable_noise", "Use exploration, or entropy_regularization", 0.0)
        given.refuse("predict_terminal_values", "Give terminal=2 where a value follows", False)
        given.refuse("tracking", "Use tropism.appraise(agent.native, states)")
        return dataclasses.replace(found, algorithm=found.algorithm(**self._settings))

    def _carry(self, theirs: str, default: Any, ours: str | None = None) -> None:
        value = self._given.take(theirs, default)
        self._settings[ours or theirs] = parameter(theirs, value, self._units)

    def _frequency(self, usual: float) -> float:
        """It takes `batch_size` too. A float is a share of that."""
        self._batch = read_count("batch_size", self._given.take("batch_size"))
        given = self._given.take("update_frequency", None) or usual
        if given == "never":
            return math.inf
        if isinstance(given, float) and 0 < given <= 1:
            return max(int(given * self._batch), 1)
        return read_count("update_frequency", given)

    def _timestep_frequency(self, usual: float) -> int:
        if (every := self._frequency(usual)) == math.inf:
            raise refusal("update_frequency='never' here", "Act with independent=True")
        self._units = Units(self._longest, int(every), True)
        return int(every)

    def _network(self, horizon_setting: str, *critics: str) -> None:
        several = len(self._interface.states.fields) > 1
        shape = network(own := self._given.take("network", "auto"), several_states=several)
        self._settings["network"] = tropism.Network(
            **{"activation": "tanh", "layer_norm": False, **shape.fields}
        )
        leaves = Space(self._interface.states.space).leaves
        if shape.flattens and any(leaf.image_axis is not None for leaf in leaves):
            how = "a state that is shaped like an image gets convolutions before these layers"
            approximated("network", f"{how}, unless you specify and pass it flat")
        if shape.horizon is not None:
            self._settings[horizon_setting] = shape.horizon
        for name in critics:
            self._given.approximate(name, "the critic has the policy's shape", own)
            how = "the critic learns with the policy's optimiser, rate and steps"
            self._given.approximate(f"{name}_optimizer", how, 1.0)

    def _stochastic(self, critic: str) -> None:
        self._network("chunk_length", critic)
        self._carry("entropy_regularization", 0.0, "entropy_weight")
        self._given.approximate("exploration", "the policy explores by sampling alone", 0.0)
        self._given.take("memory", None)  # The batch is all that is ever needed of it.
        self._normalized("advantage_processing", "advantages are standardised in each update")
        floats = [x for x in self._interface.actions.fields.values() if x.type == "float"]
        if self._given.take("use_beta_distribution", False) and floats:
            if all(x.space.is_bounded() for x in floats):  # type: ignore[attr-defined]
                self._settings["distribution"] = "beta"
            else:
                approximated("use_beta_distribution", "an action is unbounded, so all are Gaussian")

    def by_episodes(self, kind: str) -> Translation:
        given, every = self._given, self._frequency(1.0)
        if self._longest is None:
            raise TropismError(f"The agent {kind} needs max_episode_timesteps.")
        self._units = Units(self._longest, int(min(every, self._batch)) * self._longest, False)
        length = min(self._longest, _LONGEST_COLUMN)
        self._settings["rollout_steps"] = length
        if kind in ("ppo", "trpo"):
            self._settings["gae_lambda"] = 1.0  # Tensorforce's horizon is the episode.
        algorithm: Any = {"ppo": tropism.PPO, "trpo": tropism.TRPO}.get(kind, tropism.VPG)
        if kind == "trpo":
            self._carry("learning_rate", 0.01, "max_kl")
            given.approximate("linesearch_iterations", "TRPO has a line search of its own", 10)
        else:
            self._carry("learning_rate", 1e-3)
        if kind == "ppo":
            self._carry("likelihood_ratio_clipping", 0.25, "clip_range")
            self._settings["epochs"] = read_count("multi_step", given.take("multi_step", 10))
            self._settings["minibatch_size"] = length * self._batch
        if algorithm is tropism.VPG:
            self._settings |= {"baseline": "baseline" in given, "longest_episode": self._longest}
        else:
            given.approximate("subsampling_fraction", "each step takes the whole batch", 1.0)
        self._stochastic("baseline")
        return Translation(algorithm, self._batch, every)

    def actor_critic(self, kind: str) -> Translation:
        if self._timestep_frequency(1.0) != self._batch:
            approximated("update_frequency", "each batch is learned from once")
        if kind == "ac":
            approximated("The agent ac", "it subtracts the critic's value, as a2c does")
        self._settings["rollout_steps"] = math.ceil(self._batch / self._lanes)
        self._carry("learning_rate", 1e-3)
        horizon = self._given.take("horizon", 1)
        horizon = math.inf if horizon == "episode" else read_count("horizon", horizon)
        self._settings["gae_lambda"] = 1 - 1 / horizon
        if horizon > 1:
            approximated("horizon", f"gae_lambda={1 - 1 / horizon:.3g} looks about as far")
        self._stochastic("critic")
        return Translation(tropism.A2C)

    def _replay(self, usual_frequency: float, *critics: str) -> None:
        given, every = self._given, self._timestep_frequency(usual_frequency)
        self._network("sequence_length", *critics)
        self._carry("learning_rate", 1e-3)
        least = 4 * (every + self._lanes)
        self._settings |= {
            "replay_capacity": max(read_count("memory", given.take("memory")), least),
            "batch_size": self._batch,
            "update_every": every,
            "gradient_steps": 1,
            "warmup_steps": given.take("start_updating", None) or self._batch,
            "n_step": read_count("horizon", given.take("horizon", 1)),
        }
        given.refuse("entropy_regularization", "Use exploration, or tropism.SAC", 0.0)

    def q_learning(self, kind: str) -> Translation:
        self._replay(0.25)
        self._carry("target_update_weight", 1.0, "target_rate")
        self._settings |= {
            "double": kind in ("double_dqn", "ddqn"),
            "dueling": kind == "dueling_dqn",
            "huber": self._given.take("huber_loss", None) or None,
            "target_every": self._given.take("target_sync_frequency", 1),
        }
        if (exploration := self._exploration(None)) is not None:
            self._settings["epsilon"] = parameter("exploration", exploration, self._units)
        return Translation(tropism.DQN)

    def deterministic(self, kind: str) -> Translation:
        self._replay(1.0, "critic")
        self._given.take("use_beta_distribution", True)  # Only its mean acts, within the bounds.
        self._settings["ddpg"], noise = True, self._exploration(0.1)
        boxes: Any = [x.space for x in self._interface.actions.fields.values() if x.type == "float"]
        half = float(np.mean([np.mean(x.high - x.low) / 2 for x in boxes] or [1]))
        if isinstance(noise, Mapping) and noise.get("type") == "ornstein_uhlenbeck":
            spec = Arguments("exploration", noise)
            spec.take("type")
            kept, noise = 1 - spec.take("theta", 0.15), spec.take("sigma", 0.3)
            spec.refuse("mu", "Explore around the policy's action", 0.0)
            spec.refuse("absolute", "Explore around the policy's action", False)
            spec.finish()
            self._settings |= {"noise": "ou", "noise_correlation": kept}
            noise /= math.sqrt(1 - kept**2)
        self._settings["noise_std"] = parameter("exploration", noise, self._units, 1 / half)
        return Translation(tropism.TD3)

    def _exploration(self, usual: float | None) -> Any:
        given = self._given.take("exploration", usual)
        if not isinstance(given, Mapping) or "type" in given:
            return given
        spec, fields = Arguments("exploration", given), self._interface.actions.fields
        by_type = {kind: spec.take(kind, 0.0) for kind in ("bool", "int", "float")}
        first, *others = [spec.take(name, by_type[x.type]) for name, x in fields.items()]
        spec.finish()
        if any(other != first for other in others):
            approximated("exploration", f"that of {next(iter(fields))!r} holds for all actions")
        return first

    def _states(self) -> None:
        given = self._given.take("state_preprocessing", _LINEAR)
        kinds = {kind for kind, _ in _layers(given)}
        for kind in kinds:
            if kind != "clipping" and not _normalizes(kind):
                raise refusal(f"the state_preprocessing {kind!r}", _WRAP)
        running = bool(kinds - {_LINEAR, "clipping"})
        self._settings["normalize_observations"] = running or (bool(kinds) and "bounds")
        if kinds and given != _LINEAR:
            by = "their running mean and variance" if running else "their specified bounds"
            approximated("state_preprocessing", f"all states are scaled by {by}, and then clipped")

    def _rewards(self) -> tuple[float, float]:
        low, high, others = -math.inf, math.inf, []
        for name in ("reward_processing", "reward_preprocessing"):
            for kind, given in _layers(self._given.take(name, None)):
                if kind == "clipping":
                    spec = Arguments(name, given)
                    lower, upper = spec.take("lower", None), spec.take("upper", None)
                    low = low if lower is None else max(low, lower)
                    high = high if upper is None else min(high, upper)
                    spec.finish()
                else:
                    others.append(kind)
        how = "the critic works in units of the returns that it sees"
        _require_normalizers("reward_processing", others, how)
        self._normalized("return_processing", how)
        return low, high

    def _normalized(self, name: str, how: str) -> None:
        _require_normalizers(name, [kind for kind, _ in _layers(self._given.take(name, None))], how)


def _normalizes(kind: Any) -> bool:
    return kind in [f"{name}_normalization" for name in _NORMALIZERS]


def _require_normalizers(name: str, kinds: list[Any], how: str) -> None:
    for kind in kinds:
        if not _normalizes(kind):
            raise refusal(f"the {name} {kind!r}", _WRAP)
    if kinds:
        approximated(name, how)


def _layers(given: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Of one layer, a list of them, or a dict of those by the name or type of a state."""
    if isinstance(given, Mapping) and "type" not in given:
        given = list(given.values())
    if isinstance(given, list | tuple):
        for inner in given:
            yield from _layers(inner)
    elif given is not None:
        yield specified(given, "type", {})


AGENTS: dict[str, Callable[[Translator, str], Translation]] = {
    **dict.fromkeys(["ppo", "trpo", "vpg", "reinforce"], Translator.by_episodes),
    **dict.fromkeys(["ac", "a2c"], Translator.actor_critic),
    **dict.fromkeys(["dqn", "double_dqn", "ddqn", "dueling_dqn"], Translator.q_learning),
    **dict.fromkeys(["dpg", "ddpg"], Translator.deterministic),
}


def as_source(settings: Any, default: Any = None) -> str:
    """Python that makes these settings in the place of `default`, naming only what it must."""
    if not dataclasses.is_dataclass(settings):
        return repr(settings)
    if isinstance(settings, DecayedAdam):
        return (
            f"lambda rate: optax.chain(optax.add_decayed_weights({settings.weight}), "
            "optax.adam(rate))"
        )
    changed = [
        f"{field.name}={as_source(value, field.default)}"
        for field in dataclasses.fields(settings)
        if (value := getattr(settings, field.name)) != field.default
        or value != getattr(default, field.name, value)
    ]
    return f"tropism.{type(settings).__name__}({', '.join(changed)})"
