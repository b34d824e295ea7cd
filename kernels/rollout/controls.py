"""From a network's raw outputs to controls within their bounds, and back."""

from sddenet.kernels.language.elementary import clip, expit, softplus
from sddenet.kernels.language.primitives import Real, Rows, features, inline, like, where
from sddenet.kernels.layout import Tile

IDENTITY, SOFTPLUS, SIGMOID, RELU = range(4)
OFFSET, SCALE, GAIN, SHIFT, LOW, HIGH, BOUND_SIZE = range(7)  # reals of a component, at `plan.bounds`


@inline
def _mapped(tile: Tile, frame: Rows, i: int) -> tuple[Real, Real, Rows]:
    """offset + scale * map(gain * raw + shift), its slope in raw, and the component's numbers."""
    numbers, kind = tile.reals[tile.plan.bounds + i * BOUND_SIZE :], tile.ints[tile.plan.maps + i]
    value = numbers[GAIN] * frame[tile.plan.raw + i] + numbers[SHIFT]
    slope = like(value, 1.0)
    if kind == SOFTPLUS:
        value, slope = softplus(value), expit(value)
    elif kind == SIGMOID:
        value = expit(value)
        slope = value * (1.0 - value)
    elif kind == RELU:
        value, slope = where(value < 0.0, 0.0, value), where(value > 0.0, slope, 0.0)
    return numbers[OFFSET] + numbers[SCALE] * value, numbers[SCALE] * numbers[GAIN] * slope, numbers


@inline
def controls_forward(tile: Tile, frame: Rows) -> None:
    for i in features(tile.plan.levels):
        value, _, numbers = _mapped(tile, frame, i)
        frame[tile.plan.u + i] = clip(value, numbers[LOW], numbers[HIGH])


@inline
def controls_adjoint(tile: Tile, frame: Rows, adj: Rows) -> None:
    """Overwrite the raw outputs with their adjoints."""
    for i in features(tile.plan.levels):
        value, slope, numbers = _mapped(tile, frame, i)
        clipped = (value < numbers[LOW]) | (value > numbers[HIGH])
        frame[tile.plan.raw + i] = where(clipped, 0.0, slope * adj[tile.plan.u + i])
