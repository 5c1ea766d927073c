"""Writes a policy as a C99 source file and its header. docs/c.md describes them."""

import re
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from tropism.backends import c_indexing, c_ops
from tropism.backends.c_builder import Builder, Tensor, in_memory, initializer, wrapped
from tropism.backends.c_scalars import literal
from tropism.core.types import HostArray
from tropism.policy.export import c_compiler, verify
from tropism.policy.export.c_interface import (
    Interface,
    Member,
    identifier,
    limit_items,
    struct_dtype,
)
from tropism.policy.export.computation import write_policy
from tropism.policy.export.signature import Signature
from tropism.policy.export.tables import TableInputs
from tropism.utils import limits
from tropism.utils.errors import TropismError, warn
from tropism.utils.files import write_atomically

_MARK = "/* A policy, exported by Tropism"
"""The beginning of both files, by which a file is known to be an earlier export."""
_TEST_STEPS, _TEST_BYTES = 8, 4096
"""The self-test has this many steps, or fewer if their inputs would be larger than this."""

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("tropism.policy.export", "templates"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def export(signature: Signature, path: Path, max_items: int | Mapping[str, int] | None) -> None:
    header = path.with_suffix(".h")
    if re.search(r"""["'\\?\x00-\x1f]""", header.name):
        raise TropismError(f"C cannot include a file called {header.name!r}. Use a plainer name.")
    for file in filter(Path.exists, (path, header)):
        if not file.is_file() or (file.stat().st_size and _MARK.encode() not in file.read_bytes()):
            raise TropismError(
                f"The export would replace {file}, which Tropism did not write. Use another name."
            )
    limit_items(signature, max_items)
    interface = Interface(signature, identifier(path.stem).rstrip("_"))
    source = _Writer(interface).write(signature).source()
    remedy = "Lower max_items, use a smaller network, or export as ONNX."
    limits.require_at_most("Bytes of stack in C", source.stack_bytes, limits.C_STACK_BYTES, remedy)

    steps = verify.record_episodes(signature)
    inputs = _pack(interface.inputs, [step.inputs for step in steps])
    values = {
        "mark": f"{_MARK} {metadata.version('tropism')}.",
        "header": header.name,
        "interface": interface,
        "name": interface.prefix,
        "carry_size": signature.carry_size,
        "source": source,
        **_self_test(signature, interface, steps, inputs),
    }
    texts = [_templates.get_template(f"policy.{x}.jinja").render(values) for x in "hc"]
    if compiler := c_compiler.find():
        harness = _templates.get_template("check.c.jinja").render(values, steps=len(steps))
        files = {header.name: texts[0], "policy.c": texts[1], "check.c": harness}
        results = c_compiler.run(compiler, files, inputs.T.tobytes())
        verify.require_same_actions(signature, steps, _unpack(interface, results), "In C")
    for target, text in zip((header, path), texts, strict=True):
        write_atomically(target, text.encode())
    if not compiler:
        warn(
            f"No C compiler was found, so {path} was not compared with the policy. Call "
            f"{interface.prefix}_self_test() where you compile it, or install GCC or Clang and "
            "export again.",
            stacklevel=4,
        )


class _Writer(Builder):
    format = "C"

    def __init__(self, interface: Interface) -> None:
        super().__init__()
        self._interface = interface

    def write(self, signature: Signature) -> Builder:
        outputs = write_policy(signature, self)
        for name, member in self._interface.actions.items():
            self.fill(member.tensor("action"), outputs[name].at)
        self.assign("valid", outputs["valid"].at([]))
        if signature.carry_size:  # It is written last, and from a copy, since the rest reads it.
            carry = self.copy(outputs["next_carry"])
            self.fill(self.input("carry", carry.shape, carry.dtype), carry.at)
        return self

    def input(self, name: str, shape: tuple[int, ...], dtype: Any) -> Tensor:
        if name == "carry":
            return in_memory("state->carry", shape, dtype)
        return self.cast(self._interface.inputs[name].tensor("input"), dtype)

    def rows(self, table: TableInputs) -> int:
        return table.most + 1

    def item_input(self, name: str, table: TableInputs, shape: tuple[int, ...], dtype: Any) -> Any:
        config = [(0, 1, 0)] + [(0, 0, 0)] * len(shape)
        zero = self.constant(np.zeros((), dtype))
        return c_indexing.pad(self, self.input(name, shape, dtype), zero, config)

    def translate(self, function: Callable[..., Any], *values: Any) -> list[Tensor]:
        return [self.stored(x) for x in c_ops.translate(self, function, *values)]


def _pack(members: Mapping[str, Member], steps: list[verify.Arrays]) -> HostArray:
    """Return a struct for each step and episode. Rows beyond a set's items are zeros."""
    structs = np.zeros((len(steps), verify.EPISODES), struct_dtype(members.values()))
    for i, arrays in enumerate(steps):
        for key, x in arrays.items():
            structs[key][i][tuple(map(slice, x.shape))] = x
    return structs


def _unpack(interface: Interface, data: bytes) -> list[verify.Arrays]:
    """Read what check.c writes, and return the outputs of each step."""
    layout = [("action", struct_dtype(interface.actions.values())), ("valid", np.uint8)]
    results = np.frombuffer(data, layout).reshape(verify.EPISODES, -1).T
    return [
        {"valid": x["valid"], **{k: x["action"][k] for k in interface.actions}} for x in results
    ]


def _self_test(
    signature: Signature, interface: Interface, steps: list[verify.Step], inputs: HostArray
) -> dict[str, Any]:
    """Return the text of the first steps of one episode, for the template of the self-test."""
    count = min(max(_TEST_BYTES // inputs.itemsize, 2), _TEST_STEPS)
    legal = np.array([step.legal for step in steps[:count]])
    episode = legal.sum(0).argmax()
    actions = _pack(interface.actions, [step.actions for step in steps[:count]])[:, episode]
    recorded, valid = inputs[:count, episode].copy(), legal[:, episode].astype(int).tolist()
    # A last step with a reading of NaN shows that the compiler has kept the checks of inputs.
    readings = (x.name for x in signature.leaves if x.missing is None)
    if key := next((x for x in readings if recorded.dtype[x].base.kind == "f"), None):
        recorded, actions = (np.concatenate([x, x[-1:]]) for x in (recorded, actions))
        recorded[key][-1], valid = np.nan, [*valid, 0]

    checks = []
    for leaf in signature.actions.parts:
        member = interface.actions[leaf.name]
        largest = abs(actions[leaf.name].astype(float)).max(0)
        allowed = np.broadcast_to(leaf.tolerance(largest, verify.TOLERANCE), leaf.shape)
        kind = np.float64 if member.dtype.itemsize == 8 else np.float32
        for index in np.ndindex(leaf.shape):
            element = member.name + "".join(f"[{i}]" for i in index)
            exact = member.dtype.kind != "f" and allowed[index] < 1
            checks.append((element, None if exact else literal(kind(allowed[index]))))
    return {
        "recorded_inputs": _structs(interface.inputs, recorded),
        "recorded_actions": _structs(interface.actions, actions),
        "recorded_valid": valid,
        "checks": checks,
    }


def _structs(members: Mapping[str, Member], structs: HostArray) -> str:
    def one(struct: Any) -> str:
        values = (
            initializer(np.asarray(struct[key]).astype(x.dtype)) for key, x in members.items()
        )
        return wrapped("{" + ", ".join(values) + "},")

    return "\n".join(map(one, structs))
