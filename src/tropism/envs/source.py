"""An environment's source, in a form that another process can make environments from."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Self

import gymnasium

from tropism.cluster.remote import pack, unpack
from tropism.envs.factory import REGISTERED_ELSEWHERE, CompiledEnvs, open_envs
from tropism.envs.host import HostEnvs
from tropism.utils.errors import TropismError


@dataclasses.dataclass(frozen=True)
class EnvSource:
    """A pickled `env` argument. Each `open` unpickles it, so an instance yields new copies."""

    _packed: bytes
    _registry: dict[str, bytes] = dataclasses.field(compare=False)
    """Every registration that can be pickled, because a factory may make any id."""

    @classmethod
    def of(cls, source: Any, kwargs: Mapping[str, Any] | None) -> Self:
        """Pickle a source with its registration, because an id may be registered only here."""
        ids = [source] if isinstance(source, str) else []
        specs = {k: v for k, v in gymnasium.registry.items() if any(map(k.startswith, ids))}
        registry = {}
        for name, spec in gymnasium.registry.items():
            with contextlib.suppress(TropismError):
                registry[name] = pack(spec)
        return cls(pack((source, dict(kwargs or {}), specs)), registry)

    def load(self) -> tuple[Any, dict[str, Any]]:
        """Unpickle the source and its arguments, and make its registrations available here."""
        source, kwargs, specs = unpack(self._packed)
        gymnasium.registry.update(specs)
        for name, spec in self._registry.items():
            REGISTERED_ELSEWHERE[name] = functools.partial(unpack, spec)
        return source, kwargs

    @contextlib.contextmanager
    def open(self) -> Iterator[HostEnvs | CompiledEnvs]:
        """Open one environment, or the vector of them that the source makes."""
        source, kwargs = self.load()
        with contextlib.ExitStack() as stack:
            if isinstance(source, gymnasium.Env):
                stack.callback(source.close)
            yield stack.enter_context(open_envs(source, None, 1, kwargs))
