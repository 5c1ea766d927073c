"""The chain of migrations that converts anything saved to the current format.

Readers call `upgrade`, and then handle only the current format. docs/saving.md lists the formats.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from tropism.core.types import HostArray
from tropism.storage.migrations import v2, v3
from tropism.utils.errors import TropismError

FORMAT = 3

Kind = Literal["agent", "run", "study", "dataset", "model"]
"""An agent or checkpoint, a `run.json`, a study's config, a data set's description or a `Model`."""

Migration = Callable[[dict[str, Any], dict[str, HostArray]], None]
"""A function that changes a header and its arrays in place. Only agents and models have arrays."""

_CHAIN: dict[int, dict[Kind, list[Migration]]] = {
    1: {
        "agent": [v2.state, v2.rollout, v2.selection],
        "run": [v2.redact_env_kwargs, v2.run_environment, v2.run_selection],
        "study": [v2.redact_env_kwargs, v2.study],
        "dataset": [v2.redact_env_kwargs],
    },
    2: {
        "agent": [v3.settings, v3.statistics, v3.counters],
        "run": [v3.settings],
        "study": [v3.study],
        "model": [v3.statistics],
    },
}
"""The migrations from each format to the next."""


def upgrade(
    kind: Kind, header: dict[str, Any], path: Path, arrays: dict[str, HostArray] | None = None
) -> dict[str, Any]:
    """Convert a header and its arrays in place, and return the header. No file is written."""
    saved = header.get("format", 1)
    if saved > FORMAT:
        raise TropismError(
            f"{path} has format {saved}, and this version of Tropism reads up to {FORMAT}. "
            "Upgrade Tropism."
        )
    for version in range(saved, FORMAT):
        for migrate in _CHAIN[version].get(kind, ()):
            migrate(header, {} if arrays is None else arrays)
    header["format"] = FORMAT
    return header
