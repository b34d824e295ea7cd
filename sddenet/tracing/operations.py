"""Every elementwise operation: its value y, and the adjoint that each input gets from y's, g."""

from collections import ChainMap
from typing import NamedTuple


class Operation(NamedTuple):
    value: str
    adjoints: tuple[str | None, ...]  # None for an input that y does not vary smoothly with
    linear: bool = False  # otherwise, g = 0 must be kept from meeting an infinite or NaN slope
    boolean: bool = False


def _test(condition: str, inputs: int = 2) -> Operation:
    return Operation(f"where({condition}, like({{a}}, 1.0), 0.0)", (None,) * inputs, boolean=True)


def _extreme(symbol: str) -> Operation:
    """A tie goes to b, where the tracer puts a constant: sqrt(maximum(x, 0)) has slope 0 at 0."""
    wins = f"({{a}} {symbol} {{b}}) | ({{a}} != {{a}})"
    adjoints = f"where({wins}, {{g}}, 0.0)", f"where({wins}, 0.0, {{g}})"
    return Operation(f"where({wins}, {{a}}, {{b}})", adjoints, linear=True)


_SIGN = "where({a} > 0.0, 1.0, where({a} < 0.0, -1.0, {a}))"

OPERATIONS = {
    "positive": Operation("{a}", ("{g}",), linear=True),
    "negative": Operation("-{a}", ("-{g}",), linear=True),
    "add": Operation("{a} + {b}", ("{g}", "{g}"), linear=True),
    "subtract": Operation("{a} - {b}", ("{g}", "-{g}"), linear=True),
    "multiply": Operation("{a} * {b}", ("{g} * {b}", "{g} * {a}")),
    "divide": Operation("{a} / {b}", ("{g} / {b}", "-{g} * {y} / {b}")),
    "square": Operation("{a} * {a}", ("2.0 * {g} * {a}",)),
    # At zero, where a root's slope is infinite, it counts as 0, so that a norm can start there.
    "sqrt": Operation("sqrt({a})", ("where({a} == 0.0, 0.0, 0.5 * {g} / {y})",)),
    "power": Operation(
        "power({a}, {b})",
        (
            "where({a} == 0.0, where({b} == 1.0, {g}, 0.0), {g} * {b} * {y} / {a})",
            "where({a} == 0.0, 0.0, {g} * {y} * log({a}))",
        ),
    ),
    "hypot": Operation(
        "hypot({a}, {b})", ("where({y} == 0.0, 0.0, {g} * ({a} / {y}))", "where({y} == 0.0, 0.0, {g} * ({b} / {y}))")
    ),
    "exp": Operation("exp({a})", ("{g} * {y}",)),
    "expm1": Operation("expm1({a})", ("{g} * exp({a})",)),
    "log": Operation("log({a})", ("{g} / {a}",)),
    "log2": Operation("log2({a})", ("{g} * 1.4426950408889634 / {a}",)),
    "log10": Operation("log10({a})", ("{g} * 0.4342944819032518 / {a}",)),
    "log1p": Operation("log1p({a})", ("{g} / (1.0 + {a})",)),
    "sin": Operation("sin({a})", ("{g} * cos({a})",)),
    "cos": Operation("cos({a})", ("-{g} * sin({a})",)),
    "tan": Operation("tan({a})", ("{g} * (1.0 + {y} * {y})",)),
    "arcsin": Operation("asin({a})", ("{g} / sqrt(1.0 - {a} * {a})",)),
    "arccos": Operation("acos({a})", ("-{g} / sqrt(1.0 - {a} * {a})",)),
    "arctan": Operation("atan({a})", ("{g} / (1.0 + {a} * {a})",)),
    "tanh": Operation("bounded_tanh({a})", ("{g} * (1.0 - {y} * {y})",)),
    "erf": Operation("erf({a})", ("{g} * 1.1283791670955126 * exp(-{a} * {a})",)),
    "erfc": Operation("erfc({a})", ("{g} * -1.1283791670955126 * exp(-{a} * {a})",)),
    "expit": Operation("expit({a})", ("{g} * {y} * (1.0 - {y})",)),
    "absolute": Operation("abs({a})", ("{g} * " + _SIGN,)),
    "sign": Operation(_SIGN, (None,)),
    "rint": Operation("rint({a})", (None,)),
    "floor": Operation("where(rint({a}) > {a}, rint({a}) - 1.0, rint({a}))", (None,)),
    "maximum": _extreme(">"),
    "minimum": _extreme("<"),
    "less": _test("{a} < {b}"),
    "less_equal": _test("{a} <= {b}"),
    "greater": _test("{a} > {b}"),
    "greater_equal": _test("{a} >= {b}"),
    "equal": _test("{a} == {b}"),
    "not_equal": _test("{a} != {b}"),
    "logical_and": _test("({a} != 0.0) & ({b} != 0.0)"),
    "logical_or": _test("({a} != 0.0) | ({b} != 0.0)"),
    "logical_xor": _test("({a} != 0.0) ^ ({b} != 0.0)"),
    "logical_not": _test("{a} == 0.0", 1),
    "where": Operation(
        "where({a} != 0.0, {b}, {c})",
        (None, "where({a} != 0.0, {g}, 0.0)", "where({a} != 0.0, 0.0, {g})"),
        linear=True,
    ),
}


# The library alone uses these; see `slopes`. "sloped" has a's value and b's gradient, "choice" is a `where` whose
# condition gets the difference that it makes, and "held" is a `where` that training releases.
SURROGATES = {
    "held": OPERATIONS["where"],
    "sloped": Operation("{a}", (None, "{g}"), linear=True),
    "choice": OPERATIONS["where"]._replace(
        adjoints=("where(abs({g} * ({b} - {c})) < 1e30, {g} * ({b} - {c}), 0.0)", *OPERATIONS["where"].adjoints[1:])
    ),
}
ELEMENTWISE = ChainMap(OPERATIONS, SURROGATES)
