"""Selects the format of an export by the suffix of its file."""

from collections.abc import Collection, Mapping
from pathlib import Path

import jax

from tropism.policy.actor import Actor
from tropism.policy.export.signature import Signature
from tropism.utils.errors import TropismError
from tropism.utils.optional import require_extra

_OTHER_FORMATS = {".safetensors", ".h", ".cc", ".cpp", ".hpp", ".ino", ".st", ".scl", ".fmu"}
"""Suffixes that promise another content. Any others, except `.c`, get ONNX."""


def export(
    actor: Actor,
    masked: Collection[str],
    path: Path,
    noisy: bool,
    valid: bool | None,
    max_items: int | Mapping[str, int] | None,
) -> None:
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in _OTHER_FORMATS:
        raise TropismError(
            f"{path} cannot be an ONNX file or a C file. Use a name such as policy.onnx, or "
            "policy.c, which also gives policy.h."
        )
    signature = Signature(actor, masked, noisy=noisy, narrow=suffix == ".c")
    with jax.default_matmul_precision("highest"):  # A GPU would round more than the file does.
        if suffix == ".c":
            from tropism.policy.export import to_c

            to_c.export(signature, path, max_items)
        elif max_items is not None:
            raise TropismError(
                "max_items is for C, and an ONNX file takes any number of items. Leave it out, or "
                "use a name such as policy.c."
            )
        else:
            require_extra("export", "Exporting as ONNX", "onnx", "onnxruntime")
            from tropism.policy.export import to_onnx

            to_onnx.export(signature, path, valid)
