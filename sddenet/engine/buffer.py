"""Laying arrays end to end, as a kernel's integers and reals are."""

from __future__ import annotations

from typing import Any

import numpy as np

from sddenet.support.checks import Array


class Buffer:
    def __init__(self, start: int = 0) -> None:
        self.parts: list[Array] = []
        self.size = start

    def add(self, *arrays: Any) -> int:
        """Append the arrays, and return where the first lies."""
        start = self.size
        for array in arrays:
            if np.size(array):
                self.parts.append(np.ravel(array))
                self.size += self.parts[-1].size
        return start
