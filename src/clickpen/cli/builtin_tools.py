"""The default tools of `clickpen ask`."""

import ast
import math
import operator
from collections.abc import Callable
from datetime import datetime
from fractions import Fraction
from typing import Any
from zoneinfo import ZoneInfo

from clickpen.llm.tools import tool

_MAX_LENGTH = 500
_MAX_BITS = 10_000  # This is about 3,000 digits. With no limit, 9**9**9 would run for hours.

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": abs, "sqrt": math.sqrt, "round": round}
_SYMBOLS = str.maketrans({"\u00d7": "*", "\u00f7": "/", "\u2212": "-", "^": "**"})
_USAGE = "use numbers without separators, brackets, + - * / // % **, sqrt, abs and round"


@tool(idempotent=True)
def calculator(expression: str) -> str:
    """Do arithmetic with + - * / ** and brackets."""
    if len(expression) > _MAX_LENGTH:
        raise ValueError(f"an expression has at most {_MAX_LENGTH} characters")
    try:
        value = _evaluate(ast.parse(expression.translate(_SYMBOLS).strip(), mode="eval").body)
    except SyntaxError:
        raise ValueError(_USAGE) from None
    except ZeroDivisionError:
        raise ZeroDivisionError("division by zero") from None
    return str(value) if value.denominator == 1 else f"{float(value):.15g}"


def _evaluate(node: ast.expr) -> Fraction:
    """Evaluate in fractions, so that 0.1 + 0.2 is 0.3."""
    result: Any
    match node:
        case ast.Constant(value=int() | float() as result) if not isinstance(result, bool):
            pass
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_evaluate(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            a, b = _evaluate(left), _evaluate(right)
            if isinstance(op, ast.Pow) and (_bits(a) - 1) * abs(b) > _MAX_BITS:
                raise OverflowError("the result is too large")
            result = _OPERATORS[type(op)](a, b)
        case ast.Call(ast.Name("round"), [number, ast.Constant(value=int(places))], []):
            result = round(_evaluate(number), min(places, _MAX_LENGTH))
        case ast.Call(ast.Name(name), [number], []) if name in _FUNCTIONS:
            result = _FUNCTIONS[name](_evaluate(number))
        case _:
            raise ValueError(_USAGE)
    if isinstance(result, complex):
        raise ValueError("the result is not a real number")
    if result in (math.inf, -math.inf):
        raise OverflowError("the result is too large")
    value = Fraction(repr(result) if isinstance(result, float) else result)
    if _bits(value) > _MAX_BITS:
        raise OverflowError("the result is too large")
    return value


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


@tool(idempotent=True)
def clock(timezone: str | None = None) -> str:
    """The current date and time.

    Args:
        timezone: A name such as Europe/Paris. Leave it out for local time.
    """
    now = datetime.now().astimezone(ZoneInfo(timezone) if timezone else None)
    return now.strftime("%A, %Y-%m-%d %H:%M:%S %Z")
