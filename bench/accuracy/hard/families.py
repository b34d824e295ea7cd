"""Two families of problems whose answers `answers` can compute."""

from __future__ import annotations

from typing import Any

import numpy as np

import sddenet as sd

from .answers import by_grid, by_riccati


class Scalar(sd.Problem):
    """One state, which starts at `first` and has additive noise. Its answer comes from a grid over `span`."""

    first: float
    sigma: float
    span: tuple[float, float]

    def history(self, t: Any, rng: Any, paths: int) -> Any:
        return self.first

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return self.sigma

    def best(self) -> float:
        return by_grid(self, self.span, np.linspace(*self.control_bounds, 301))


class Linear(sd.Problem):
    """As `by_riccati` states it."""

    A: Any
    B: Any
    Q: Any
    R: float
    delay: float
    start: Any
    shaking: Any

    def history(self, t: Any, rng: Any, paths: int) -> Any:
        return self.start[None, None]

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return self.A @ x + self.B @ u.lag(self.delay)

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return self.shaking

    def running(self, t: float, x: Any, u: Any) -> Any:
        return self.Q @ x**2 + self.R * (u @ u)

    def best(self) -> float:
        return by_riccati(self)
