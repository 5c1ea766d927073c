"""Writes a policy as an ONNX file. docs/export.md describes its inputs and outputs."""

import json
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnxruntime

from tropism.backends import onnx_ops
from tropism.backends.onnx_builder import Builder, Value
from tropism.nn.network import Network
from tropism.policy.export import verify
from tropism.policy.export.computation import write_policy
from tropism.policy.export.signature import Signature
from tropism.policy.export.tables import TableInputs
from tropism.spaces.problem import Problem
from tropism.utils.errors import TropismError
from tropism.utils.files import write_atomically


def export(signature: Signature, path: Path, valid: bool | None) -> None:
    if valid is None:
        valid = bool(signature.masked or signature.tables or signature.actions.continuous.any())
    data, steps = _build_model(signature, valid), verify.record_episodes(signature)
    verify.require_same_actions(signature, steps, _play(signature, data, steps), "In ONNX Runtime")
    write_atomically(path, data)


class _Writer(Builder):
    format = "ONNX"

    def __init__(self, tables: list[TableInputs]) -> None:
        super().__init__()
        names = ", ".join(f"rows{i}" for i in range(len(tables)))
        self._rows = dict(zip(tables, jax.export.symbolic_shape(names), strict=True))

    def rows(self, table: TableInputs) -> Any:
        return self._rows[table]

    def item_input(self, name: str, table: TableInputs, shape: tuple[int, ...], dtype: Any) -> Any:
        axis = f"items.{table.table.name}"
        return self.padded_input(name, axis, (self.rows(table), *shape), dtype)

    def translate(self, function: Callable[..., Any], *values: Any) -> list[Value]:
        return onnx_ops.translate(self, function, *values)


def _build_model(signature: Signature, valid: bool) -> bytes:
    writer = _Writer(signature.tables)
    for name, value in write_policy(signature, writer).items():
        if valid or name != "valid":
            writer.output(name, value)
    problem = Problem(signature.space, signature.actions, 1)
    settings = Network(**problem.reading).to_json()
    properties = {
        "observation_space": json.dumps(signature.space.to_json()),
        "action_space": json.dumps(signature.actions.to_json()),
        "reading": json.dumps({x: settings[x] for x in problem.reading}),
        "masked": json.dumps(sorted(signature.masked)),
    }
    version = metadata.version("tropism")
    model = writer.model(properties, producer_name="tropism", producer_version=version)
    return model.SerializeToString()


def _play(signature: Signature, data: bytes, steps: list[verify.Step]) -> Iterator[verify.Arrays]:
    """Yield the file's actions at each step, for which it keeps its own carry."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors have no narrower base class.
        raise TropismError(f"ONNX Runtime cannot run this policy: {error}") from None
    names = [x.name for x in session.get_outputs() if x.name != "valid"]
    zeros = np.zeros((verify.EPISODES, signature.carry_size), np.float32)
    carry = {"carry": zeros} if signature.carry_size else {}
    for step in steps:
        outputs = dict(zip(names, session.run(names, step.inputs | carry), strict=True))
        carry = {"carry": outputs["next_carry"]} if carry else {}
        yield outputs
