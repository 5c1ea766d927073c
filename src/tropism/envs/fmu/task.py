"""What a user asks of an FMU: its actions, observations and reward, checked against its model."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from tropism.envs.fmu import expressions
from tropism.envs.fmu.expressions import Formula
from tropism.envs.fmu.model import Model, Variable, load
from tropism.utils.errors import TropismError
from tropism.utils.parsing import read_count, read_number

TIME = "time"


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `from_fmu`, as the user gave them."""

    path: Path
    reward: Any
    actions: Any = None
    observations: Any = None
    step_size: Any = None
    horizon: Any = None
    parameters: Any = None
    inputs: Any = None
    terminated: Any = None
    info: Any = None
    failure_reward: Any = None

    def describe(self) -> str:
        """Describe the settings that were given, for a run's record. A function shows its name."""

        def text(value: Any) -> str:
            if isinstance(value, Mapping):
                return "{" + ", ".join(f"{name}: {text(x)}" for name, x in value.items()) + "}"
            return getattr(value, "__name__", "a function") if callable(value) else repr(value)

        given = {name: x for name, x in vars(self).items() if x is not None and name != "path"}
        return ", ".join(f"{name}={text(x)}" for name, x in given.items())


class Task:
    """The settings, with each name resolved. All copies of an environment share one."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.model = settings, load(settings.path)
        self.inputs = {
            self._input(name, "inputs"): self._formula(x, f"The input {name}")
            for name, x in _table(settings.inputs, "inputs").items()
        }
        self.parameters = self.read_parameters(_table(settings.parameters, "parameters"))
        bounds = self._action_bounds(settings.actions)
        self.actions = list(bounds)
        self.observations = self._observed(settings.observations)
        self.action_space = spaces.Dict(
            [(x.name, x.space(*ends, observed=False)) for x, ends in bounds.items()]
        )
        self.observation_space = spaces.Dict(
            [(x.name, x.space(x.low, x.high, observed=True)) for x in self.observations]
        )
        self.reward = self._formula(settings.reward, "reward")
        self.terminated = self._formula(settings.terminated or False, "terminated")
        self.info = {
            name: self._formula(x, f"info[{name!r}]")
            for name, x in _table(settings.info, "info").items()
        }
        self.failure_reward = read_number("failure_reward", settings.failure_reward)
        self.reference: Any = None
        """The steps of the reference episodes, once a solver has failed."""
        self.start_time, self.step_size, self.horizon = _timing(self.model, settings)

    def variable(self, name: str, role: str) -> Variable:
        """Return a variable of the model, or `time`, which FMI 2 need not declare."""
        if name == TIME:
            return Variable(TIME, -1, "Real", (), "independent", False, False, "s", 0, math.inf, ())
        return self.model.find(name, role)

    def _with_causality(self, causality: str) -> list[str]:
        """Return the names of such variables, without further names for the same variable."""
        names: dict[tuple[str, int], str] = {}
        for x in self.model.variables.values():
            if x.causality == causality and x.kind not in ("String", "Binary", "Clock"):
                names.setdefault((x.kind, x.reference), x.name)
        return list(names.values())

    def _input(self, name: str, role: str) -> Variable:
        variable = self.model.find(name, role)
        if variable.causality != "input":
            known = ", ".join(self._with_causality("input")) or "none"
            raise TropismError(
                f"{role} names {name}, whose causality is {variable.causality}, and not input. The "
                f"FMU's inputs are: {known}."
            )
        return variable

    def _action_bounds(self, given: Any) -> dict[Variable, tuple[Any, Any]]:
        taken = {x.name for x in (*self.inputs, *self.parameters)}
        if given is None:
            given = [name for name in self._with_causality("input") if name not in taken]
        names = given if isinstance(given, Mapping) else dict.fromkeys(_names(given, "actions"))
        table = dict(flattened(names))
        if not table:
            raise TropismError(f"No input of {self.model.path.name} is left for the actions.")
        if twice := taken & table.keys():
            raise TropismError(f"{min(twice)} is an action, and is also in inputs or parameters.")
        variables = {self._input(name, "actions"): ends for name, ends in table.items()}
        return {x: _bounds(x, ends) for x, ends in variables.items()}

    def _observed(self, given: Any) -> list[Variable]:
        if given is None:
            given = [*self._with_causality("output"), *(x.name for x in self.inputs)]
        if not (names := _names(given, "observations")):
            raise TropismError("observations must name at least one variable of the FMU.")
        return [self.variable(name, "observations") for name in names]

    def _formula(self, given: Any, role: str) -> Formula:
        if callable(given):
            return given
        if not isinstance(given, str | int | float):
            raise TropismError(f"{role} must be a function or a formula in text, got {given!r}.")
        text = repr(given) if given in self.model.variables else str(given)
        return expressions.parse(text, role, functools.partial(self._require_scalar, role))

    def _require_scalar(self, role: str, name: str) -> None:
        if self.variable(name, role).shape:
            raise TropismError(f"{role} uses the array {name}. Write it as a Python function.")

    def read_parameters(self, given: Mapping[str, Any]) -> dict[Variable, Any]:
        """Return each value by its variable. A range to draw from is a `Range`."""
        values = {}
        for name, value in given.items():
            named = self.model.find(name, "An argument of the environment")
            if (variable := self.model.settable_alias(named)) is None:
                raise TropismError(
                    f"{name} cannot be set, since the FMU computes it or has fixed it. Set a "
                    "parameter, an input, or a state that has a start value."
                )
            variable.require_valid(value, "The value")
            values[variable] = _value_or_range(variable, value)
        return values


@dataclasses.dataclass(frozen=True)
class Range:
    low: float
    high: float
    whole: bool

    def draw(self, rng: np.random.Generator) -> float:
        if self.whole:
            return int(rng.integers(int(self.low), int(self.high), endpoint=True))
        return rng.uniform(self.low, self.high)


def _value_or_range(variable: Variable, value: Any) -> Any:
    shape = np.shape(value)
    if shape in ((), variable.shape):
        return value
    if shape != (2,) or variable.shape or value[0] > value[1]:
        wanted = (
            f"have shape {variable.shape}" if variable.shape else "be one number or (low, high)"
        )
        raise TropismError(f"The value of {variable.name} must {wanted}, got {value!r}.")
    return Range(value[0], value[1], whole=not variable.is_float)


def _bounds(variable: Variable, given: Any) -> tuple[Any, Any]:
    """Return the bounds of an action: those that are given, or else the model's."""
    name = variable.name
    if given is None and not math.isfinite(variable.high - variable.low):
        raise TropismError(
            f"The FMU gives the input {name} no min and max, and an action needs both. State them, "
            f"as in actions={{{name!r}: (0, 100)}}, or in a settings file: "
            f"actions = {{{name!r} = [0, 100]}}"
        )
    ends: Any = (variable.low, variable.high) if given is None else given
    if isinstance(ends, str) or not hasattr(ends, "__len__") or len(ends) != 2:
        raise TropismError(f"The action {name} needs bounds (low, high), or None, got {given!r}.")
    for end in ends:
        variable.require_valid(end, "Each bound")
    if any(np.shape(x) not in ((), variable.shape) for x in ends) or np.any(np.greater(*ends)):
        raise TropismError(f"The bounds of {name} must be (low, high), got {given!r}.")
    allowed = range(int(np.min(ends[0])), int(np.max(ends[1])) + 1)
    if variable.options and not all(x in variable.options for x in allowed):
        raise TropismError(
            f"The values of {name}, {variable.options}, have gaps. Give bounds that include none."
        )
    return ends[0], ends[1]


def _names(given: Any, role: str) -> list[str]:
    names = [given] if isinstance(given, str) else given
    if not (isinstance(names, Sequence) and all(isinstance(x, str) for x in names)):
        raise TropismError(f"{role} must be a list of the FMU's variables, got {given!r}.")
    return list(dict.fromkeys(names))


def _table(given: Any, role: str) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise TropismError(f"{role} must be a dict by name, got {given!r}.")
    return dict(flattened(given or {}))


def flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the entries by dotted name, since TOML and `--env-arg` nest a name such as `tank.m`."""
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _timing(model: Model, settings: Settings) -> tuple[float, float, int]:
    """Return the start time, the step size and the horizon, by default those of the model."""
    start, step = model.suggested("startTime"), read_number("step_size", settings.step_size, 1e-300)
    if not (step := step or model.suggested("stepSize")):
        raise TropismError("The FMU suggests no step size. Give step_size, in seconds.")
    internal = float(model.interface.fixedInternalStepSize or step)
    if not math.isclose(step, max(round(step / internal), 1) * internal, rel_tol=1e-6):
        raise TropismError(f"step_size must be a multiple of the FMU's own, {internal:g}.")
    if settings.horizon is None and model.suggested("stopTime") < start + step:
        raise TropismError("The FMU suggests no stop time. Give horizon, the steps in an episode.")
    suggested = round((model.suggested("stopTime") - start) / step)
    return (
        start,
        step,
        read_count("horizon", suggested if settings.horizon is None else settings.horizon),
    )
