"""An FMU's files and its model description, in one form for FMI 2 and FMI 3."""

import atexit
import ctypes
import dataclasses
import functools
import hashlib
import itertools
import math
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import fmpy
import gymnasium
import numpy as np
from gymnasium import spaces

from tropism.utils.errors import TropismError, suggest

_MOST_OPTIONS = 64
"""An integer input with more values than this is an action with a range, and not a choice."""
_LARGEST_BOUND = 1e18
"""Tools write such numbers as 1e60 for "no bound"."""
_SHOWN_NAMES = 30
_FLOATS = ("Real", "Float64", "Float32")


@dataclasses.dataclass(frozen=True)
class Variable:
    name: str
    reference: int
    kind: str
    """The type by which FMI's functions get and set it, such as `Real` or `Int32`."""
    shape: tuple[int, ...]
    causality: str
    settable: bool
    """Whether it can be given a value before the simulation starts."""
    is_guess: bool
    """Whether the FMU may replace that value as it is initialised."""
    unit: str | None
    low: float
    high: float
    options: tuple[int, ...]
    """The values of a Boolean or of an enumeration."""

    @classmethod
    def of(cls, variable: Any, version: int) -> "Variable":
        def declared(attribute: str) -> Any:
            return getattr(variable, attribute) or getattr(variable.declaredType, attribute, None)

        kind, low, high = variable.type, float(declared("min") or "-inf"), declared("max") or "inf"
        low, high = (x * math.inf if abs(x) > _LARGEST_BOUND else x for x in (low, float(high)))
        values = [0, 1] if kind == "Boolean" else []
        if kind == "Enumeration":
            values = sorted(int(item.value) for item in variable.declaredType.items)
            kind = "Integer" if version == 2 else "Int64"
        options = tuple(x for x in values if low <= x <= high)
        low, high = (options[0], options[-1]) if options else (low, high)
        starts = variable.initial in ("exact", "approx") and variable.variability != "constant"
        return cls(
            name=variable.name,
            reference=variable.valueReference,
            kind=kind,
            shape=tuple(variable.shape or ()),
            causality=variable.causality,
            settable=variable.causality == "input"
            or (starts and variable.causality != "structuralParameter"),
            is_guess=variable.initial == "approx",
            unit=declared("unit"),
            low=max(low, 0) if kind.startswith("UInt") else low,
            high=high,
            options=options,
        )

    @property
    def is_float(self) -> bool:
        return self.kind in _FLOATS

    def space(self, low: Any, high: Any, *, observed: bool) -> gymnasium.Space[Any]:
        """Return the space of the variable's values between these bounds."""
        if self.kind in ("String", "Binary", "Clock"):
            raise TropismError(f"{self.name} is a {self.kind}, and a policy needs numbers.")
        if self.is_float:
            low, high = (np.broadcast_to(x, self.shape).astype(float) for x in (low, high))
            return spaces.Box(low, high, self.shape, np.float64)
        low, high = (np.broadcast_to(x, self.shape).clip(-(2**62), 2**62) for x in (low, high))
        low, high = np.ceil(low).astype(np.int64), np.floor(high).astype(np.int64)
        if not self.options and (observed or (high - low).max() >= _MOST_OPTIONS):
            return spaces.Box(low, high, self.shape, np.int64)
        if self.shape:
            return spaces.MultiDiscrete(high - low + 1, start=low)
        return spaces.Discrete(int(high - low + 1), start=int(low))

    def require_valid(self, value: Any, role: str) -> None:
        """Raise unless the variable can take this value, or each of these values."""
        if self.kind == "String":
            if not isinstance(value, str):
                raise TropismError(f"{role} of {self.name} must be text, got {value!r}.")
            return
        array = np.asarray(value if np.iterable(value) else [value], object)
        if not all(isinstance(x, int | float | np.number | np.bool_) for x in array.flat):
            raise TropismError(f"{role} of {self.name} must be made of numbers, got {value!r}.")
        array = array.astype(float)
        if not (np.isfinite(array) & (array >= self.low) & (array <= self.high)).all():
            unit = f" {self.unit}" if self.unit else ""
            raise TropismError(
                f"{role} of {self.name} must be finite and, as the FMU declares, from {self.low:g} "
                f"to {self.high:g}{unit}, got {value!r}."
            )
        if not self.is_float and not (array == array.round()).all():
            raise TropismError(
                f"{role} of {self.name} must be whole, got {value!r}. To draw whole numbers with "
                "randomize, give it a list of them."
            )


class Model:
    """An FMU that has been extracted and loaded. `load` makes one for each file and process."""

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, tempfile.mkdtemp(prefix="tropism-fmu-")
        atexit.register(shutil.rmtree, self.folder, ignore_errors=True)
        try:
            self.sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
            fmpy.extract(path, self.folder)
            # Many tools write descriptions that work, although they break the schema.
            self.description = fmpy.read_model_description(self.folder, validate=False)
            self.version = int(self.description.fmiVersion[0])
        except Exception as error:  # FMPy raises plain exceptions.
            raise TropismError(f"{path} cannot be read as an FMU: {error}") from None
        self.interface = self.description.coSimulation
        if self.version < 2 or self.interface is None:
            kind = "model exchange only" if self.interface is None else "FMI 1"
            raise TropismError(
                f"{path.name} is for {kind}. Export it again for co-simulation, with FMI 2 or 3."
            )
        self._require_binary()
        variables = (Variable.of(x, self.version) for x in self.description.modelVariables)
        self.variables = {x.name: x for x in variables}
        self.instances: weakref.WeakSet[Any] = weakref.WeakSet()
        """The instances that are running in this process."""
        self.idle: list[Any] = []
        """FMPy's instances that have been reset, for later episodes."""
        self.failures_at_once = 0
        """How many episodes in a row the solver has failed in their first step."""
        self.warned = False
        self._library: ctypes.CDLL | None = None

    def _require_binary(self) -> None:
        platform = fmpy.platform if self.version == 2 else fmpy.platform_tuple
        name = self.interface.modelIdentifier + fmpy.sharedLibraryExtension
        self.binary = Path(self.folder, "binaries", platform, name)
        if not self.binary.is_file():
            present = sorted(x.name for x in Path(self.folder).glob("binaries/*"))
            remedy = f"Export it for {platform}."
            if Path(self.folder, "sources").is_dir():
                remedy = f"It has sources, so try: fmpy compile {self.path.name}"
            raise TropismError(
                f"{self.path.name} has no binary for {platform}, only for: "
                f"{', '.join(present) or 'none'}. {remedy}"
            )

    def suggested(self, name: str) -> float:
        """Return an attribute of the default experiment, such as `stepSize`, or else 0."""
        return float(getattr(self.description.defaultExperiment, name, None) or 0)

    def keep_loaded(self) -> None:
        """Hold on to the binary, which FMPy would otherwise unload and load for each episode."""
        self._library = self._library or ctypes.CDLL(str(self.binary))

    def settable_alias(self, variable: Variable) -> Variable | None:
        """Return the variable, or another name for it, through which it can be given a value."""
        key = variable.kind, variable.reference
        aliases = (x for x in self.variables.values() if (x.kind, x.reference) == key)
        return next((x for x in itertools.chain([variable], aliases) if x.settable), None)

    def find(self, name: str, role: str) -> Variable:
        """Return the variable of this name, or raise an error that suggests the nearest."""
        if (variable := self.variables.get(name)) is not None:
            return variable
        by_case = [x for x in self.variables if x.lower() == str(name).strip().lower()]
        hint = suggest(by_case[0] if by_case else name, self.variables)
        if hint.count(",") > _SHOWN_NAMES:
            hint = f"To list its variables, run: fmpy info {self.path.name}"
        raise TropismError(
            f"{role} names {name!r}, which is no variable of {self.path.name}. {hint}"
        )


def load(path: Path) -> Model:
    try:
        status = path.stat()
    except OSError as error:
        raise TropismError(f"Cannot read {path}: {error.strerror}.") from None
    return _load(path, status.st_mtime_ns, status.st_size)


@functools.cache
def _load(path: Path, *version: int) -> Model:
    return Model(path)
