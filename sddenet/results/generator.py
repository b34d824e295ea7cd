"""What `fit_generator` leaves behind."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from sddenet.series.process import Process, State, excerpt
from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.support.observations import read_observations
from sddenet.support.text import listed, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STARTS, START_VALUES = 2**15, 2**22  # the most moments of the data that samples start from, and numbers in them
RUN_IN = 64  # observations, before which the model knows too little of a path to start from it
AT_ONCE = 2048  # paths, whose rows then stay in the cache
OTHER_UNITS, TELLING_ROWS = 25.0, 10  # a factor in size that so many rows do not show by chance


def as_series(name: str, paths: list[Array]) -> Array:
    """As (component, path, time)."""
    if len(lengths := {len(path) for path in paths}) > 1:
        raise ValueError(
            f"The paths of {name} have from {min(lengths)} to {max(lengths)} rows. Cut them to one length."
        )
    return np.ascontiguousarray(np.moveaxis(np.array(paths), -1, 0))


@dataclass(eq=False)
class Generator:
    """A learned model of a series of increments, in the data's own units. Using it takes NumPy alone."""

    kind: ClassVar[str] = "generator"

    process: Process  # of the standardised series
    data: Array  # (paths, times, components), from which it was learned
    centre: Array
    scale: Array
    names: list[str] | None  # of the components, if the data had any
    settings: dict[str, Any]
    training: dict[str, Any]  # corrects, iterations, held_out_gain, seconds
    versions: dict[str, str]

    @property
    def dim(self) -> int:
        return len(self.scale)

    @property
    def labels(self) -> list[str]:
        return self.names or [f"component {i + 1}" if self.dim > 1 else "value" for i in range(self.dim)]

    def _standardised(self, series: Array) -> Array:
        return np.asarray(((series.T - self.centre) / self.scale).T)

    def _read(self, name: str, data: Any) -> tuple[Array, bool]:
        """Standardised, and whether it is one path."""
        observed = read_observations(name, data, self.labels)
        raw = as_series(name, observed.paths)
        sizes, usual = np.quantile(abs(raw), 0.75, axis=(1, 2)), np.quantile(abs(self.data), 0.75, axis=(0, 1))
        for label, size, own in zip(self.labels, sizes, usual, strict=True):
            if raw[0].size >= TELLING_ROWS and size and not own / OTHER_UNITS < size < own * OTHER_UNITS:
                raise ValueError(
                    f"In {name}, {label} is about {size:.3g} in size, and the generator learned it at {own:.3g}. "
                    "Give it in the same units: percent or fractions, and increments in place of levels."
                )
        return self._standardised(raw), observed.single

    @cached_property
    def _starts(self) -> State:
        series = excerpt(self._standardised(np.moveaxis(self.data, -1, 0)), STARTS)
        _, paths, times = series.shape
        moments = np.mgrid[:paths, min(RUN_IN, times // 2) : times + 1].reshape(2, -1)
        size = self.dim * (self.dim + self.process.filters.mean.depth)
        return self.process.states(series, *moments[:, :: moments.shape[1] * size // START_VALUES + 1])

    def _after(self, data: Any) -> State:
        """The last one is kept, as a problem's `noise` asks for it again and again."""
        series, _ = self._read("after", data)
        known, state = vars(self).get("_latest", (None, None))
        if state is None or not np.array_equal(known, series):
            _, paths, times = series.shape
            state = self.process.states(series, np.arange(paths), np.full(paths, times))
            self._latest = series, state
        return state

    def sample(self, rng: np.random.Generator | int, paths: int, steps: int, *, after: Any = None) -> Array:
        """New increments, (paths, steps, components), as a problem's `noise` returns them.

        Each path goes on from a random moment of the data, or from the end of the observations `after`.
        """
        if not isinstance(rng, np.random.Generator):
            if not isinstance(rng, int | np.integer):
                raise TypeError(f"rng must be a np.random.default_rng(...) or a seed, not {repr(rng)[:60]}.")
            rng = np.random.default_rng(rng)
        paths, steps = checks.whole("paths", paths, 1, limits.PATHS), checks.whole("steps", steps, 1)
        size = 8 * steps * self.dim * (paths + 6 * min(paths, AT_ONCE))
        limits.require_memory(size, f"Sampling {paths:,} paths of {steps:,} steps", "Draw fewer at a time.")
        starts, drawn = self._starts if after is None else self._after(after), np.empty((paths, steps, self.dim))
        for first in range(0, paths, AT_ONCE):
            count = min(AT_ONCE, paths - first)
            state = starts.of(rng.integers(starts.variances.shape[1], size=count))
            series = self.process.continued(state, self.process.shocks.draw(rng, steps, count))
            drawn[first : first + count] = np.moveaxis(self.centre[:, None] + self.scale[:, None] * series, -1, 0)
        return drawn

    def log_likelihood(self, data: Any) -> Array:
        """The log density of each observation given those before it: (times,), or (paths, times)."""
        series, single = self._read("data", data)
        found = self.process.log_density(series) - np.log(self.scale).sum()
        return np.asarray(found[0] if single else found)

    def attach(self, problem: Any) -> None:
        raise ValueError("A generator belongs to no problem. Load it with sd.load(path), and call it in `noise`.")

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one HDF5 file, with the data in it. An existing one is replaced only with `overwrite`."""
        from .storage import save

        save(self, path, overwrite)

    def plot(self, path: str | os.PathLike[str] | None = None, **options: Any) -> Figure:
        """Samples beside the data: a path, the tails, and the autocorrelations. See `sddenet.plot`."""
        from sddenet.plotting.figures import plot

        return plot(self, path, **options)

    def rows(self) -> list[tuple[str, str]]:
        filters, shocks, training = self.process.filters, self.process.shocks, self.training
        variance, count = filters.variance, len(filters.mean.lag)
        moving = int(np.count_nonzero(variance.rise + variance.fall))
        rows = [
            ("data", f"{self.data[..., 0].size:,} observations of {', '.join(self.labels)}"),
            ("mean", f"follows {count} value{'s' * (count > 1)} of the past" if count else "constant"),
            ("volatility", {0: "constant", self.dim: "clusters"}.get(moving, f"clusters in {moving} of {self.dim}")),
            *([("correlation", "changes" if filters.correlation.pace else "constant")] if self.dim > 1 else []),
            ("degrees of freedom", ", ".join(f"{freedom:.3g}" for freedom in shocks.freedom)),
            ("skew", ", ".join(f"{skew:.2f}" for skew in shocks.skew)),
        ]  # fmt: skip
        network = "left out, as it gained nothing on held-out data"
        if training["corrects"]:
            network = (
                f"corrects the {listed(training['corrects'])} after {training['iterations']:,} iterations, "
                f"for {training['held_out_gain']:.2g} in held-out log-likelihood an observation"
            )
        return [*rows, ("LSTM", network), ("training", f"{training['seconds']:.1f} s")]

    def __repr__(self) -> str:
        return table(self.rows())
