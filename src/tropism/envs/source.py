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
    """Each `open` unpacks it anew, so an instance stands for copies of itself."""

    _packed: bytes
    _registry: dict[str, bytes] = dataclasses.field(compare=False)
    """Every registration that can be sent, since a function may make any id."""

    @classmethod
    def of(cls, source: Any, kwargs: Mapping[str, Any] | None) -> Self:
        """An id may be registered in this process alone, so its registration goes along."""
        ids = [source] if isinstance(source, str) else []
        known = {k: x for k, x in gymnasium.registry.items() if any(map(k.startswith, ids))}
        registry = {}
        for name, spec in gymnasium.registry.items():
            with contextlib.suppress(TropismError):
                registry[name] = pack(spec)
        return cls(pack((source, dict(kwargs or {}), known)), registry)

    def unpacked(self) -> tuple[Any, dict[str, Any]]:
        source, kwargs, known = unpack(self._packed)
        gymnasium.registry.update(known)
        for name, spec in self._registry.items():
            REGISTERED_ELSEWHERE[name] = functools.partial(unpack, spec)
        return source, kwargs

    @contextlib.contextmanager
    def open(self) -> Iterator[HostEnvs | CompiledEnvs]:
        """One environment, unless the source makes a vector of them."""
        source, kwargs = self.unpacked()
        with contextlib.ExitStack() as stack:
            if isinstance(source, gymnasium.Env):
                stack.callback(source.close)
            yield stack.enter_context(open_envs(source, None, 1, kwargs))
