"""Branch-free elementary functions, good to a few units in the last place in both precisions.

The platform's versions work on one number at a time. These keep NaN, and overflow to infinity.
"""

import math

from .primitives import Real, anywhere, exponent, horner, inline, is_single, like, quotient, rint, sqrt, two_to, where

INF, NAN = math.inf, math.nan
LN2_HIGH = 0.693359375  # nine bits, so that its product with an exponent is exact
LN2_LOW = -2.121944400546905827679e-4
EPSILON_SINGLE, EPSILON_DOUBLE = 2.0**-23, 2.0**-52
EXPONENT_BITS = 7  # of a power that is multiplied out

# Taylor series of (e^r - 1)/r for |r| <= ln(2)/2, and of log((1+s)/(1-s))/s in s^2 for |s| < 0.172.
EXPM1_SINGLE, EXPM1_DOUBLE = (tuple(1 / math.factorial(n + 1) for n in range(terms)) for terms in (7, 13))
LOG_SINGLE, LOG_DOUBLE = (tuple(2 / (2 * n + 1) for n in range(terms)) for terms in (5, 11))

# Minimax fit of tanh(x)/x in x^2 on [0, 9], with a relative error of 2.2e-8 before rounding.
TANH_TOP = (1.0, 0.1338397772, 0.003498993047, 2.066121246e-05, 1.341975183e-08)
TANH_BOTTOM = (1.0, 0.4671729921, 0.02589019486, 0.0003291033408, 7.80470084e-07)
# The same fit for sigmoid(x) - 1/2 = tanh(x/2)/2, scaled so that the bottom starts with an addition.
SIGMOID_TOP, SIGMOID_BOTTOM = (
    tuple(factor * c * 4.0 ** (4 - n) / TANH_BOTTOM[4] for n, c in enumerate(side))
    for factor, side in ((0.25, TANH_TOP), (1.0, TANH_BOTTOM))
)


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
def _multiplied_out(x: Real, y: Real) -> Real:
    """x ** y for a whole number of quarters y, by squaring and square roots. It is exact if the result can be."""
    left, bit, result = abs(y), like(y, 2.0**EXPONENT_BITS), like(x, 1.0)
    for _ in range(EXPONENT_BITS):
        bit = bit * 0.5
        result = result * result * where(left >= bit, x, 1.0)
        left = where(left >= bit, left - bit, left)
    for _ in range(2):
        if anywhere(left > 0.0):
            bit, x = bit * 0.5, sqrt(x)
            result = result * where(left >= bit, x, 1.0)
            left = where(left >= bit, left - bit, left)
    return where(y < 0.0, 1.0 / result, result)


@inline
def power(x: Real, y: Real) -> Real:
    """Results such as 5 ** 2 and 27 ** (1/3) are exact, as `floor` or a comparison would magnify the least error."""
    base = abs(x)
    logarithm = y * log(base)
    size = where((y == 0.0) | (base == 1.0), 1.0, exp(logarithm))
    quarters, root = rint(4.0 * y) == 4.0 * y, (rint(base) == base) & (base > 1.0) & (abs(y) < 1.0)
    if anywhere(quarters | root):
        exact = where(quarters, _multiplied_out(base, y), where(root, rint(size), size))
        error = (2.0 + 3.0 * abs(logarithm)) * like(x, EPSILON_SINGLE if is_single(x) else EPSILON_DOUBLE)
        size = where(abs(exact - size) < error * size, exact, size)
    signed = where(rint(y) == y, where(rint(y * 0.5) * 2.0 == y, size, -size), NAN)
    return where(x < 0.0, signed, size)


@inline
def _log_to(base: float, x: Real, y: Real) -> Real:
    """y, the logarithm of x to this base, made exact at the base's whole powers."""
    return where(x == _multiplied_out(like(x, base), rint(y)), rint(y), y)


@inline
def log2(x: Real) -> Real:
    return _log_to(2.0, x, log(x) * 1.4426950408889634)


@inline
def log10(x: Real) -> Real:
    return _log_to(10.0, x, log(x) * 0.4342944819032518)


@inline
def hypot(x: Real, y: Real) -> Real:
    """Scaled by a power of two, so that no square leaves the range."""
    size, far = abs(x) + abs(y), like(x, 2.0**50 if is_single(x) else 2.0**500)
    shift = like(x, 2.0**70 if is_single(x) else 2.0**600)
    scale = where(size > far, 1.0 / shift, where(size * far < 1.0, shift, 1.0))
    a, b = x * scale, y * scale
    return where((abs(x) == INF) | (abs(y) == INF), INF, sqrt(a * a + b * b) / scale)


@inline
def _modest_expm1(x: Real) -> Real:
    """With x held to ±40, beyond which no tanh or gate changes, it takes one series and no care for the range."""
    x = clip(x, like(x, -40.0), like(x, 40.0))
    n = rint(x * 1.4426950408889634)
    return two_to(n) * _expm1_near_zero(x - n * LN2_HIGH - n * LN2_LOW) + (two_to(n) - 1.0)


@inline
def tanh(x: Real) -> Real:
    """For networks: in float32 it may pass 1 by a rounding error. `bounded_tanh` never does."""
    if is_single(x):
        x = clip(x, like(x, -9.0), like(x, 9.0))
        return quotient(x * horner(x * x, TANH_TOP), horner(x * x, TANH_BOTTOM))
    grown = _modest_expm1(2.0 * x)
    return grown / (grown + 2.0)


@inline
def bounded_tanh(x: Real) -> Real:
    flat = like(x, 9.0 if is_single(x) else 20.0)
    return clip(where(abs(x) > flat, x, tanh(x)), like(x, -1.0), like(x, 1.0))


@inline
def sigmoid(x: Real) -> Real:
    """For gates: small in absolute error. `expit` is small in relative error too."""
    if is_single(x):
        x = clip(x, like(x, -18.0), like(x, 18.0))
        return 0.5 + quotient(x * horner(x * x, SIGMOID_TOP), horner(x * x, SIGMOID_BOTTOM))
    return 1.0 / (2.0 + _modest_expm1(-x))


@inline
def expit(x: Real) -> Real:
    return 1.0 / (1.0 + exp(-x))


@inline
def softplus(x: Real) -> Real:
    return where(x < 0.0, 0.0, x) + log1p(exp(-abs(x)))
