"""C's types, literals and operations for single values. They need no header but `math.h`."""

from typing import Any, NamedTuple

import numpy as np

from tropism.backends.tracing import Unsupported

_TYPES = {
    "bool": "_Bool",
    "float16": "float",
    "float32": "float",
    "float64": "double",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "long",  # An int has only 16 bits on some controllers.
    "uint32": "unsigned long",
    "int64": "long long",
    "uint64": "unsigned long long",
}
_SUFFIXES = {"uint32": "UL", "int64": "LL", "uint64": "ULL"}

_SAME_NAME = (
    "acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor "
    "lgamma log log1p pow sin sinh sqrt tan tanh"
)
_OTHER_NAME = {"abs": "fabs", "rem": "fmod", "round_even": "rint", "round_away": "round"}
_LIBRARY = {name: name for name in _SAME_NAME.split()} | _OTHER_NAME
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_COMPARISONS = {"eq": "==", "ne": "!=", "ge": ">=", "gt": ">", "le": "<=", "lt": "<"}
_LOGIC = {"and": "&&", "or": "||", "xor": "!=", "max": "||", "min": "&&"}

# In the bodies of functions, {T} is the type and {f} the suffix of a float.
_FLOAT_BODIES = {
    "max": "return a < b || b != b ? b : a;",
    "min": "return a > b || b != b ? b : a;",
    "is_finite": "return fabs{f}(a) < INFINITY;",
    "logistic": "return 1 / (1 + exp{f}(-a));",
    "rsqrt": "return 1 / sqrt{f}(a);",
    "sign": "return a > 0 ? 1 : a < 0 ? -1 : a;",
    "square": "return a * a;",
    "ranks_above": "return a > b || (a != a && b == b);",
    "ranks_below": "return a < b || (a != a && b == b);",
}
_TANH = """/* A minimax fit on -8 to 8, with a relative error below 4e-7. tanhf is far slower. */
float s = a * a;
float p = 1 + s * (0.13446793f + s * (3.5743108e-3f + s * (2.193908e-5f + s * 1.5292393e-8f)));
float q = 1 + s * (0.4678012f + s * (2.6174795e-2f + s * (3.4157143e-4f + s * 8.547668e-7f)));
return a * p / q;"""
TANH_RANGE = 8.0
"""The operation `tanh_in_range` needs an argument that is clipped to this magnitude."""

# Overflow is undefined for signed types, so their arithmetic is unsigned, in the type {U}.
# Comparisons are functions too, since compilers warn of those whose result the types decide.
_INTEGER_BODIES = {
    "add": "return ({T})(({U})a + ({U})b);",
    "sub": "return ({T})(({U})a - ({U})b);",
    "mul": "return ({T})(({U})a * ({U})b);",
    "neg": "return ({T})(0 - ({U})a);",
    "square": "return ({T})(({U})a * ({U})a);",
    "abs": "return a > 0 ? a : ({T})(0 - ({U})a);",
    "sign": "return ({T})(a > 0 ? 1 : a ? -1 : 0);",
    "div": "return b == 0 ? ({T})-1 : b > 0 || b != ({T})-1 ? ({T})(a / b) : ({T})(0 - ({U})a);",
    "rem": "return b == 0 ? a : b > 0 || b != ({T})-1 ? ({T})(a % b) : ({T})0;",
    "max": "return a < b ? b : a;",
    "min": "return a > b ? b : a;",
    "and": "return ({T})(a & b);",
    "or": "return ({T})(a | b);",
    "xor": "return ({T})(a ^ b);",
    "not": "return ({T})~a;",
    "ranks_above": "return a > b;",
    "ranks_below": "return a < b;",
} | {name: f"return a {sign} b;" for name, sign in _COMPARISONS.items()}
_PREDICATES = {*_COMPARISONS, "is_finite", "ranks_above", "ranks_below"}

ELEMENTWISE = {*_LIBRARY, *_ARITHMETIC, *_FLOAT_BODIES, *_INTEGER_BODIES}
"""The names of the operations that `operation` knows, for at least one kind of value."""


class Operation(NamedTuple):
    """A C expression as a format string, and the function that it calls, if that needs defining."""

    template: str
    function: str = ""
    definition: str = ""


def c_type(dtype: Any) -> str:
    if str(dtype) not in _TYPES:
        raise Unsupported(str(dtype))
    return _TYPES[str(dtype)]


def literal(value: Any) -> str:
    """Write a NumPy scalar with the fewest digits that give the same value."""
    if value.dtype.kind != "f":
        suffix = _SUFFIXES.get(value.dtype.name, "")
        lowest = value.dtype.kind == "i" and value == np.iinfo(value.dtype).min
        # The magnitude of a type's lowest value does not fit that type.
        return f"{int(value) + 1}{suffix} - 1" if lowest else f"{int(value)}{suffix}"
    if not np.isfinite(value):
        return "NAN" if np.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return str(value) if value.dtype == np.float64 else f"{np.float32(value)!s}f"


def operation(name: str, dtype: np.dtype[Any], arity: int) -> Operation:
    """Return an elementwise operation on values of one dtype, with JAX's results for NaN."""
    arguments = ", ".join("{}" for _ in range(arity))
    if dtype.kind == "b" and name in _LOGIC:
        return Operation(f"({{}} {_LOGIC[name]} {{}})")
    if dtype.kind == "b" and name == "not":
        return Operation("(!{})")
    suffix = "" if dtype == np.float64 else "f"
    if dtype.kind == "f":
        if sign := _ARITHMETIC.get(name) or _COMPARISONS.get(name):
            return Operation(f"({{}} {sign} {{}})")
        if name == "neg":
            return Operation("(-{})")
        if name in _LIBRARY:
            return Operation(f"{_LIBRARY[name]}{suffix}({arguments})")
    bodies = _FLOAT_BODIES | {"tanh_in_range": _TANH} if dtype.kind == "f" else _INTEGER_BODIES
    if name not in bodies:
        raise Unsupported(name)
    kind, unsigned = c_type(dtype), "unsigned long long" if dtype.itemsize == 8 else "unsigned long"
    body = bodies[name].format(T=kind, U=unsigned, f=suffix)
    return _function(name, "_Bool" if name in _PREDICATES else kind, kind, arity, body)


def conversion(source: np.dtype[Any], target: np.dtype[Any]) -> Operation:
    """Return a cast. As in JAX, a float that an integer cannot hold saturates, and NaN gives 0."""
    old, new = c_type(source), c_type(target)
    if old == new:
        return Operation("{}")
    if target.kind == "b":
        return _function("is_nonzero", new, old, 1, "return a != 0;")
    if source.kind != "f" or target.kind == "f":
        return Operation(f"({new}){{}}")
    info = np.iinfo(target)
    low, high = (literal(target.type(end)) for end in (info.min, info.max))
    body = f"return a != a ? 0 : a <= ({old})({low}) ? {low} : a >= ({old}){high} ? {high} : "
    return _function(f"{target.name}_from", new, old, 1, f"{body}({new})a;")


def _function(name: str, result: str, kind: str, arity: int, body: str) -> Operation:
    function = f"{name}_{kind.strip('_').lower().replace(' ', '_')}"
    parameters = ", ".join(f"{kind} {x}" for x in "ab"[:arity])
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    definition = f"static inline {result} {function}({parameters})\n{{\n{lines}}}"
    return Operation(f"{function}({', '.join('{}' for _ in range(arity))})", function, definition)
