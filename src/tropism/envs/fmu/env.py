"""The Gymnasium environment that steps an FMU."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import gymnasium
import numpy as np

from tropism.envs import metadata
from tropism.envs.fmu.instance import Instance, SolverFailure, diverted_output
from tropism.envs.fmu.model import Variable
from tropism.envs.fmu.task import TIME, Range, Settings, Task, flattened
from tropism.utils.errors import TropismError, warn

FAILED = "solver_failed"
_MOST_FAILURES_AT_ONCE = 100


class Variables(Mapping[str, Any]):
    """The present values of an FMU's variables by name, each read when it is asked for."""

    def __init__(self, task: Task, instance: Instance, rng: np.random.Generator) -> None:
        self._task, self.instance, self.np_random = task, instance, rng
        self.time = task.start_time

    def __getitem__(self, name: str) -> Any:
        if name == TIME:
            return self.time
        return self.instance.get(self._task.model.find(name, "A function of the variables"))

    def __contains__(self, name: object) -> bool:
        return name == TIME or name in self._task.model.variables

    def __iter__(self) -> Iterator[str]:
        return iter({TIME: None} | self._task.model.variables)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class FmuEnv(gymnasium.Env[dict[str, Any], dict[str, Any]]):
    """The result of `from_fmu`. Calling it with parameters gives a copy that has them."""

    def __init__(self, task: Task, parameters: Mapping[str, Any]) -> None:
        self._task, self._given = task, dict(parameters)
        self._parameters = task.parameters | task.read_parameters(self._given)
        driven = {*task.actions, *task.inputs}
        if twice := [x.name for x in self._parameters if x in driven]:
            raise TropismError(f"{twice[0]} changes at each step, so it cannot be given one value.")
        self.observation_space, self.action_space = task.observation_space, task.action_space
        named = {"observation": task.observations, "action": task.actions}
        units = {f"{role}.{x.name}": x.unit for role in named for x in named[role] if x.unit}
        self.metadata = {
            "render_modes": [],
            metadata.UNITS: units,
            metadata.SEED_EVERY_RESET: True,
            metadata.ONE_PER_PROCESS: task.model.interface.canBeInstantiatedOnlyOncePerProcess,
        }
        self.version = f"{task.model.path.name}, SHA-256 {task.model.sha256}"
        self._variables: Variables | None = None

    def __call__(self, /, **parameters: Any) -> Self:
        if parameters.pop("render_mode", None):
            raise TropismError("An FMU has no picture to render. `report` plots its episodes.")
        return type(self)(self._task, self._given | dict(flattened(parameters)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle what makes the environment. The hash makes another FMU count as another task."""
        return _restore, (self._task.settings, self._given, self._task.model.sha256)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._start_values = {
            variable: x.draw(self.np_random) if isinstance(x, Range) else x
            for variable, x in self._parameters.items()
        }
        self._steps, self._lowest_reward = 0, 0.0
        try:
            variables = self._start(self._start_values)
            with variables.instance.reporting_failures():
                self._observation = self._observe(variables)
        except SolverFailure as failure:
            self.close()
            given = {x.name: value for x, value in self._start_values.items()}
            with_values = f" with {given}" if given else ""
            name = self._task.model.path.name
            raise TropismError(f"{name} cannot be initialised{with_values}: {failure}") from None
        return self._observation, {}

    def _start(self, values: Mapping[Variable, Any]) -> Variables:
        self.close()
        with diverted_output(self._task.model):
            instance = Instance(self._task.model)
            self._variables = variables = Variables(self._task, instance, self.np_random)
            with instance.reporting_failures(), instance.initializing(values, variables.time):
                self._set_inputs(variables)
        return variables

    def _set_inputs(self, variables: Variables) -> None:
        for variable, signal in self._task.inputs.items():
            variables.instance.set(variable, signal(variables))

    def _observe(self, variables: Variables) -> dict[str, Any]:
        return {x.name: np.asarray(variables[x.name])[()] for x in self._task.observations}

    def step(self, action: Mapping[str, Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        task, variables = self._task, self._variables
        if variables is None:
            raise TropismError("No episode is running. Call reset first.")
        instance = variables.instance
        try:
            with instance.reporting_failures():
                for variable in task.actions:
                    instance.set(variable, action[variable.name])
                ended = instance.step(variables.time, task.step_size)
                variables.time = task.start_time + (self._steps + 1) * task.step_size
                reward, info = self._score(variables)
                terminated = ended or bool(task.terminated(variables))
                if not terminated:
                    self._set_inputs(variables)
                self._observation = self._observe(variables)
        except SolverFailure as failure:
            return self._cut(failure, variables.time)
        self._steps += 1
        self._last_info, self._lowest_reward = info, min(self._lowest_reward, reward)
        task.model.failures_at_once = 0
        truncated = self._steps >= task.horizon
        if terminated or truncated:
            self.close()
        return self._observation, reward, terminated, truncated, {**info, FAILED: False}

    def _score(self, variables: Variables) -> tuple[Any, dict[str, Any]]:
        info = {name: formula(variables) for name, formula in self._task.info.items()}
        return self._task.reward(variables), info

    def _cut(self, failure: SolverFailure, time: float) -> tuple[Any, float, bool, bool, Any]:
        """Truncate the episode, and charge the steps that are left, so that failing never pays."""
        model, left = self._task.model, self._task.horizon - self._steps
        cause = f"The solver of {model.path.name} failed at time {time:g}: {failure}"
        if not self._steps:  # There is no reward yet, so that of the first state stands in.
            model.failures_at_once += 1
            if model.failures_at_once >= _MOST_FAILURES_AT_ONCE:
                raise TropismError(
                    f"{cause} No first step has succeeded in {_MOST_FAILURES_AT_ONCE} episodes. "
                    "Lower step_size, or narrow the bounds of the actions."
                )
            reward, self._last_info = self._score(self._start(self._start_values))
            self._lowest_reward = min(reward, 0.0)
        self.close()
        if not model.warned:
            model.warned = True
            warn(
                f"{cause} Such an episode is cut short, and charged its lowest reward for each "
                f"step that was left. The metric info/{FAILED} shows how often that happens."
            )
        info = {**self._last_info, FAILED: True}
        return self._observation, left * self._lowest_reward, False, True, info

    def close(self) -> None:
        if self._variables is not None:
            self._variables.instance.close()
            self._variables = None


def _restore(settings: Settings, parameters: Mapping[str, Any], sha256: str) -> FmuEnv:
    task = Task(settings)
    if task.model.sha256 != sha256:
        raise TropismError(f"{settings.path} has changed since the environment was made.")
    return FmuEnv(task, parameters)
