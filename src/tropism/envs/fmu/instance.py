"""One simulation of an FMU, from its initialisation to its end."""

import contextlib
import ctypes
import math
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import fmpy
import numpy as np
from fmpy import fmi2
from fmpy.fmi1 import FMICallException
from fmpy.logging import addLoggerProxy

from tropism.envs.fmu import messages
from tropism.envs.fmu.model import Model, Variable
from tropism.utils.errors import TropismError

_DISCARD, _FATAL = 2, 4
"""Statuses of FMI's functions."""


_FMI2_LOGGER = fmi2.fmi2CallbackLoggerTYPE(messages.logger)
"""FMPy sends all instances' messages to the latest logger, which therefore must never be freed."""


def _instantiate(model: Model) -> Any:
    if model.version > 2:
        return fmpy.instantiate_fmu(model.folder, model.description, logger=messages.logger)
    callbacks = fmi2.fmi2CallbackFunctions()
    callbacks.logger = _FMI2_LOGGER
    callbacks.allocateMemory = fmi2.fmi2CallbackAllocateMemoryTYPE(fmpy.calloc)
    callbacks.freeMemory = fmi2.fmi2CallbackFreeMemoryTYPE(fmpy.free)
    addLoggerProxy(ctypes.byref(callbacks))  # It formats the messages' arguments.
    names = {"guid": model.description.guid, "modelIdentifier": model.interface.modelIdentifier}
    fmu = fmi2.FMU2Slave(**names, unzipDirectory=model.folder)
    fmu.instantiate(callbacks=callbacks)
    return fmu


class SolverFailure(Exception):
    """Raised if the FMU reports an error, or has a value that is not finite."""


class Instance:
    """A running FMU. An episode gets a new one, since many FMUs do not reset completely.

    Those of OpenModelica are reset and reused instead. Each new one would leak a key of
    thread-local storage, and after about a thousand the process could load no further library.
    """

    def __init__(self, model: Model) -> None:
        if model.instances and model.interface.canBeInstantiatedOnlyOncePerProcess:
            raise TropismError(
                f"{model.path.name} allows one instance in a process, and another is in the middle "
                "of an episode. Close that environment first."
            )
        self._model = model
        messages.clear()
        try:
            # FMPy leaves another working folder if it cannot load the binary.
            with contextlib.chdir(Path.cwd()), messages.capturing_output():
                self._fmu = model.idle.pop() if model.idle else _instantiate(model)
        except Exception as error:  # FMPy raises plain exceptions.
            raise TropismError(
                f"{model.path.name} cannot start: {messages.explain(error)}"
            ) from None
        model.keep_loaded()
        model.instances.add(self)
        self._free = weakref.finalize(self, self._fmu.freeInstance)
        self._running = False

    @contextlib.contextmanager
    def reporting_failures(self) -> Iterator[None]:
        """Turn an error of any of the FMU's functions into a `SolverFailure`."""
        messages.clear()
        try:
            yield
        except FMICallException as error:
            self._running = False
            if error.status == _FATAL:  # The standard then allows no further call.
                self._free.detach()
            raise SolverFailure(messages.explain(error)) from None

    @contextlib.contextmanager
    def initializing(self, values: Mapping[Variable, Any], time: float) -> Iterator[None]:
        """Set the values to start from, and enter the mode in which inputs can be set."""
        fmu = self._fmu
        experiment = {"tolerance": self._model.suggested("tolerance") or None, "startTime": time}
        for variable, value in values.items():
            if variable.causality != "input":
                self.set(variable, value)
        with messages.capturing_output():
            if self._model.version == 2:
                fmu.setupExperiment(**experiment)
                fmu.enterInitializationMode()
            else:
                fmu.enterInitializationMode(**experiment)
        for variable, value in values.items():
            if variable.causality == "input":
                self.set(variable, value)
        yield
        with messages.capturing_output():
            fmu.exitInitializationMode()
        self._running = True
        for variable, value in values.items():
            if variable.is_guess and not np.allclose(found := self.get(variable), value):
                raise TropismError(
                    f"{variable.name} was set to {value}, which the FMU takes only as a guess, and "
                    f"replaced by {found}. In the model, give it a fixed start value."
                )

    def get(self, variable: Variable) -> Any:
        """Return a variable's value: a float, an int, text, or an array of numbers."""
        getter = getattr(self._fmu, f"get{variable.kind}")
        value: Any
        if variable.shape:
            flat = getter([variable.reference], math.prod(variable.shape))
            value = np.array(flat, float if variable.is_float else np.int64).reshape(variable.shape)
            finite = bool(np.isfinite(value).all())
        else:
            (value,) = getter([variable.reference])
            value = int(bool(value)) if variable.kind == "Boolean" else value
            finite = not variable.is_float or math.isfinite(value)
        if not finite:
            raise SolverFailure(messages.explain(f"{variable.name} became {value}."))
        return value

    def set(self, variable: Variable, value: Any) -> None:
        convert: Any = float if variable.is_float else str if variable.kind == "String" else int
        flat = np.broadcast_to(value, variable.shape).flat if variable.shape else [value]
        getattr(self._fmu, f"set{variable.kind}")([variable.reference], [*map(convert, flat)])

    @messages.capturing_output()
    def step(self, time: float, duration: float) -> bool:
        """Simulate from `time` on, and return whether the model has asked to end."""
        if self._model.version > 2:
            return bool(self._fmu.doStep(time, duration)[1])
        try:
            self._fmu.doStep(time, duration)
        except FMICallException as error:
            with contextlib.suppress(FMICallException):  # Some FMUs have no status to report.
                if error.status == _DISCARD and self._fmu.getBooleanStatus(fmi2.fmi2Terminated):
                    return True
            raise
        return False

    @messages.capturing_output()
    def close(self) -> None:
        self._model.instances.discard(self)
        with contextlib.suppress(FMICallException):
            if self._running:
                self._fmu.terminate()
            if self._free.alive and "OpenModelica" in str(self._model.description.generationTool):
                self._fmu.reset()
                self._free.detach()
                self._model.idle.append(self._fmu)
        self._free()
