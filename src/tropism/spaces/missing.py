"""The type of the setting `Network.missing`."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import pydantic

from tropism.utils import limits


class Missing(Mapping[str, float | None]):
    """A hashable mapping from field paths to codes for "no reading". None means only NaN."""

    def __init__(self, codes: Mapping[str, float | None] | None = None) -> None:
        self._codes = dict(codes or {})

    def __getitem__(self, path: str) -> float | None:
        return self._codes[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._codes)

    def __len__(self) -> int:
        return len(self._codes)

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        return repr(self._codes)


def _flatten_codes(codes: Any, prefix: str = "") -> Iterator[tuple[str, float | None]]:
    """Yield each dotted path and its code from nested dicts, as a TOML file gives them."""
    if not isinstance(codes, Mapping) or prefix.count(".") > limits.NESTING:
        raise ValueError('should be a dict of fields and their codes, such as {"flow": -9999}')
    for key, code in codes.items():
        if isinstance(code, Mapping):
            yield from _flatten_codes(code, f"{prefix}{key}.")
            continue
        try:
            number = math.nan if code is None else float(code)
        except (OverflowError, TypeError, ValueError):
            raise ValueError(f"should give one number for {prefix}{key}") from None
        yield f"{prefix}{key}", number if math.isfinite(number) else None


_VALIDATOR = pydantic.PlainValidator(lambda codes: Missing(dict(_flatten_codes(codes or {}))))
MissingCodes = Annotated[Mapping[str, Any], _VALIDATOR]
