"""Every elementwise operation: its value y, and the adjoint that each input gets from y's, g."""

from typing import NamedTuple


class Rule(NamedTuple):
    value: str
    adjoints: tuple[str | None, ...]  # None for an input that y does not vary smoothly with
    linear: bool = False  # otherwise, g = 0 must be kept from meeting an infinite or NaN slope


def _test(condition: str, inputs: int = 2) -> Rule:
    return Rule(f"where({condition}, like({{a}}, 1.0), 0.0)", (None,) * inputs)


def _extreme(symbol: str) -> Rule:
    """A tie goes to b, where the tracer puts a constant: sqrt(maximum(x, 0)) has slope 0 at 0."""
    wins = f"({{a}} {symbol} {{b}}) | ({{a}} != {{a}})"
    adjoints = f"where({wins}, {{g}}, 0.0)", f"where({wins}, 0.0, {{g}})"
    return Rule(f"where({wins}, {{a}}, {{b}})", adjoints, linear=True)


_SIGN = "where({a} > 0.0, 1.0, where({a} < 0.0, -1.0, {a}))"

RULES = {
    "positive": Rule("{a}", ("{g}",), linear=True),
    "negative": Rule("-{a}", ("-{g}",), linear=True),
    "add": Rule("{a} + {b}", ("{g}", "{g}"), linear=True),
    "subtract": Rule("{a} - {b}", ("{g}", "-{g}"), linear=True),
    "multiply": Rule("{a} * {b}", ("{g} * {b}", "{g} * {a}")),
    "divide": Rule("{a} / {b}", ("{g} / {b}", "-{g} * {y} / {b}")),
    "square": Rule("{a} * {a}", ("2.0 * {g} * {a}",)),
    # At zero, where a root's slope is infinite, it counts as 0, so that a norm can start there.
    "sqrt": Rule("sqrt({a})", ("where({a} == 0.0, 0.0, 0.5 * {g} / {y})",)),
    "power": Rule(
        "power({a}, {b})",
        (
            "where({a} == 0.0, where({b} == 1.0, {g}, 0.0), {g} * {b} * {y} / {a})",
            "where({a} == 0.0, 0.0, {g} * {y} * log({a}))",
        ),
    ),
    "exp": Rule("exp({a})", ("{g} * {y}",)),
    "expm1": Rule("expm1({a})", ("{g} * exp({a})",)),
    "log": Rule("log({a})", ("{g} / {a}",)),
    "log1p": Rule("log1p({a})", ("{g} / (1.0 + {a})",)),
    "sin": Rule("sin({a})", ("{g} * cos({a})",)),
    "cos": Rule("cos({a})", ("-{g} * sin({a})",)),
    "tan": Rule("tan({a})", ("{g} * (1.0 + {y} * {y})",)),
    "arcsin": Rule("asin({a})", ("{g} / sqrt(1.0 - {a} * {a})",)),
    "arccos": Rule("acos({a})", ("-{g} / sqrt(1.0 - {a} * {a})",)),
    "arctan": Rule("atan({a})", ("{g} / (1.0 + {a} * {a})",)),
    "tanh": Rule("tanh({a})", ("{g} * (1.0 - {y} * {y})",)),
    "erf": Rule("erf({a})", ("{g} * 1.1283791670955126 * exp(-{a} * {a})",)),
    "erfc": Rule("erfc({a})", ("{g} * -1.1283791670955126 * exp(-{a} * {a})",)),
    "expit": Rule("expit({a})", ("{g} * {y} * (1.0 - {y})",)),
    "absolute": Rule("abs({a})", ("{g} * " + _SIGN,)),
    "sign": Rule(_SIGN, (None,)),
    "rint": Rule("rint({a})", (None,)),
    "floor": Rule("where(rint({a}) > {a}, rint({a}) - 1.0, rint({a}))", (None,)),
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
    "where": Rule(
        "where({a} != 0.0, {b}, {c})",
        (None, "where({a} != 0.0, {g}, 0.0)", "where({a} != 0.0, 0.0, {g})"),
        linear=True,
    ),
}
TESTS = {name for name, rule in RULES.items() if "like({a}, 1.0), 0.0)" in rule.value}
