"""From format 1 to 2: the description of an environment.

Format 1 had no digest. It held the arguments, credentials included, as a JSON object, or as the
text of a Python literal, or as null if one of them was not plain data.
"""

import ast
from typing import Any

from tropism.core.credentials import redact
from tropism.core.leaves import HostArray
from tropism.envs import source


def _describe_again(header: dict[str, Any]) -> None:
    saved = header.get("env_kwargs", {})
    try:
        header["env_kwargs"] = source.encode(
            ast.literal_eval(saved) if isinstance(saved, str) else saved
        )
    except (AttributeError, SyntaxError, TypeError, ValueError):
        header["env_kwargs"] = dict(source.UNKNOWN_ARGUMENTS)
    header["env_digest"] = None


def run(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    _describe_again(header)
    if cluster := header.get("staffing", {}).get("cluster"):
        header["staffing"]["cluster"] = redact(cluster)


def study(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    _describe_again(header)


def dataset(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    _describe_again(header)
