"""The functions that the formulas of `tracing.operations` call, as ONNX nodes.

ONNX lacks some of them, and onnxruntime has others only in float32. Those are built from the rest, to float64's
precision.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special

from .tensors import Tensor

SMALL = 0.5  # below it, expm1 and log1p must avoid the cancellation
ERF_SERIES = 0.01  # below it, four terms of the series are exact to rounding
ERFC_ZERO = 30.0  # above it, erfc underflows
ERFC_CENTRE, ERFC_DEGREE = 4.0, 24
ANGLE_STEPS = 3  # each cubes the error, which starts below 0.08
STEEP = 1e150  # a slope whose angle is π/2 to rounding


def where(condition: Tensor, a: Any, b: Any) -> Tensor:
    return condition.apply("Where", a, b)


def at_most(x: Tensor, high: float) -> Tensor:
    return where(x > high, high, x)


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Any:
    """The constant term comes first."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = x * total + coefficient
    return total


def _expm1(x: Tensor) -> Tensor:
    half = (0.5 * x).apply("Tanh")
    return where(abs(x) < SMALL, 2.0 * half / (1.0 - half), x.apply("Exp") - 1.0)


def _log1p(x: Tensor) -> Tensor:
    """The ratio undoes the rounding of 1 + x."""
    rounded = 1.0 + x
    log = rounded.apply("Log")
    return where(rounded == 1.0, x, where(abs(x) < SMALL, log * (x / (rounded - 1.0)), log))


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    a, b = abs(a), abs(b)
    larger, smaller = where(a > b, a, b), where(a > b, b, a)
    ratio = where(smaller == larger, 1.0, smaller / larger)
    return larger * (1.0 + ratio * ratio).apply("Sqrt")


def _cos(x: Tensor) -> Tensor:
    half = (0.5 * x).apply("Sin")
    return 1.0 - 2.0 * half * half


def _angle(rise: Tensor, run: Any) -> Tensor:
    """arctan(rise / run) for run ≥ 0, by adding the tangent of what is still missing."""
    angle = math.pi / 2 * rise / (abs(rise) + run)
    for _ in range(ANGLE_STEPS):
        sin, cos = angle.apply("Sin"), _cos(angle)
        angle = angle + (rise * cos - run * sin) / (run * cos + rise * sin)
    return angle


def _asin(x: Tensor) -> Tensor:
    return _angle(x, ((1.0 - x) * (1.0 + x)).apply("Sqrt"))


@functools.cache
def _erfc_coefficients() -> list[float]:
    """Of (1 + 2x) exp(x²) erfc(x), which is smooth in s = (x - centre) / (x + centre) for all x ≥ 0."""

    def scaled(s: Any) -> Any:
        x = ERFC_CENTRE * (1 + s) / (1 - s)
        return (1 + 2 * x) * special.erfcx(x)

    return list(np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.chebinterpolate(scaled, ERFC_DEGREE)))


def _erfc(x: Tensor) -> Tensor:
    size = at_most(abs(x), ERFC_ZERO)
    scaled = _polynomial((size - ERFC_CENTRE) / (size + ERFC_CENTRE), _erfc_coefficients())
    tail = (-size * size).apply("Exp") * scaled / (1.0 + 2.0 * size)
    return where(x < 0.0, 2.0 - tail, tail)


def _erf(x: Tensor) -> Tensor:
    series = 2 / math.sqrt(math.pi) * x * _polynomial(x * x, [1.0, -1 / 3, 1 / 10, -1 / 42])
    return where(abs(x) < ERF_SERIES, series, 1.0 - _erfc(x))


def _operator(name: str) -> Callable[..., Tensor]:
    return lambda x, *others: x.apply(name, *others)


_OPERATORS = {"sqrt": "Sqrt", "power": "Pow", "exp": "Exp", "log": "Log", "sin": "Sin", "rint": "Round"}
FUNCTIONS: dict[str, Callable[..., Any]] = {name: _operator(operator) for name, operator in _OPERATORS.items()} | {
    "where": where,
    "like": lambda x, value: value,
    "bounded_tanh": _operator("Tanh"),
    "expit": lambda x: 1.0 / (1.0 + (-x).apply("Exp")),
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": lambda x: x.apply("Log") / math.log(2),
    "log10": lambda x: x.apply("Log") / math.log(10),
    "hypot": _hypot,
    "cos": _cos,
    "tan": lambda x: x.apply("Sin") / _cos(x),
    "asin": _asin,
    "acos": lambda x: math.pi / 2 - _asin(x),
    "atan": lambda x: _angle(-at_most(-at_most(x, STEEP), STEEP), 1.0),
    "erf": _erf,
    "erfc": _erfc,
}
