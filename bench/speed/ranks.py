"""How well two MPI ranks share a training step: `python -m bench.speed.ranks`. Each rank has one thread."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import sddenet as sd
from sddenet.methods.method import Progress
from sddenet.support.mpi import Ranks

CASES = (16, 128, 250), (60, 128, 100), (60, 512, 100)  # hidden units, batch and iterations, on portfolio


def step_seconds(hidden: int, batch: int, iterations: int) -> float:
    """The median over the intervals of the training curve, so validation counts and setting up does not."""
    points: list[Progress] = []

    def note(point: Progress) -> bool:
        points.append(point)
        return point.iteration >= iterations

    sd.train(
        sd.problems.Portfolio(), sd.LSTM(hidden), iterations=iterations + 1, batch_size=batch, test_paths=2,
        device="cpu", threads=1, callback=note, progress=False, mpi=True,
    )  # fmt: skip
    return float(np.median(np.diff([p.seconds for p in points]) / np.diff([p.iteration for p in points])))


def measure() -> None:
    ranks, seconds = Ranks(mpi=True), [step_seconds(*case) for case in CASES]
    gradient, began = np.zeros(16_000), time.perf_counter()  # about the weights of 60 hidden units
    for _ in range(1000):
        ranks.comm.Allreduce(gradient, np.empty_like(gradient))
    if ranks.rank == 0:
        print(json.dumps([seconds, (time.perf_counter() - began) / 1000]))


def main() -> None:
    mpiexec = Path(sys.executable).with_name("mpiexec")
    commands = ([str(mpiexec), "-n", count, sys.executable, "-m", "bench.speed.ranks", "measure"] for count in "12")
    (one, _), (two, exchange) = (json.loads(subprocess.check_output(command)) for command in commands)
    print("| Hidden | Batch | One rank, ms | Two ranks, ms | Efficiency |\n|---|---|---|---|---|")
    for (hidden, batch, _), alone, shared in zip(CASES, one, two, strict=True):
        print(f"| {hidden} | {batch} | {1e3 * alone:.2f} | {1e3 * shared:.2f} | {alone / shared / 2:.0%} |")
    print(f"\nSumming 16,000 weights over two ranks takes {1e6 * exchange:.0f} µs.")


if __name__ == "__main__":
    (measure if sys.argv[1:] == ["measure"] else main)()
