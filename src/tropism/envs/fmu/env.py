"""The Gymnasium environment that steps an FMU."""

import contextlib
import dataclasses
import numbers
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Self

import gymnasium
import numpy as np

from tropism.envs import metadata
from tropism.envs.fmu.instance import Instance, SolverFailure
from tropism.envs.fmu.model import Variable
from tropism.envs.fmu.task import TIME, Range, Settings, Task, flattened
from tropism.spaces.actions import ActionSpace
from tropism.spaces.validation import as_scalar
from tropism.utils.errors import TropismError, warn

_MOST_FAILURES_AT_ONCE = 100
_REFERENCE_SHARES = (1.0, 0.3, 0.1, 0.0)
"""The reference episodes act at random within these shares of the bounds, and lastly not at all."""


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


@dataclasses.dataclass
class _Steps:
    """What some steps have given."""

    count: int = 0
    lowest: float = 0.0
    """The lowest reward, or 0 if that is lower."""
    sums: dict[str, float] = dataclasses.field(default_factory=lambda: defaultdict(float))
    """The sum of each number in `info`."""

    def add(self, reward: float, info: Mapping[str, Any]) -> None:
        self.count, self.lowest = self.count + 1, min(self.lowest, reward)
        for name, value in info.items():
            self.sums[name] += float(value) if isinstance(value, numbers.Real) else 0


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
        self.version = f"{task.model.path.name}, SHA-256 {task.model.sha256}, "
        self.version += task.settings.describe()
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
        values = {
            variable: x.draw(self.np_random) if isinstance(x, Range) else x
            for variable, x in self._parameters.items()
        }
        self._taken = _Steps()
        try:
            variables = self._start(values)
            with variables.instance.reporting_failures():
                self._observation = self._observe(variables)
        except SolverFailure as failure:
            self.close()
            given = {x.name: value for x, value in values.items()}
            with_values = f" with {given}" if given else ""
            name = self._task.model.path.name
            raise TropismError(f"{name} cannot be initialised{with_values}: {failure}") from None
        return self._observation, {}

    def _start(self, values: Mapping[Variable, Any]) -> Variables:
        self.close()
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
        try:
            reward, terminated, truncated, info = self._advance(
                {x: action[x.name] for x in self._task.actions}
            )
        except SolverFailure as failure:
            self.close()
            self._report(failure)
            reward, info = self._charge()
            return self._observation, reward, False, True, {**info, metadata.SOLVER_FAILED: True}
        self._task.model.failures_at_once = 0
        return (
            self._observation,
            reward,
            terminated,
            truncated,
            {**info, metadata.SOLVER_FAILED: False},
        )

    def _advance(self, inputs: Mapping[Variable, Any]) -> tuple[float, bool, bool, dict[str, Any]]:
        task, variables = self._task, self._variables
        if variables is None:
            raise TropismError("No episode is running. Call reset first.")
        with (instance := variables.instance).reporting_failures():
            for variable, value in inputs.items():
                instance.set(variable, value)
            ended = instance.step(variables.time, task.step_size)
            variables.time = task.start_time + (self._taken.count + 1) * task.step_size
            reward = float(as_scalar("reward", task.reward(variables), np))
            info = {name: formula(variables) for name, formula in task.info.items()}
            terminated = ended or bool(task.terminated(variables))
            if not terminated:
                self._set_inputs(variables)
            self._observation = self._observe(variables)
        self._taken.add(reward, info)
        truncated = self._taken.count >= task.horizon
        if terminated or truncated:
            self.close()
        return reward, terminated, truncated, info

    def _report(self, failure: SolverFailure) -> None:
        task, model = self._task, self._task.model
        time = task.start_time + self._taken.count * task.step_size
        cause = f"The solver of {model.path.name} failed at time {time:g}: {failure}"
        model.failures_at_once += not self._taken.count
        if model.failures_at_once >= _MOST_FAILURES_AT_ONCE:
            model.failures_at_once = 0
            raise TropismError(
                f"{cause} No first step has succeeded in {_MOST_FAILURES_AT_ONCE} episodes. "
                "Narrow the bounds of the actions, or lower step_size or failure_reward."
            )
        if not model.warned:
            model.warned = True
            warn(
                f"{cause} Such an episode is cut short, and gets failure_reward for each step that "
                f"was left. The metric info/{metadata.SOLVER_FAILED} shows how often that happens."
            )

    def _charge(self) -> tuple[float, dict[str, float]]:
        """Return the reward and the costs for the steps that are left, so that none are saved."""
        task, taken = self._task, self._taken
        reference = task.reference = task.reference or _reference_steps(task)
        left, rate = task.horizon - taken.count, min(taken.lowest, reference.lowest)
        rate = rate if task.failure_reward is None else task.failure_reward
        usual = taken if taken.count else reference
        means = {name: usual.sums[name] / max(usual.count, 1) for name in task.info}
        return left * rate, {name: left * mean for name, mean in means.items()}

    def close(self) -> None:
        if self._variables is not None:
            self._variables.instance.close()
            self._variables = None


def _reference_steps(task: Task) -> _Steps:
    """Find how bad a step can be, from episodes that are the same in every run and process.

    An episode's own rewards do not show it, if the plant starts on its setpoint and fails at once.
    """
    env, steps, actions = FmuEnv(task, {}), _Steps(), ActionSpace(task.action_space)
    rng, legal = np.random.default_rng(0), np.ones(actions.mask_size, bool)
    for seed, share in enumerate(_REFERENCE_SHARES):
        with contextlib.suppress(SolverFailure, TropismError), contextlib.closing(env):
            env.reset(seed=seed)
            while env._variables is not None:
                vector = np.concatenate(
                    [x.random_action(legal[: x.mask_size], rng) for x in actions.leaves]
                )
                vector = np.where(actions.continuous, share * vector, vector)
                (action,) = actions.write(vector[None], scaled=True)
                reward, *_, info = env._advance({x: action[x.name] for x in task.actions if share})
                steps.add(reward, info)
    return steps


def _restore(settings: Settings, parameters: Mapping[str, Any], sha256: str) -> FmuEnv:
    task = Task(settings)
    if task.model.sha256 != sha256:
        raise TropismError(f"{settings.path} has changed since the environment was made.")
    return FmuEnv(task, parameters)
