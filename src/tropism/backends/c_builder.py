"""Writes the body of a C function as loops of fixed length, over arrays of fixed size."""

import contextlib
import dataclasses
import itertools
import math
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tropism.backends import c_scalars
from tropism.backends.c_scalars import c_type, literal
from tropism.core.types import HostArray

Shape = tuple[int, ...]
Index = int | str
"""A position along one axis: a number, or a C expression."""

_TEMPORARY = re.compile(r"@\d+")
_LONGEST_EXPRESSION = 120


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An array as the C expression for its element at any index. Nothing is computed until used."""

    shape: Shape
    dtype: np.dtype[Any]
    at: Callable[[Sequence[Index]], str]
    computed: bool = False
    """Whether the expression does more than read memory, so that repeating it costs time."""
    memory: str | None = None
    """The C array that holds the elements in order, if there is one."""
    uniform: Any = None
    """The value of every element, if they are one known constant."""

    def indexed(self, shape: Sequence[int], source: Callable[..., Sequence[Index]]) -> "Tensor":
        """Return the tensor whose element at an index is this one's at `source(index)`."""
        return dataclasses.replace(
            self, shape=tuple(shape), at=lambda index: self.at(source(index)), memory=None
        )


def linear(terms: Sequence[Index], factors: Sequence[int], offset: int = 0) -> Index:
    """Return the index `offset + sum(term * factor)`, with its constants added up."""
    pairs = [(term, int(factor)) for term, factor in zip(terms, factors, strict=True) if factor]
    offset += sum(term * factor for term, factor in pairs if isinstance(term, int))
    parts = [
        term if factor == 1 else f"{factor} * {term if term.isidentifier() else f'({term})'}"
        for term, factor in pairs
        if isinstance(term, str)
    ]
    return " + ".join([*parts, str(offset)] if offset else parts) if parts else int(offset)


def in_memory(name: str, shape: Sequence[int], dtype: Any) -> Tensor:
    strides = [math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape)]
    return Tensor(
        tuple(shape), np.dtype(dtype), lambda i: f"{name}[{linear(i, strides)}]", memory=name
    )


def initializer(array: HostArray) -> str:
    """Write an array's values in nested braces, or a scalar's value alone."""
    if not array.ndim:
        return literal(array[()])
    return "{" + ", ".join(map(literal if array.ndim == 1 else initializer, array)) + "}"


def wrapped(text: str) -> str:
    """Break a long list into indented lines."""
    indent = {"initial_indent": "    ", "subsequent_indent": "    "}
    return textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False, **indent)  # type: ignore[arg-type]


@dataclasses.dataclass
class _Statement:
    lines: list[str] = dataclasses.field(default_factory=list)
    targets: set[str] = dataclasses.field(default_factory=set)
    """The arrays and variables that it assigns to."""

    @property
    def temporaries(self) -> list[str]:
        return _TEMPORARY.findall("".join(self.lines))


class Source(NamedTuple):
    definitions: str
    """The constants and the functions that the body uses."""
    body: str
    stack_bytes: int
    """The size of the body's local arrays, where a `long` has four bytes."""


class Builder:
    def __init__(self) -> None:
        self._statements: list[_Statement] = []
        self._depth = 0
        self._temporaries: dict[str, tuple[np.dtype[Any], int]] = {}
        self._constants: dict[tuple[str, bytes], tuple[str, HostArray]] = {}
        self._functions: dict[str, str] = {}

    def constant(self, array: Any) -> Tensor:
        """Return a constant, which stores each axis along which it does not vary only once."""
        array = kept = np.asarray(array)
        c_type(array.dtype)
        for axis in range(array.ndim if array.size else 0):
            first = kept.take([0], axis)
            kept = first if (kept == first).all() else kept
        if kept.size <= 1:
            value = kept.flat[0] if kept.size else np.zeros((), array.dtype)[()]
            text = f"({literal(value)})" if literal(value)[0] == "-" else literal(value)
            return Tensor(array.shape, array.dtype, lambda _: text, uniform=value)
        key, new = (kept.dtype.name, kept.tobytes()), (f"constant{len(self._constants)}", kept)
        stored = in_memory(self._constants.setdefault(key, new)[0], kept.shape, array.dtype)
        return stored if kept.shape == array.shape else stored.indexed(array.shape, list)

    def temporary(self, shape: Sequence[int], dtype: Any) -> Tensor:
        name = f"@{len(self._temporaries)}"
        self._temporaries[name] = np.dtype(dtype), max(math.prod(shape), 1)
        return in_memory(name, shape, dtype)

    def call(self, name: str, dtype: Any, *arguments: str) -> str:
        """Return the expression for an operation of `c_scalars` on values of this dtype."""
        return self._use(c_scalars.operation(name, np.dtype(dtype), len(arguments)), arguments)

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        if x.dtype == dtype:
            return x
        operation = c_scalars.conversion(x.dtype, np.dtype(dtype))
        return self.compute(x.shape, dtype, lambda index: self._use(operation, [x.at(index)]))

    def _use(self, operation: c_scalars.Operation, arguments: Sequence[str]) -> str:
        if operation.function:
            self._functions[operation.function] = operation.definition
        return operation.template.format(*arguments)

    def compute(self, shape: Sequence[int], dtype: Any, at: Callable[..., str]) -> Tensor:
        """Return a tensor of expressions. It is stored only if they have become long."""
        x = Tensor(tuple(shape), np.dtype(dtype), at, computed=True)
        return self.copy(x) if len(at([0] * len(shape))) > _LONGEST_EXPRESSION else x

    def stored(self, x: Tensor) -> Tensor:
        """Return the same values in a form that is cheap to read more than once."""
        return self.copy(x) if x.computed else x

    def copy(self, x: Tensor) -> Tensor:
        return self.fill(self.temporary(x.shape, x.dtype), x.at)

    def fill(self, target: Tensor, at: Callable[..., str]) -> Tensor:
        for index in self.loops(target.shape):
            self.assign(target.at(index), at(index))
        return target

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if x.memory is not None:
            return in_memory(x.memory, shape, x.dtype)
        if x.uniform is not None:
            return dataclasses.replace(x, shape=tuple(shape))
        if [n for n in x.shape if n != 1] != [n for n in shape if n != 1]:
            return self.reshape(self.copy(x), shape)

        def source(index: Sequence[Index]) -> list[Index]:
            moving = (i for i, size in zip(index, shape, strict=True) if size != 1)
            return [0 if size == 1 else next(moving) for size in x.shape]

        return x.indexed(shape, source)

    def loops(self, shape: Sequence[int]) -> Iterator[list[Index]]:
        """Yield the index once, within a loop for each axis, or never if an axis is empty."""
        if all(shape):
            with contextlib.ExitStack() as blocks:
                index: list[Index] = []
                for size in shape:
                    i = f"i{self._depth}"
                    if size > 1:
                        blocks.enter_context(self.block(f"for (long {i} = 0; {i} < {size}; {i}++)"))
                    index.append(i if size > 1 else 0)
                yield index

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self._write(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self._statements[-1].lines.append("    " * self._depth + "}")

    def assign(self, target: str, value: str) -> None:
        self._write(f"{target} = {value};")
        self._statements[-1].targets.add(target.partition("[")[0])

    def _write(self, line: str) -> None:
        if not self._depth:
            self._statements.append(_Statement())
        self._statements[-1].lines.append("    " * self._depth + line)

    def source(self) -> Source:
        """Return the code, without anything that no result depends on."""
        statements = self._needed_statements()
        names, arrays = self._share_arrays(statements)
        lines = [f"{c_type(dtype)} {name}[{size}];" for name, (dtype, size) in arrays.items()]
        lines += ["", *(line for statement in statements for line in statement.lines)]
        body = _TEMPORARY.sub(lambda match: names[match[0]], "\n".join(lines))
        used = set(re.findall(r"\w+", body))
        definitions = [
            f"static const {c_type(x.dtype)} {name}[{x.size}] = {{\n"
            f"{wrapped(', '.join(map(literal, x.flat)))}\n}};"
            for name, x in self._constants.values()
            if name in used
        ]
        definitions += [text for name, text in self._functions.items() if name in used]
        stack = sum(
            max(dtype.itemsize, 4 * (dtype.kind == "f")) * n for dtype, n in arrays.values()
        )
        return Source("\n\n".join(definitions), textwrap.indent(body, "    "), stack)

    def _needed_statements(self) -> list[_Statement]:
        needed, statements = set[str](), []
        for statement in reversed(self._statements):
            if any(x in needed or x not in self._temporaries for x in statement.targets):
                needed.update(statement.temporaries)
                statements.append(statement)
        return statements[::-1]

    def _share_arrays(
        self, statements: list[_Statement]
    ) -> tuple[dict[str, str], dict[str, tuple[np.dtype[Any], int]]]:
        """Give temporaries whose lifetimes do not overlap the same C array, to save stack.

        Return the array of each temporary, and the dtype and the size of each array.
        """
        lifetimes: dict[str, range] = {}
        for time, statement in enumerate(statements):
            for name in statement.temporaries:
                lifetimes[name] = range(lifetimes.get(name, range(time, 0)).start, time + 1)
        arrays: dict[str, tuple[np.dtype[Any], int]] = {}
        names, busy = dict[str, str](), dict[str, set[int]]()
        fresh = (f"t{i}" for i in itertools.count())
        for name in sorted(lifetimes, key=lambda name: -self._temporaries[name][1]):
            dtype, size = self._temporaries[name]
            free = (
                x for x in arrays if arrays[x][0] == dtype and busy[x].isdisjoint(lifetimes[name])
            )
            names[name] = array = next(free, None) or next(fresh)
            arrays.setdefault(array, (dtype, size))
            busy.setdefault(array, set()).update(lifetimes[name])
        return names, arrays
