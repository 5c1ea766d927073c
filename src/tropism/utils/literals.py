"""The parser for values that are given as text.

It reads what Python, JSON and TOML print: numbers, words such as `true` and `None`, quoted text,
lists, tuples and tables. For settings it also reads calls, such as `Linear(1, 0)`.
"""

import json
import math
import re
from typing import Any

from tropism.utils.limits import NESTING

_KEYWORDS = {"true": True, "false": False, "none": None, "null": None}
_SCHEDULE_FIELDS = ("start", "end", "steps")
_NETWORKS = ("Network", "SoftTree")

_INTEGER = r"(?:0|[1-9][0-9]{0,2}(?:_[0-9]{3})+|[1-9][0-9]*)"
_TOKEN = re.compile(
    rf"""\s*(?:
        (?P<number>[+-]?(?:(?:{_INTEGER}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?
            |inf|Infinity|nan|NaN)(?![\w.]))
        |(?P<quoted>"(?:[^"\\]|\\.)*+"|'[^']*')
        |(?P<name>\w[\w.-]*)
        |(?P<mark>\S)
    )""",
    re.VERBOSE,
)


def read_value(text: str, *, calls: bool = False) -> Any:
    """Parse the whole text as a value, or return it unchanged if that fails.

    Comma-separated values give a tuple. With `calls`, a schedule or a network in Python syntax
    gives its dict form, as settings accept it.
    """
    try:
        parser = _Parser(text, calls)
        items = parser.items("", 0)
    except ValueError:
        return text
    if not items:
        return text
    return tuple(items) if len(items) > 1 or text.rstrip().endswith(",") else items[0]


class _Parser:
    """A recursive descent parser. It raises ValueError at text that it cannot read."""

    def __init__(self, text: str, calls: bool) -> None:
        tokens = [(str(x.lastgroup), x[0].strip()) for x in _TOKEN.finditer(text.strip())]
        self._tokens = [("mark", ""), *reversed(tokens)]  # The empty mark is the end of the text.
        self._calls = calls

    def _next(self) -> tuple[str, str]:
        return self._tokens.pop() if len(self._tokens) > 1 else self._tokens[0]

    def _accept(self, mark: str) -> bool:
        if matches := self._tokens[-1] == ("mark", mark):
            self._next()
        return matches

    def items(self, closing: str, depth: int, named: dict[Any, Any] | None = None) -> list[Any]:
        """Read values up to the closing mark. Those with a key go into `named`, if it is given."""
        if depth > NESTING:
            raise ValueError("The value is nested too deeply.")
        items = []
        while not self._accept(closing):
            if named is not None and self._tokens[-2:-1] in ([("mark", "=")], [("mark", ":")]):
                key = self._next()[1] if self._tokens[-1][0] == "name" else self._value(depth)
                self._next()
                if key in named:
                    raise ValueError("A key is given twice.")
                named[key] = self._value(depth)
            else:
                items.append(self._value(depth))
            if not self._accept(",") and self._tokens[-1] != ("mark", closing):
                raise ValueError("A comma is missing.")
        return items

    def _value(self, depth: int) -> Any:
        kind, token = self._next()
        if kind == "number":
            return _parse_number(token)
        if kind == "quoted":
            return json.loads(token) if token[0] == '"' else token[1:-1]
        if kind == "name" and self._calls and self._accept("("):
            return self._call(token.removeprefix("tropism."), depth + 1)
        if kind == "name" and token.lower() in _KEYWORDS:
            return _KEYWORDS[token.lower()]
        if token == "[":
            return self.items("]", depth + 1)
        if token == "(":
            return tuple(self.items(")", depth + 1))
        table: dict[Any, Any] = {}
        if token == "{" and not self.items("}", depth + 1, table):
            return table
        raise ValueError("A value is expected.")

    def _call(self, name: str, depth: int) -> dict[str, Any]:
        named: dict[str, Any] = {}
        values = self.items(")", depth, named)
        if name in _NETWORKS:
            if values:
                raise ValueError("A network's settings need their names.")
            return named
        fields = dict(zip(_SCHEDULE_FIELDS[: len(values)], values, strict=True))
        if fields.keys() & named.keys():
            raise ValueError("An argument is given twice.")
        return {"schedule": name.lower(), **fields, **named}


def _parse_number(token: str) -> int | float:
    if token.lstrip("+-").replace("_", "").isdigit():
        return int(token)
    if math.isinf(number := float(token)) and token[-1].isdigit():
        raise ValueError("The number is too large for a float.")
    return number
