"""Arithmetic on an FMU's variables, as text. Nothing in such a text is run as Python."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from tropism.utils.errors import TropismError

Formula = Callable[[Mapping[str, Any]], Any]

_LONGEST = 2000
_FUNCTIONS: dict[str, Any] = {
    x.__name__: x
    for x in (abs, min, max, math.sqrt, math.exp, math.log, math.sin, math.cos, math.tanh)
}
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_POWER_OUTSIDE_QUOTES = re.compile(r"""("[^"]*"|'[^']*')|\^""")


def parse(text: str, role: str, require_scalar: Callable[[str], None]) -> Formula:
    """Return the function that a text describes. `require_scalar` checks each name in it."""

    def build(node: ast.AST) -> Formula:
        match node:
            case ast.Constant(value=bool() | int() | float() as number):
                constant = number if isinstance(number, bool) else float(number)
                return lambda _: constant
            case ast.Name(id="true" | "false" as word):
                return lambda _: word == "true"
            case ast.Constant(value=str(name)):
                return variable(name)
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if (
                name in _FUNCTIONS
            ):
                return apply(_FUNCTIONS[name], *arguments)
            case ast.Name() | ast.Attribute() | ast.Subscript() | ast.Call(func=ast.Name(id="der")):
                return variable(ast.unparse(node).replace(" ", ""))
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return apply(_OPERATORS[type(op)], operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return apply(_OPERATORS[type(op)], left, right)
            case ast.Compare(ops=ops) if all(type(op) in _OPERATORS for op in ops):
                sides = zip(ops, [node.left, *node.comparators], node.comparators, strict=False)
                tests = [apply(_OPERATORS[type(op)], *pair) for op, *pair in sides]
                return lambda values: all(test(values) for test in tests)
            case ast.BoolOp(op=op, values=operands):
                combine, parts = all if isinstance(op, ast.And) else any, [*map(build, operands)]
                return lambda values: combine(part(values) for part in parts)
            case ast.IfExp():
                test, yes, no = map(build, (node.test, node.body, node.orelse))
                return lambda values: yes(values) if test(values) else no(values)
        raise TropismError(
            f"{role} cannot contain {ast.unparse(node)!r}. Use variables, numbers with a decimal "
            f"point, arithmetic, comparisons and these functions: {', '.join(_FUNCTIONS)}."
        )

    def variable(name: str) -> Formula:
        require_scalar(name)
        return operator.itemgetter(name)

    def apply(function: Callable[..., Any], *operands: ast.AST) -> Formula:
        parts = [*map(build, operands)]
        return lambda values: function(*(part(values) for part in parts))

    if len(text) > _LONGEST:
        raise TropismError(f"{role} has over {_LONGEST:,} characters. Write it as a function.")
    source = _POWER_OUTSIDE_QUOTES.sub(lambda match: match[1] or "**", text)
    try:
        formula = build(ast.parse(f"({source}\n)", mode="eval").body)
    except (SyntaxError, ValueError, OverflowError, RecursionError) as error:
        raise TropismError(
            f"{role} cannot be read as a formula: {getattr(error, 'msg', error)}. It is {text!r}. "
            "Put a variable with an unusual name in quotes."
        ) from None

    def evaluate(values: Mapping[str, Any]) -> Any:
        try:
            return formula(values)
        except (ArithmeticError, TypeError, ValueError) as error:
            raise TropismError(
                f"{role}, {text!r}, failed at time {values['time']:g}: {error}."
            ) from None

    return evaluate
