"""The sine and cosine of all of a tile's paths at once. The maths library takes the few whose angle is very large."""

import math
from fractions import Fraction

from . import primitives
from .primitives import Real, anywhere, horner, inline, is_single, like, rint, where

HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472296")
# Angles up to these have so few quarter turns that their product with a leading part of π/2 is exact.
LARGEST_SINGLE, LARGEST_DOUBLE = 2.0**11, 2.0**20


def _parts(bits: int) -> tuple[float, ...]:
    """π/2 as a sum of three numbers of this many bits, and what is left."""
    parts: list[Fraction] = []
    for count in range(1, 4):
        unit = Fraction(2, 2 ** (bits * count))
        parts.append(round((HALF_PI - sum(parts)) / unit) * unit)
    return *map(float, parts), float(HALF_PI - sum(parts))


def _series(first: int, terms: int) -> tuple[float, ...]:
    """In r², for |r| <= π/4: that of cos(r) if `first` is 0, and of sin(r)/r if it is 1."""
    return tuple((-1) ** n / math.factorial(2 * n + first) for n in range(terms))


PARTS_SINGLE, PARTS_DOUBLE = _parts(13), _parts(33)
SINE_SINGLE, SINE_DOUBLE, COSINE_SINGLE, COSINE_DOUBLE = _series(1, 5), _series(1, 9), _series(0, 6), _series(0, 9)


@inline
def _turned_sine(x: Real, turns: float) -> Real:
    """sin(x + turns π/2), for a whole number of turns."""
    n, r = rint(x * (2 / math.pi)), x
    for part in PARTS_SINGLE if is_single(x) else PARTS_DOUBLE:
        r = r - n * part
    square = r * r
    sine = r * (horner(square, SINE_SINGLE) if is_single(x) else horner(square, SINE_DOUBLE))
    cosine = horner(square, COSINE_SINGLE) if is_single(x) else horner(square, COSINE_DOUBLE)
    quarter = n + turns - 4.0 * rint((n + turns) * 0.25)  # from -2 to 2
    value = where(abs(quarter) == 1.0, cosine, sine)
    return where((quarter < 0.0) | (quarter > 1.0), -value, value)


@inline
def _is_large(x: Real) -> Real:
    return abs(x) > like(x, LARGEST_SINGLE if is_single(x) else LARGEST_DOUBLE)


@inline
def sin(x: Real) -> Real:
    y = _turned_sine(x, 0.0)
    return where(_is_large(x), primitives.sin(x), y) if anywhere(_is_large(x)) else y


@inline
def cos(x: Real) -> Real:
    y = _turned_sine(x, 1.0)
    return where(_is_large(x), primitives.cos(x), y) if anywhere(_is_large(x)) else y
