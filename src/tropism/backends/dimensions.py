"""Sizes that are symbolic while a function is traced, and are computed when its graph runs."""

import ast
from collections.abc import Callable, Mapping
from typing import Any

import jax

from tropism.backends.tracing import Unsupported

_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}


def is_symbolic(*sizes: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def evaluate(
    size: Any, symbols: Mapping[str, str], constant: Callable[[int], str], node: Callable[..., str]
) -> str:
    """Return the name of a tensor that holds a size, which JAX prints as a polynomial."""

    def visit(part: ast.AST) -> str:
        match part:
            case ast.Name(id=name):
                return symbols[name]
            case ast.Constant(value=int(number)):
                return constant(number)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return node("Neg", visit(operand))
            case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
                return node(_OPERATORS[type(operator)], visit(left), visit(right))
        raise Unsupported(f"size {size}")

    return visit(ast.parse(str(size).replace("^", "**"), mode="eval").body)
