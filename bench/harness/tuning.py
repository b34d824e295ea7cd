"""Finding a rival's fastest variant by trial."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

Choices = dict[str, Any]
ROUNDS = 3
TURN = 0.04  # seconds


class Runnable(Protocol):
    def run(self, steps: int) -> None: ...


def seconds_per_step(rival: Runnable, steps: int) -> float:
    started = time.perf_counter()
    rival.run(steps)
    return (time.perf_counter() - started) / steps


def best_times(rivals: Sequence[Runnable]) -> list[float]:
    """They take turns, and each is judged by its best."""
    for rival in rivals:
        rival.run(2)
    best = [seconds_per_step(rival, 1) for rival in rivals]
    for _ in range(ROUNDS):
        for index, rival in enumerate(rivals):
            best[index] = min(best[index], seconds_per_step(rival, math.ceil(TURN / best[index])))
    return best


def fastest(build: Callable[..., Runnable], options: Mapping[str, Sequence[Any]]) -> Choices:
    """The best keywords for `build`. They are settled one at a time, in order, as each variant must be compiled."""
    choices = {name: values[0] for name, values in options.items()}
    leader = None
    for name, values in options.items():
        if len(values) > 1:
            rivals = [leader or build(**choices), *(build(**choices | {name: value}) for value in values[1:])]
            times = best_times(rivals)
            winner = times.index(min(times))
            leader, choices[name] = rivals[winner], values[winner]
    return choices


def shard_counts(device: str, threads: int, batch: int) -> list[int]:
    """A loop of small operations uses several cores only if the batch is split among them."""
    return sorted({1, math.gcd(threads, batch) if device == "cpu" else 1})


def describe(choices: Choices) -> str:
    return ", ".join(f"{name} {value}" for name, value in choices.items())
