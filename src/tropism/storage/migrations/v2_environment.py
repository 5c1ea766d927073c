"""From format 1 to 2: the description of an environment.

Format 1 had no digest. It held the arguments, credentials included, as a JSON object, or as the
text of a Python literal, or as null if one of them was not plain data.
"""

import ast
import re
from typing import Any

from tropism.core.settings import flatten_settings
from tropism.core.types import HostArray
from tropism.envs import env_spec
from tropism.utils.credentials import redact

_DEFAULTS = {"network.activation": "tanh", "network.layer_norm": "false", "huber": "10.0"}
"""Format 1's defaults for the settings whose current default may differ."""


def env_kwargs(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    saved = header.get("env_kwargs", {})
    try:
        header["env_kwargs"] = env_spec.encode(
            ast.literal_eval(saved) if isinstance(saved, str) else saved
        )
    except (AttributeError, SyntaxError, TypeError, ValueError):
        header["env_kwargs"] = dict(env_spec.UNKNOWN_ARGUMENTS)


def run(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    if cluster := header.get("staffing", {}).get("cluster"):
        header["staffing"]["cluster"] = redact(cluster)


def study(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    """Derive a study's `env` from its label, an id or a name, and list its default settings."""
    name = header["env_name"]
    header["env"] = None if re.fullmatch(r"[\w.<>]+", name) else name
    settings = dict(flatten_settings(header["algorithm"]))
    header["left_at_default"] = [k for k, x in _DEFAULTS.items() if settings.get(k) == x]
