"""A cache of traced programs on disk. JAX's own cache can be read only after tracing and lowering.

A trace is a function of the code, JAX's settings, and the types and static parts of the arguments,
so the key is a hash of all of these. If any of them is not Tropism's own, such as a user's module
or a patched function, nothing is cached. Compiling for this machine is left to JAX and its cache.
"""

import contextlib
import functools
import hashlib
import io
import pickle
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tropism.core.jit_arguments import Flattened, TreeDef
from tropism.core.pytrees import find_nodes
from tropism.spaces.space import Space
from tropism.utils import runtime
from tropism.utils.files import write_atomically

_MAX_ENTRIES = 256
_LIBRARIES = ("equinox", "gymnasium", "jax", "jaxlib", "numpy", "optax", "pydantic")
_TRUSTED = {"tropism", "jaxtyping", *_LIBRARIES, *sys.stdlib_module_names} - {"unittest"}
_TRACED = "agent.update algorithms core data drivers.compiled envs.compiled nn optim policy spaces"
"""The beginnings of the names of the modules whose code runs while a program is traced."""


class _Foreign(Exception):
    """Raised for code whose changes the key would not reflect."""


def cache_trace(function: Callable[..., Any], static: int = 0) -> Callable[..., Any]:
    """Wrap a function for `jax.jit`, so that later processes load its trace.

    Its last `static` arguments hold no arrays.
    """

    @functools.wraps(function)
    def wrapper(*arguments: Any) -> Any:
        split = len(arguments) - static
        structure: Any = jax.tree.structure(arguments[:split])
        leaves, constants = jax.tree.leaves(arguments[:split]), arguments[split:]
        if (file := _file_for(function, structure, constants, leaves)) is None:
            return function(*arguments)
        known = [node.treedef for node in find_nodes(Flattened, arguments[:split])]
        if (entry := _read(file, known)) is None:
            entry = _trace(lambda *x: function(*structure.unflatten(x), *constants), leaves)
            with contextlib.suppress(Exception):  # A full disk costs only the next start's time.
                contents = _dumps(entry, known)
                if _loads(contents, known)[1] == entry[1]:
                    _write(file, contents)
        data, results = entry
        return results.unflatten(jax.export.deserialize(data).call(*leaves))

    return wrapper


def _trace(function: Callable[..., Any], leaves: list[Any]) -> tuple[bytearray, Any]:
    """Return the function as a serialised program of flat arrays, and its results' structure."""
    structures = []

    def flat(*leaves: Any) -> list[Any]:
        outputs, structure = jax.tree.flatten(function(*leaves))
        structures.append(structure)
        return outputs

    return jax.export.export(jax.jit(flat))(*leaves).serialize(), structures[0]


def _dumps(value: Any, known: list[TreeDef]) -> bytes:
    """Pickle a value, with references to the arguments' structures, which cannot be pickled."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            return known.index(part) if isinstance(part, TreeDef) else None

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _loads(data: bytes, known: list[TreeDef]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> TreeDef:
            return known[index]

    return Unpickler(io.BytesIO(data)).load()


def _read(file: Path, known: list[TreeDef]) -> tuple[bytearray, Any] | None:
    try:
        data, results = _loads(zlib.decompress(file.read_bytes()), known)
        file.touch()
    except Exception:  # It is absent or damaged.
        return None
    return data, results


def _write(file: Path, contents: bytes) -> None:
    write_atomically(file, zlib.compress(contents, 1))
    by_use = sorted(file.parent.glob("*.trace"), key=lambda path: path.stat().st_mtime)
    for unused in by_use[:-_MAX_ENTRIES]:
        unused.unlink()


def _file_for(function: Any, structure: Any, constants: Any, leaves: list[Any]) -> Path | None:
    """Return the program's file in the cache, or None if it must not be cached."""
    folder = runtime.use_cache()
    one_cpu = jax.default_backend() == "cpu" and jax.sharding.get_abstract_mesh().empty
    if folder is None or not one_cpu:
        return None
    key = io.BytesIO()
    pickler = _KeyPickler(key)
    pickler.fast = True  # Otherwise the bytes depend on which objects are shared.
    versions = [getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES]
    settings = repr(sorted(jax.config.values.items()))
    try:
        code = _source_digest(), sorted(_module_constants()), sys.version, versions, settings
        arguments = structure, constants, [repr(jax.typeof(x)) for x in leaves]
        pickler.dump((function.__qualname__, code, arguments))
    except Exception:  # Besides `_Foreign`, pickling a user's object may raise anything.
        return None
    return folder / f"{hashlib.sha256(key.getvalue()).hexdigest()}.trace"


class _KeyPickler(pickle.Pickler):
    """Describes the static parts of arguments, and refuses any code that is not built in."""

    def reducer_override(self, value: Any) -> Any:
        _require_trusted(value)
        if isinstance(value, Space):
            return str, ((type(value).__name__, value.identity, *map(type, value.leaves)),)
        return NotImplemented


def _require_trusted(value: Any) -> None:
    """Refuse a user's code, even if it wraps a library's function or is wrapped by one."""
    modules: list[str | None] = [(value if isinstance(value, type) else type(value)).__module__]
    if callable(value):  # `functools.wraps` copies a function's `__module__`, but not its globals.
        modules += [getattr(value, "__module__", None)]
        modules += [getattr(value, "__globals__", {}).get("__name__")]
    for module in filter(None, modules):
        if module.partition(".")[0] not in _TRUSTED and not module.startswith("namedtuple_"):
            raise _Foreign


def _source_digest() -> bytes:
    """Hash Tropism's source, unless it has changed since this process began to import it."""
    digest = hashlib.sha256()
    for file in sorted(Path(runtime.__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
        if file.stat().st_ctime > runtime.IMPORT_TIME:
            raise _Foreign
    return digest.digest()


def _module_constants() -> Iterator[tuple[str, str]]:
    """Yield the constants of the traced modules as they are now, and refuse patched functions."""
    prefixes = tuple(f"tropism.{name}" for name in _TRACED.split())
    for name, module in list(sys.modules.items()):
        if name.startswith(prefixes):
            yield from _constants(name, vars(module))


def _constants(path: str, namespace: Any) -> Iterator[tuple[str, str]]:
    for name, value in namespace.items():
        value = getattr(value, "__func__", None) or getattr(value, "fget", None) or value
        if isinstance(value, int | float | str | np.number) and not str(name).startswith("__"):
            yield f"{path}.{name}", repr(value)
        elif isinstance(value, type) and value.__module__ == path:
            yield from _constants(f"{path}.{name}", vars(value))
        elif isinstance(value, dict) and not str(name).startswith("__"):
            yield from _constants(f"{path}.{name}", value)
        elif isinstance(value, functools.partial):
            parts = dict(enumerate([value.func, *value.args])) | value.keywords
            yield from _constants(f"{path}.{name}", parts)
        elif callable(value):
            _require_trusted(value)
            yield f"{path}.{name}", str(getattr(value, "__qualname__", ""))
