"""A parameter that each path draws for itself."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.support.errors import blaming
from sddenet.tracing.array import Traced
from sddenet.tracing.parameters import Parameter

from .drawing import calling

SAMPLES, SAMPLE_VALUES = 4096, 2**20  # that show a parameter's range, at most
TRIAL_PATHS = 7
KINDS = "a frozen SciPy distribution, such as scipy.stats.uniform(0.95, 0.1), or a function of (rng, paths)"


def sample_of(draw: Any, rng: np.random.Generator, paths: int) -> Any:
    if hasattr(draw, "dist"):  # of one variable, though its arguments may be arrays
        return draw.rvs((paths, *np.shape(draw.support()[0] + draw.median())), random_state=rng)
    if hasattr(draw, "rvs"):
        return np.reshape(draw.rvs(paths + 1, random_state=rng), (paths + 1, -1))[:paths].reshape(
            paths, *np.shape(draw.rvs(random_state=0))
        )
    return draw.sample(paths, rng=rng) if hasattr(draw, "icdf") else draw(rng, paths)


class Drawn(Parameter):
    """A parameter with a law."""

    def __init__(self, law: Any, known: bool) -> None:
        self.law, self.known = law, known
        with blaming(law):
            shape = np.shape(sample_of(law, np.random.default_rng(0), TRIAL_PATHS))
            if not shape:
                raise ValueError("it returned one number, and must return one for each path, as with size=paths.")
        size = checks.whole("the size of a Random parameter", math.prod(shape[1:]), 1, limits.VALUES)
        super().__init__(shape[1:], np.zeros((0, size)))
        self.samples = self._some(min(SAMPLES, max(SAMPLE_VALUES // size, 64)))

    def _some(self, paths: int) -> Array:
        """A law may draw only whole populations, whose size is not known here."""
        while True:
            with calling(self.law):
                values = checks.real_array("its result", sample_of(self.law, np.random.default_rng(0), paths))
            if len(values) or paths > limits.POPULATION:
                return values.reshape(len(values), math.prod(self.shape))
            paths *= 8

    def draw(self, rng: np.random.Generator, paths: int) -> Array:
        """(paths, size)."""
        with calling(self.law):
            values = checks.real_array("its result", sample_of(self.law, rng, paths))
            if values.shape != (paths, *self.shape):
                raise ValueError(
                    f"it returned shape {values.shape} for {paths} paths. Draw a number or a curve for each, with "
                    "`paths` as the first axis."
                )
        return values.reshape(paths, -1)


class Random(Traced):
    """A parameter's value that is drawn anew for each path: a number, or an array such as a curve in time.

    `draw` is a frozen SciPy distribution or a function `(rng, paths) -> array`. The policy reads a `known` one,
    and a risk criterion is then conditional on it.
    """

    writable = False

    def __init__(self, draw: Any, known: bool = True) -> None:
        if hasattr(draw, "freeze") or not (callable(draw) or hasattr(draw, "rvs") or hasattr(draw, "icdf")):
            raise TypeError(f"sd.Random takes {KINDS}, not {repr(draw)[:60]}.")
        if not isinstance(known, bool | np.bool_):
            raise TypeError(f"known must be True or False, not {known!r}.")
        self.draw, self.known, parameter = draw, bool(known), Drawn(draw, bool(known))
        super().__init__(parameter.node(), parameter.shape)

    def __hash__(self) -> int:
        """So that it may be the default of a dataclass field."""
        return id(self)

    def __repr__(self) -> str:
        frozen = getattr(self.draw, "dist", None)
        if frozen is None:
            law = getattr(self.draw, "__name__", type(self.draw).__name__)
        else:
            arguments = [*map(str, self.draw.args), *(f"{name}={value}" for name, value in self.draw.kwds.items())]
            law = f"{frozen.name}({', '.join(arguments)})"
        return f"Random({law}{'' if self.known else ', known=False'})"
