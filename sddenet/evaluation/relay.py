"""Scoring many paths on the CPU without idle cores, where a problem's methods have to draw them first.

The calling thread does all the drawing. Half of the threads score the stretches of paths that it hands over, and
whenever it is ahead of them, it scores one itself with the other half.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import suppress

from sddenet.engine.base import Scores
from sddenet.engine.cpu import CpuEngine
from sddenet.engine.device import Device
from sddenet.engine.plan import Plan
from sddenet.model.sampling import Sampler

FEWEST_PATHS = 2**14  # that pay for a second set of engines
STRETCHES = 32  # or more, as one half waits for the other's last
AHEAD = 3  # stretches handed over: enough to last while the calling thread scores one and draws the next
POLL_SECONDS = 0.05


def is_worth_relaying(sampler: Sampler, paths: range, device: Device) -> bool:
    many = len(paths) >= max(FEWEST_PATHS, sampler.kept_paths, STRETCHES * 2 * sampler.population)
    return many and device.kind == "cpu" and device.threads > 1


class _Crew:
    """An engine for each policy."""

    def __init__(self, plans: Sequence[Plan], device: Device, paths: int, poll: Callable[[], None]) -> None:
        self.engines = [CpuEngine(plan, device, paths, training=False) for plan in plans]
        for engine in self.engines:
            engine.poll = poll

    def scores(self, sampler: Sampler, paths: range) -> list[Scores]:
        return [engine.scores(sampler, paths) for engine in self.engines]


def relayed_scores(
    plans: Sequence[Plan], sampler: Sampler, paths: range, device: Device, poll: Callable[[], None]
) -> list[Scores]:
    """Each plan's, to the last bit as one engine would give them. Only the calling thread calls `poll`."""
    pair, ended = 2 * sampler.population, threading.Event()
    length = max(min(sampler.kept_paths // 2, len(paths) // STRETCHES) // pair, 1) * pair

    def give_up_once_ended() -> None:
        if ended.is_set():
            raise CancelledError

    own = _Crew(plans, device._replace(threads=device.threads // 2), length, poll)
    other = _Crew(plans, device._replace(threads=device.threads - device.threads // 2), length, give_up_once_ended)
    found: dict[int, list[Scores]] = {}
    handed: dict[Future[list[Scores]], tuple[Sampler, range]] = {}

    def collect(seconds: float) -> None:
        for future in wait(handed, seconds).done:
            found[handed.pop(future)[1].start] = future.result()

    with ThreadPoolExecutor(1, "sddenet-relay") as pool:
        try:
            for first in paths[::length]:
                poll()
                stretch = range(first, min(first + length, paths.stop))
                held = sampler.holding(stretch, own.engines[0].supply)
                collect(0)
                if len(handed) < AHEAD:
                    with suppress(RuntimeError):  # no new work once the main thread has ended
                        handed[pool.submit(other.scores, held, stretch)] = held, stretch
                        continue
                found[first] = own.scores(held, stretch)
            for future in reversed(list(handed)):
                if future.cancel():
                    held, stretch = handed.pop(future)
                    found[stretch.start] = own.scores(held, stretch)
            while handed:
                poll()
                collect(POLL_SECONDS)
        finally:
            ended.set()
    return [Scores.joined(parts) for parts in zip(*(found[first] for first in sorted(found)), strict=True)]
