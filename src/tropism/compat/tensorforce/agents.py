"""The names of `tensorforce.agents`. Each class makes what `Agent.create` makes of its key."""

from typing import Any, ClassVar

from tropism.compat.tensorforce.agent import Agent
from tropism.compat.tensorforce.submodules import alias
from tropism.utils.errors import TropismError

_BY_EPISODES = ("max_episode_timesteps", "batch_size")
_BY_TIMESTEPS = ("batch_size", "max_episode_timesteps")
_WITH_MEMORY = ("memory", *_BY_TIMESTEPS)


class _OfOneKind(Agent):
    _key: ClassVar[str]
    _positional: ClassVar[tuple[str, ...]] = ("max_episode_timesteps",)
    """The arguments that may follow `states` and `actions` without their names."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        names = ("states", "actions", *self._positional)
        if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
            raise TropismError(f"{type(self).__name__} takes {names} once, and the rest by name.")
        super().__init__(self._key, {**dict(zip(names, args, strict=False)), **kwargs})


class Recorder(Agent):
    """An agent that acts by a function of the states."""

    def __init__(self, fn_act: Any, states: Any, actions: Any, **kwargs: Any) -> None:
        super().__init__(fn_act, {"states": states, "actions": actions, **kwargs})


class ConstantAgent(_OfOneKind):
    _key = "constant"


class RandomAgent(_OfOneKind):
    _key = "random"


class TensorforceAgent(_OfOneKind):
    _key, _positional = "tensorforce", ("update", "optimizer", "objective", "reward_estimation")


class AdvantageActorCritic(_OfOneKind):
    _key, _positional = "a2c", _BY_TIMESTEPS


class ActorCritic(_OfOneKind):
    _key, _positional = "ac", _BY_TIMESTEPS


class DeterministicPolicyGradient(_OfOneKind):
    _key, _positional = "dpg", _WITH_MEMORY


class DeepQNetwork(_OfOneKind):
    _key, _positional = "dqn", _WITH_MEMORY


class DoubleDQN(_OfOneKind):
    _key, _positional = "double_dqn", _WITH_MEMORY


class DuelingDQN(_OfOneKind):
    _key, _positional = "dueling_dqn", _WITH_MEMORY


class ProximalPolicyOptimization(_OfOneKind):
    _key, _positional = "ppo", _BY_EPISODES


class TrustRegionPolicyOptimization(_OfOneKind):
    _key, _positional = "trpo", _BY_EPISODES


class VanillaPolicyGradient(_OfOneKind):
    _key, _positional = "vpg", _BY_EPISODES


A2C = A2CAgent = AdvantageActorCritic
AC = ACAgent = ActorCritic
Constant = ConstantAgent
DDPG = DPG = DPGAgent = DeterministicPolicyGradient
DDQN = DoubleDQNAgent = DoubleDQN
DQN = DQNAgent = DeepQNetwork
DuelingDQNAgent = DuelingDQN
PPO = PPOAgent = ProximalPolicyOptimization
Random = RandomAgent
REINFORCE = VPG = VPGAgent = VanillaPolicyGradient
Tensorforce = TensorforceAgent
TRPO = TRPOAgent = TrustRegionPolicyOptimization

agents: dict[str, type[Agent]] = {kind._key: kind for kind in _OfOneKind.__subclasses__()}
alias(__name__, "agent", "recorder", *agents)
agents |= {"ddpg": DDPG, "ddqn": DDQN, "default": Tensorforce, "recorder": Recorder}
agents |= {"reinforce": REINFORCE}
