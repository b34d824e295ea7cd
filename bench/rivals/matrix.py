"""The yardstick: a large square matrix product, by NumPy on the CPU and by CuPy on a GPU."""

from __future__ import annotations

import importlib

from bench.harness.cases import Case

from . import Rival

SIZES = {"cpu": 1024, "cuda": 4096}


def operations(device: str) -> int:
    return 2 * SIZES[device] ** 3


class MatrixProduct(Rival):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.xp, size = importlib.import_module("cupy" if case.device == "cuda" else "numpy"), SIZES[case.device]
        self.a, self.b, self.out = self.xp.random.rand(3, size, size).astype(case.dtype)

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self.xp.matmul(self.a, self.b, out=self.out)
        self.out[0, 0].item()
