"""The structs of a policy in C, with a valid name for each member. docs/c.md describes them."""

import dataclasses
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from tropism.backends.c_builder import Tensor
from tropism.backends.c_scalars import c_type
from tropism.policy.export.signature import Signature
from tropism.policy.export.tables import UNLIMITED, TableInputs
from tropism.spaces import paths
from tropism.spaces.leaf import Leaf
from tropism.utils import limits
from tropism.utils.errors import TropismError, suggest
from tropism.utils.parsing import read_count

_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t
char16_t char32_t class co_await co_return co_yield compl concept const const_cast consteval
constexpr constinit continue decltype default delete do double dynamic_cast else enum explicit
export extern false float for friend goto if inline int long mutable namespace new noexcept not
not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires
restrict return short signed sizeof static static_assert static_cast struct switch template this
thread_local throw true try typedef typeid typename typeof typeof_unqual union unsigned using
virtual void volatile wchar_t while xor xor_eq"""
_MACROS = """complex errno i386 imaginary linux math_errhandling noreturn stderr stdin stdout unix
BUFSIZ DOMAIN EDOM EOF ERANGE HUGE I INFINITY MAXFLOAT NAN NULL OVERFLOW PLOSS SING TLOSS UNDERFLOW
(FP|HUGE|M|MATH|SEEK|EXIT|FLT|DBL)_[A-Z0-9][A-Za-z0-9_]*(?<!_) [A-Z0-9]+_(MIN|MAX)"""
_RESERVED = re.compile("|".join(f"{_KEYWORDS} {_MACROS}".split()))
"""The keywords of C and C++, and the macros of compilers and of the usual headers."""
_LONGEST_NAME = 56
"""C99 lets a compiler ignore a name's characters after the 63rd."""


def identifier(text: str) -> str:
    """Turn any text into a name that is valid in C and in C++."""
    letters = (x for x in unicodedata.normalize("NFKD", text) if not unicodedata.combining(x))
    plain = "".join(x if x.isascii() or not x.isalnum() else f"u{ord(x):04x}" for x in letters)
    name = re.sub(r"[^A-Za-z0-9]+", "_", plain)[:_LONGEST_NAME].strip("_")
    name = name if name[:1].isalpha() else f"field_{name}".rstrip("_")
    return f"{name}_" if _RESERVED.fullmatch(name) else name


def quoted(text: str) -> str:
    """Quote text for a comment, which it then can neither end nor change by a trigraph."""
    return re.sub(r"[*?]", lambda match: f"\\u{ord(match[0]):04x}", json.dumps(text))


def _unique_names(wanted: Mapping[str, str], taken: Collection[str]) -> dict[str, str]:
    """Give each key a different identifier. A text that already is one keeps it."""
    names, used = {}, set(taken)
    for key in sorted(wanted, key=lambda key: identifier(wanted[key]) != wanted[key]):
        name, number = (stem := identifier(wanted[key])), 1
        while name in used:
            name = f"{stem.rstrip('_')}_{(number := number + 1)}"
        used.add(name)
        names[key] = name
    return names


@dataclasses.dataclass
class Member:
    key: str
    """The name of the same input or output in an ONNX file."""
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    comment: str
    capacity: str = ""
    """For a field of a set's items, the macro for the length of the first axis."""

    @property
    def storage(self) -> np.dtype[Any]:
        """The dtype that has the member's layout on this machine."""
        own = {"bool": "B", "int32": "l", "uint32": "L"}
        return np.dtype(own.get(self.dtype.name, self.dtype))

    @property
    def declaration(self) -> str:
        sizes = [self.capacity, *self.shape[1:]] if self.capacity else self.shape
        kind = c_type(np.dtype(np.uint8) if self.dtype.kind == "b" else self.dtype)
        return f"{kind} {self.name}{''.join(f'[{size}]' for size in sizes)};"

    def tensor(self, struct: str) -> Tensor:
        """Return the member of the struct that this pointer points to. Flags are bytes."""
        dtype, name = np.dtype(np.uint8) if self.dtype.kind == "b" else self.dtype, self.name
        return Tensor(
            self.shape, dtype, lambda i: f"{struct}->{name}{''.join(f'[{k}]' for k in i)}"
        )


def struct_dtype(members: Iterable[Member]) -> np.dtype[Any]:
    return np.dtype([(x.key, x.storage, x.shape) for x in members], align=True)


class Interface:
    """The members of the input and of the action, and the macros for the sizes of sets."""

    def __init__(self, signature: Signature, prefix: str) -> None:
        self.prefix, self.guard = prefix, f"{prefix.upper()}_H"
        self._signature, tables = signature, signature.tables
        wanted = {x.count: f"{prefix}_max_{paths.short(x.table.name)}".upper() for x in tables}
        macros = _unique_names(wanted, [])
        self.capacities = {macros[x.count]: x.most for x in tables}
        inputs = [self._field(leaf) for leaf in signature.leaves]
        for table in tables:
            inputs += self._table(table, macros[table.count])
        for name, size in signature.mask_inputs.values():
            comment = f"{quoted(name)}: for each option, 0 if it is illegal, and otherwise 1"
            inputs.append(Member(name, name, (size,), np.dtype(bool), comment))
        if size := signature.noise_size:
            comment = "Fresh uniform random numbers, strictly between 0 and 1"
            inputs.append(Member("noise", "noise", (size,), np.dtype(np.float32), comment))
        actions = [self._field(leaf) for leaf in signature.actions.parts]
        taken = [self.guard, f"{prefix.upper()}_NO_SELF_TEST", *self.capacities]
        self.inputs, self.actions = (_with_identifiers(x, taken) for x in (inputs, actions))

    def _field(self, leaf: Leaf) -> Member:
        short, comment = paths.short(leaf.name), f"{quoted(leaf.name)}: {leaf.describe()}"
        if labels := getattr(leaf, "labels", ()):
            comment += f", an index into {quoted(''.join(labels))}"
        if leaf.missing is not None:
            comment += f"; {leaf.missing:.17g} means no reading".replace("nan", "NAN")
        name = leaf.name if short[:1].isdigit() else short
        return Member(leaf.name, name, leaf.shape, self._signature.dtype(leaf), comment)

    def _table(self, inputs: TableInputs, macro: str) -> list[Member]:
        name, index = inputs.table.name, np.dtype(inputs.index_dtype)
        members = [self._field(leaf) for leaf in inputs.table.leaves]
        if inputs.index:
            kind, shape = inputs.index.partition(".")[0], inputs.arrays[inputs.index][0]
            what = "the rows that each edge joins" if shape else "the row that each item belongs to"
            comment = f"In {quoted(str(inputs.outer))}, {what}"
            members.append(
                Member(inputs.index, f"{paths.short(name)}_{kind}", shape, index, comment)
            )
        for member in members:
            member.shape, member.capacity = (inputs.most, *member.shape), macro
        comment = f"The number of items in {quoted(name)}. Later rows are ignored"
        return [Member(inputs.count, f"{paths.short(name)}_count", (), index, comment), *members]


def _with_identifiers(members: list[Member], taken: list[str]) -> dict[str, Member]:
    names = _unique_names({x.key: x.name for x in members}, taken)
    return {x.key: dataclasses.replace(x, name=names[x.key]) for x in members}


def limit_items(signature: Signature, max_items: int | Mapping[str, int] | None) -> None:
    """Lower each table's `most` to the stated size, and raise if a table then still has none."""
    tables = {x.table.name: x for x in signature.tables}
    stated: dict[str, Any] = dict.fromkeys(tables, max_items) if max_items is not None else {}
    if isinstance(max_items, Mapping):
        stated = {}
        for path, count in max_items.items():
            if (name := paths.find(path, tables)) is None:
                hint = suggest(path, map(paths.short, tables)) if tables else "It has none."
                raise TropismError(
                    f"max_items names {path!r}, which is not a set of the observation whose size "
                    f"varies. {hint}"
                )
            stated[name] = count
    texts = {x.name: x.space.max_length for x in signature.space.given if hasattr(x, "characters")}  # type: ignore[attr-defined]
    for name, count in (texts | stated).items():
        most = min(tables[name].most, read_count("max_items", count))
        limits.require_at_most(f"max_items for {name}", most, limits.ITEMS, "Lower it.")
        tables[name].most = most
    if unlimited := [paths.short(name) for name, x in tables.items() if x.most == UNLIMITED]:
        raise TropismError(
            f"C needs a largest size for each set, and {', '.join(unlimited)} can have any number "
            f"of items. Pass max_items, as in max_items={dict.fromkeys(unlimited, 20)} or "
            "--max-items 20."
        )
