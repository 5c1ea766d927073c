"""The names of `tensorforce.agents`. Each class equals `Agent.create` with its key."""

from typing import Any, ClassVar

from tropism.compat.tensorforce.agent import Agent
from tropism.compat.tensorforce.submodules import alias
from tropism.utils.errors import TropismError

_BY_EPISODES = ("max_episode_timesteps", "batch_size")
_BY_TIMESTEPS = ("batch_size", "max_episode_timesteps")
_WITH_REPLAY = ("memory", *_BY_TIMESTEPS)
_GENERAL = ("update", "optimizer", "objective", "reward_estimation")


class _KeyedAgent(Agent):
    _key: ClassVar[str]
    _positional: ClassVar[tuple[str, ...]]
    """The arguments that may follow `states` and `actions` by position."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        names = ("states", "actions", *self._positional)
        if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
            raise TropismError(f"{type(self).__name__} takes {names} once, and the rest by name.")
        super().__init__(self._key, {**dict(zip(names, args, strict=False)), **kwargs})


class Recorder(Agent):
    """An agent that acts by calling a function of the states."""

    def __init__(self, fn_act: Any, states: Any, actions: Any, **kwargs: Any) -> None:
        super().__init__(fn_act, {"states": states, "actions": actions, **kwargs})


def _agent_class(name: str, key: str, positional: tuple[str, ...]) -> type[_KeyedAgent]:
    members = {"_key": key, "_positional": positional, "__module__": __name__}
    return type(name, (_KeyedAgent,), members)


ConstantAgent = _agent_class("ConstantAgent", "constant", ("max_episode_timesteps",))
RandomAgent = _agent_class("RandomAgent", "random", ("max_episode_timesteps",))
TensorforceAgent = _agent_class("TensorforceAgent", "tensorforce", _GENERAL)
AdvantageActorCritic = _agent_class("AdvantageActorCritic", "a2c", _BY_TIMESTEPS)
ActorCritic = _agent_class("ActorCritic", "ac", _BY_TIMESTEPS)
DeterministicPolicyGradient = _agent_class("DeterministicPolicyGradient", "dpg", _WITH_REPLAY)
DeepQNetwork = _agent_class("DeepQNetwork", "dqn", _WITH_REPLAY)
DoubleDQN = _agent_class("DoubleDQN", "double_dqn", _WITH_REPLAY)
DuelingDQN = _agent_class("DuelingDQN", "dueling_dqn", _WITH_REPLAY)
ProximalPolicyOptimization = _agent_class("ProximalPolicyOptimization", "ppo", _BY_EPISODES)
TrustRegionPolicyOptimization = _agent_class("TrustRegionPolicyOptimization", "trpo", _BY_EPISODES)
VanillaPolicyGradient = _agent_class("VanillaPolicyGradient", "vpg", _BY_EPISODES)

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

agents: dict[str, type[Agent]] = {kind._key: kind for kind in _KeyedAgent.__subclasses__()}
alias(__name__, "agent", "recorder", *agents)
agents |= {"ddpg": DDPG, "ddqn": DDQN, "default": Tensorforce, "recorder": Recorder}
agents |= {"reinforce": REINFORCE}
