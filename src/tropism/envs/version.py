"""Finds the version of a simulator, for a run's description."""

import contextlib
import functools
import hashlib
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium

from tropism.envs.factory import resolve_env
from tropism.envs.fmu import factory as fmu
from tropism.envs.host import single_envs
from tropism.envs.wrappers import simulator
from tropism.utils.credentials import redact
from tropism.utils.errors import warn


def simulator_version(source: Any, opened: Any) -> dict[str, str]:
    """Return the simulator's name, the versions that it states, and a digest of its source file.

    If the environments are in other processes, this describes what makes them.
    """
    env = next(iter(single_envs(opened)), None) or getattr(opened, "env", None)
    env = simulator(env) or _maker(source)
    if isinstance(env, str):
        return {"name": env}
    # A class that an abstract metaclass generates, as EnvPool's are, claims to be from `abc`.
    kind = next(x for x in type(env).__mro__ if x.__module__ != "abc")
    owner = env if inspect.isclass(env) or inspect.isroutine(env) else kind
    package = sys.modules.get(str(owner.__module__).partition(".")[0])
    stated = {"version": getattr(env, "version", None)}
    stated["package_version"] = getattr(package, "__version__", None)
    found = {"name": f"{owner.__module__}:{owner.__qualname__}"}
    found |= {k: redact(str(x)) for k, x in stated.items() if isinstance(x, str | int | float)}
    with contextlib.suppress(OSError, TypeError):  # It was typed at a prompt, or is built in.
        found["source_sha256"] = hashlib.sha256(
            Path(inspect.getfile(owner)).read_bytes()
        ).hexdigest()
    return found


def warn_if_fmu_changed(source: Any, description: Mapping[str, Any]) -> None:
    """Warn if a run trained on an FMU of this path, whose file or settings were then different."""
    if fmu.names_an_fmu(source) and fmu.names_an_fmu(description.get("env")):
        before = description.get("simulator", {}).get("version")
        if before != (now := redact(fmu.from_files(source).version)):
            warn(f"The FMU or its settings have changed. The run had {before}. Now it is {now}.")


def _maker(source: Any) -> Any:
    source = resolve_env(source) if isinstance(source, str) else source
    if isinstance(source, functools.partial) and source.func is gymnasium.make:
        entry = getattr(gymnasium.registry.get(source.args[0]), "entry_point", source.args[0])
        module, _, name = entry.partition(":") if isinstance(entry, str) else ("", "", "")
        return getattr(sys.modules.get(module), name, entry)
    return source.func if isinstance(source, functools.partial) else source
