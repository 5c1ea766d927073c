"""The names of `tensorforce.environments`. Unsupported adapters raise when they are created."""

from typing import Any

from tropism.compat.tensorforce.arguments import unsupported_error
from tropism.compat.tensorforce.environment import (
    ADAPTERS,
    SOCKETS,
    CartPole,
    Environment,
    FromGymnasium,
    RemoteEnvironment,
)
from tropism.compat.tensorforce.submodules import alias


class OpenAIGym(FromGymnasium):
    """A Gymnasium environment that enforces its time limit without `Environment.create`."""

    def reset(self, num_parallel: int | None = None) -> Any:
        self.timestep = 0
        return super().reset()

    def execute(self, actions: Any) -> Any:
        states, terminal, reward = super().execute(actions)
        self.timestep += 1
        if not terminal and self.timestep == self.max_episode_timesteps():
            terminal = 2
        return states, terminal, reward


class MultiprocessingEnvironment(RemoteEnvironment):
    def __init__(self, environment: Any, blocking: bool = False, **kwargs: Any) -> None:
        super().__init__(environment, **kwargs)


def _unsupported(name: str, instead: str = ADAPTERS) -> type[Environment]:
    def refuse(self: Environment, *args: Any, **kwargs: Any) -> None:
        raise unsupported_error(name, instead)

    return type(name, (Environment,), {"__init__": refuse, "__module__": __name__})


ArcadeLearningEnvironment = _unsupported("ArcadeLearningEnvironment")
CARLAEnvironment = _unsupported("CARLAEnvironment")
OpenAIRetro = _unsupported("OpenAIRetro")
OpenSim = _unsupported("OpenSim")
PyGameLearningEnvironment = _unsupported("PyGameLearningEnvironment")
SocketEnvironment = _unsupported("SocketEnvironment", SOCKETS)
ViZDoom = _unsupported("ViZDoom")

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
