"""Branch-free elementary functions, good to a few units in the last place in both precisions.

The platform's versions work on one number at a time. These keep NaN, and overflow to infinity.
"""

import math

from .primitives import Real, exponent, horner, inline, is_single, like, quotient, rint, two_to, where

INF, NAN = math.inf, math.nan
LN2_HIGH = 0.693359375  # nine bits, so that its product with an exponent is exact
LN2_LOW = -2.121944400546905827679e-4

# Taylor series of (e^r - 1)/r for |r| <= ln(2)/2, and of log((1+s)/(1-s))/s in s^2 for |s| < 0.172.
EXPM1_SINGLE, EXPM1_DOUBLE = (tuple(1 / math.factorial(n + 1) for n in range(terms)) for terms in (7, 13))
LOG_SINGLE, LOG_DOUBLE = (tuple(2 / (2 * n + 1) for n in range(terms)) for terms in (5, 11))

# Minimax fit of tanh(x)/x in x^2 on [0, 9], with a relative error of 2.2e-8 before rounding.
TANH_TOP = (1.0, 0.1338397772, 0.003498993047, 2.066121246e-05, 1.341975183e-08)
TANH_BOTTOM = (1.0, 0.4671729921, 0.02589019486, 0.0003291033408, 7.80470084e-07)


@inline
def clip(x: Real, low: Real, high: Real) -> Real:
    x = where(x < low, low, x)
    return where(x > high, high, x)


@inline
def _expm1_near_zero(r: Real) -> Real:
    return r * (horner(r, EXPM1_SINGLE) if is_single(r) else horner(r, EXPM1_DOUBLE))


@inline
def exp(x: Real) -> Real:
    limit = like(x, 105.0 if is_single(x) else 746.0)
    x = clip(x, -limit, limit)
    n = rint(x * 1.4426950408889634)
    half = rint(n * 0.5)  # two factors, so that neither leaves the normal range
    return (1.0 + _expm1_near_zero(x - n * LN2_HIGH - n * LN2_LOW)) * two_to(half) * two_to(n - half)


@inline
def expm1(x: Real) -> Real:
    return where(abs(x) < 0.34, _expm1_near_zero(x), exp(x) - 1.0)


@inline
def log(x: Real) -> Real:
    shift = where(x < 1.0, like(x, 60.0), -60.0)  # away from both ends of the range
    y = x * two_to(shift)
    n = exponent(y * 1.4142135623730951)
    m = y * two_to(-n)
    s = quotient(m - 1.0, m + 1.0)
    series = horner(s * s, LOG_SINGLE) if is_single(x) else horner(s * s, LOG_DOUBLE)
    n = n - shift
    y = s * series + n * LN2_LOW + n * LN2_HIGH
    return where(x > 0.0, where(x < INF, y, INF), where(x == 0.0, like(x, -INF), NAN))


@inline
def log1p(x: Real) -> Real:
    u = 1.0 + x
    return where(abs(x) < 0.5, where(u == 1.0, x, log(u) * (x / (u - 1.0))), log(u))


@inline
def power(x: Real, y: Real) -> Real:
    size = where((y == 0.0) | (x == 1.0), 1.0, exp(y * log(abs(x))))
    signed = where(rint(y) == y, where(rint(y * 0.5) * 2.0 == y, size, -size), NAN)
    return where(x < 0.0, signed, size)


@inline
def tanh(x: Real) -> Real:
    if is_single(x):
        x = clip(x, like(x, -9.0), like(x, 9.0))
        return quotient(x * horner(x * x, TANH_TOP), horner(x * x, TANH_BOTTOM))
    grown = expm1(2.0 * where(x > 20.0, 20.0, x))
    return grown / (grown + 2.0)


@inline
def sigmoid(x: Real) -> Real:
    """For gates: small in absolute error. `expit` is small in relative error too."""
    return 0.5 + 0.5 * tanh(0.5 * x)


@inline
def expit(x: Real) -> Real:
    return 1.0 / (1.0 + exp(-x))


@inline
def softplus(x: Real) -> Real:
    return where(x < 0.0, 0.0, x) + log1p(exp(-abs(x)))
