"""A digest of an environment's source: of what a pickle would hold, without the credentials.

The bytes of a pickle cannot be hashed, because they hold line numbers, random ids and set order.
"""

import copyreg
import functools
import hashlib
import os
import re
import sys
import types
from typing import Any

import cloudpickle
import numpy as np

from tropism.envs.rng_state import Generator
from tropism.utils.credentials import MASK, is_credential, named_items, redact

_PBKDF2_ITERATIONS = 50_000
"""PBKDF2 slows down the guessing of any credential that was not recognised as one."""
_RUNTIME_ATTRIBUTES = ("_np_random", "_np_random_seed", "_cached_spec")
"""Attributes that Gymnasium sets during use, which are left out."""


def digest(value: Any) -> str | None:
    """Return a hash that is the same in every process, or None if the value cannot be pickled."""
    try:
        text = _Hasher().hash(value)
    except Exception:  # An object's custom pickling code may raise anything.
        return None
    return hashlib.pbkdf2_hmac("sha256", text.encode(), b"tropism", _PBKDF2_ITERATIONS, 16).hex()


class _Hasher:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, str]] = {}
        """The hash of each object by its id. The object is held so that its id is not reused."""

    def hash(self, value: Any) -> str:
        if isinstance(value, np.number | np.bool_):
            value = np.asarray(value).tolist()
        if isinstance(value, str):
            return repr(redact(str(value), certainly=True))
        if value is None or type(value) in (bool, int, float, complex, bytes):
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "cycle"
            text = repr(self._parts(value))
            self._seen[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()
        return self._seen[id(value)][1]

    def _hash_item(self, name: Any, value: Any) -> str:
        plain = isinstance(value, str | bytes | int | tuple | list | dict)
        return MASK if plain and is_credential(name, value, certainly=True) else self.hash(value)

    def _parts(self, value: Any) -> Any:
        if type(value) is dict:
            names = sorted((x for x in value if x not in _RUNTIME_ATTRIBUTES), key=self.hash)
            return "dict", [(self.hash(x), self._hash_item(x, value[x])) for x in names]
        if type(value) in (list, tuple):
            return type(value).__name__, [self._hash_item(*x) for x in named_items(value)]
        if type(value) in (set, frozenset):
            return "set", sorted(map(self.hash, value))
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, Generator):
            return "generator"  # Its state is not part of the environment's identity.
        if isinstance(value, os.PathLike):
            return "path", self.hash(os.fspath(value))
        if isinstance(value, types.ModuleType):
            return "module", value.__name__
        if isinstance(value, type | types.FunctionType) and _is_importable(value):
            # Tropism's own classes go by name alone, so that moving one changes no saved digest.
            return re.sub(r"^tropism\..*", "tropism", value.__module__), value.__qualname__
        return self.hash(_contents(value))


def _is_importable(value: Any) -> bool:
    if value.__module__ in ("builtins", "__main__"):
        return bool(value.__module__ == "builtins")
    target = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        target = getattr(target, name, None)
    return target is value


def _referenced_names(code: types.CodeType) -> set[str]:
    inner = [_referenced_names(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return set(code.co_names).union(*inner)


def _contents(value: Any) -> Any:
    """Return what a pickle would hold of the value, with each variable under its name."""
    if isinstance(value, types.CodeType):
        return value.co_code, list(value.co_consts), value.co_names, value.co_varnames
    if isinstance(value, types.FunctionType):
        code = value.__code__
        parameters = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(parameters, reversed(value.__defaults__ or ()), strict=False))
        cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
        closure = {name: x.cell_contents for name, x in cells if x != types.CellType()}
        used = {x: value.__globals__[x] for x in _referenced_names(code) & value.__globals__.keys()}
        return code, defaults, value.__kwdefaults__, closure, used
    if isinstance(value, type):
        members = {k: x for k, x in vars(value).items() if callable(x) or not k.startswith("__")}
        members.pop("_abc_impl", None)
        return value.__name__, value.__bases__, members
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        return getattr(value, "__self__", None), value.__wrapped__  # Such as a jitted function.
    reducer = {**copyreg.dispatch_table, **cloudpickle.Pickler.dispatch_table}.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced
    items, entries = (*reduced, None, None, None)[3:5]
    return reduced[:3], list(items or ()), dict(entries or ())
