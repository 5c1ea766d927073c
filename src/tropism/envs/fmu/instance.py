"""One simulation of an FMU, from its initialisation to its end."""

import collections
import contextlib
import ctypes
import math
import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import fmpy
import numpy as np
from fmpy import fmi2
from fmpy.fmi1 import FMICallException
from fmpy.logging import addLoggerProxy

from tropism.envs.fmu.model import Model, Variable
from tropism.utils.errors import TropismError

_WARNING, _DISCARD, _FATAL = 1, 2, 4
"""Statuses of FMI's functions."""


_log = collections.deque[str](maxlen=3)
"""The latest warnings and errors that an FMU has logged."""


def _logger(*arguments: Any) -> None:
    status, _, message = arguments[-3:]
    if status >= _WARNING and message:
        _log.append(message.decode(errors="replace").strip())


_FMI2_LOGGER = fmi2.fmi2CallbackLoggerTYPE(_logger)
"""FMPy sends all instances' messages to the latest logger, which therefore must never be freed."""


def _instantiate(model: Model) -> Any:
    if model.version > 2:
        return fmpy.instantiate_fmu(model.folder, model.description, logger=_logger)
    callbacks = fmi2.fmi2CallbackFunctions()
    callbacks.logger = _FMI2_LOGGER
    callbacks.allocateMemory = fmi2.fmi2CallbackAllocateMemoryTYPE(fmpy.calloc)
    callbacks.freeMemory = fmi2.fmi2CallbackFreeMemoryTYPE(fmpy.free)
    addLoggerProxy(ctypes.byref(callbacks))  # It formats the messages' arguments.
    names = {"guid": model.description.guid, "modelIdentifier": model.interface.modelIdentifier}
    fmu = fmi2.FMU2Slave(**names, unzipDirectory=model.folder)
    fmu.instantiate(callbacks=callbacks)
    return fmu


@contextlib.contextmanager
def diverted_output(model: Model) -> Iterator[None]:
    """Send what an FMU prints as it first starts to standard error, and discard it later on.

    OpenModelica's FMUs print their solver's settings, which would come with every episode.
    """
    with Path(os.devnull).open("wb") as nowhere:
        original = os.dup(1)
        os.dup2(nowhere.fileno() if model.has_started else 2, 1)
        try:
            yield
        finally:
            os.dup2(original, 1)
            os.close(original)
    model.has_started = True


def _explain(error: object) -> str:
    return f"{error} Its log ends with: {' '.join(_log)}" if _log else str(error)


class SolverFailure(Exception):
    """Raised if the FMU reports an error, or has a value that is not finite."""


class Instance:
    """A running FMU. An episode gets a new one, since many FMUs do not reset completely."""

    def __init__(self, model: Model) -> None:
        if model.instances and model.interface.canBeInstantiatedOnlyOncePerProcess:
            raise TropismError(
                f"{model.path.name} allows one instance in a process, and another is in the middle "
                "of an episode. Close that environment first."
            )
        self._model = model
        _log.clear()
        try:
            with contextlib.chdir(Path.cwd()):  # FMPy leaves another one if it cannot load.
                self._fmu = _instantiate(model)
        except Exception as error:  # FMPy raises plain exceptions.
            raise TropismError(f"{model.path.name} cannot start: {_explain(error)}") from None
        model.keep_loaded()
        model.instances.add(self)
        self._free = weakref.finalize(self, self._fmu.freeInstance)
        self._running = False

    @contextlib.contextmanager
    def reporting_failures(self) -> Iterator[None]:
        """Turn an error of any of the FMU's functions into a `SolverFailure`."""
        _log.clear()
        try:
            yield
        except FMICallException as error:
            self._running = False
            if error.status == _FATAL:  # The standard then allows no further call.
                self._free.detach()
            raise SolverFailure(_explain(error)) from None

    @contextlib.contextmanager
    def initializing(self, values: Mapping[Variable, Any], time: float) -> Iterator[None]:
        """Set the values to start from, and enter the mode in which inputs can be set."""
        fmu = self._fmu
        experiment = {"tolerance": self._model.suggested("tolerance") or None, "startTime": time}
        for variable, value in values.items():
            if variable.causality != "input":
                self.set(variable, value)
        if self._model.version == 2:
            fmu.setupExperiment(**experiment)
            fmu.enterInitializationMode()
        else:
            fmu.enterInitializationMode(**experiment)
        for variable, value in values.items():
            if variable.causality == "input":
                self.set(variable, value)
        yield
        fmu.exitInitializationMode()
        self._running = True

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
            raise SolverFailure(_explain(f"{variable.name} became {value}."))
        return value

    def set(self, variable: Variable, value: Any) -> None:
        convert: Any = float if variable.is_float else str if variable.kind == "String" else int
        flat = np.broadcast_to(value, variable.shape).flat if variable.shape else [value]
        getattr(self._fmu, f"set{variable.kind}")([variable.reference], [*map(convert, flat)])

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

    def close(self) -> None:
        if self._running:
            self._running = False
            with contextlib.suppress(FMICallException):
                self._fmu.terminate()
        self._free()
        self._model.instances.discard(self)
