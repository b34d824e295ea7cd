"""Risk criteria in certainty-equivalent form, min over w of w + E loss(cost - w).

For a given w each path's share of the gradient is its own, so the kernel stays fused.
"""

from sddenet.kernels.language.elementary import exp
from sddenet.kernels.language.primitives import Real, inline, like, where

MEAN, CVAR, ENTROPIC, MEAN_VARIANCE = range(4)
LARGEST_EXPONENT = 20.0  # of an entropic weight, so that one far-out path cannot overflow a gradient


@inline
def path_weight(kind: int, slope: Real, excess: Real) -> Real:
    """loss'(excess)."""
    if kind == CVAR:
        return where(excess > 0.0, slope, 0.0)
    if kind == ENTROPIC:
        return exp(where(slope * excess > LARGEST_EXPONENT, LARGEST_EXPONENT, slope * excess))
    if kind == MEAN_VARIANCE:
        return 1.0 + 2.0 * slope * excess
    return like(excess, 1.0)
