"""The interface of an optimiser."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from sddenet.engine.base import Engine


class Optimiser(Protocol):
    """Updates flat weights in place, on their own device. A step that is not finite is counted, and changes nothing."""

    portable: bool  # whether its steps are the same to the bit on every machine
    skipped: Any  # that count, as an array of no dimensions

    def prepare(self, rate: float, gradient: Any) -> None:
        """Call this before each `step`. It does all that varies, so a step is always the same operations."""

    def step(self, gradient: Any, scale: float, loss_sum: Any) -> Any:
        """Follow `scale * gradient`, which is overwritten, if it and `loss_sum` are finite. Returns whether so."""

    def state(self) -> dict[str, Any]:
        """All that changes from step to step: numbers, and arrays on the device."""

    def restore(self, state: dict[str, Any]) -> None:
        """The inverse of `state`, from arrays on the host or the device."""


NewOptimiser = Callable[[Engine], Optimiser]  # for that engine's weights
