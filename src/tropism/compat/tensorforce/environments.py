"""The names of `tensorforce.environments`. Those that are not translated refuse to be made."""

from typing import Any

from tropism.compat.tensorforce.arguments import refusal
from tropism.compat.tensorforce.environment import ADAPTERS, SOCKETS, Environment
from tropism.compat.tensorforce.envs.cartpole import CartPole
from tropism.compat.tensorforce.envs.gym_bridge import FromGymnasium
from tropism.compat.tensorforce.envs.remote import InAProcess
from tropism.compat.tensorforce.submodules import alias


class OpenAIGym(FromGymnasium):
    """It keeps its own time limit, so it needs no `Environment.create`."""

    def reset(self, num_parallel: int | None = None) -> Any:
        self.timestep = 0
        return super().reset()

    def execute(self, actions: Any) -> Any:
        states, terminal, reward = super().execute(actions)
        self.timestep += 1
        if not terminal and self.timestep == self.max_episode_timesteps():
            terminal = 2
        return states, terminal, reward


class MultiprocessingEnvironment(InAProcess):
    def __init__(self, environment: Any, blocking: bool = False, **kwargs: Any) -> None:
        super().__init__(environment, **kwargs)


RemoteEnvironment = InAProcess


def _refused(name: str, instead: str = ADAPTERS) -> type[Environment]:
    def refuse(self: Environment, *args: Any, **kwargs: Any) -> None:
        raise refusal(name, instead)

    return type(name, (Environment,), {"__init__": refuse, "__module__": __name__})


ArcadeLearningEnvironment = _refused("ArcadeLearningEnvironment")
CARLAEnvironment = _refused("CARLAEnvironment")
OpenAIRetro = _refused("OpenAIRetro")
OpenSim = _refused("OpenSim")
PyGameLearningEnvironment = _refused("PyGameLearningEnvironment")
SocketEnvironment = _refused("SocketEnvironment", SOCKETS)
ViZDoom = _refused("ViZDoom")

environments: dict[str, type[Environment]] = {
    **dict.fromkeys(["default", "gym", "openai_gym"], OpenAIGym),
    **dict.fromkeys(["ale", "arcade_learning_environment"], ArcadeLearningEnvironment),
    **dict.fromkeys(["carla", "carla_environment"], CARLAEnvironment),
    **dict.fromkeys(["retro", "openai_retro"], OpenAIRetro),
    **dict.fromkeys(["osim", "open_sim"], OpenSim),
    **dict.fromkeys(["ple", "pygame_learning_environment"], PyGameLearningEnvironment),
    "custom_cartpole": CartPole,
    "vizdoom": ViZDoom,
}

alias(__name__, "environment", "cartpole", "openai_gym", "openai_retro", "open_sim", "vizdoom")
alias(__name__, "multiprocessing_environment", "socket_environment", "carla_environment")
alias(__name__, "arcade_learning_environment", "pygame_learning_environment")
