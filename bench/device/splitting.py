"""Where a training step's time goes: to each kernel, to launching them, and to the rest of the host's work."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

from bench.harness.report import Row
from bench.harness.tuning import seconds_per_step
from bench.rivals.ours import Ours

PARTS = "draws", "pack", "rollout", "means", "sums", "update"
METHOD = (
    "Milliseconds a step. Each part is the time between CUDA events before and after it, which includes its launch "
    "if the card was idle. Launches is the host's time in those calls, and host is the rest of its time, waits apart."
)


class _Watch:
    """Times calls on the host, and by events on the card. The simulator has only the one clock."""

    def __init__(self, engine: Any) -> None:
        self.cuda, self.on_host = None if engine.device.simulated else engine.xp.cuda, Counter[str]()
        self._events: list[tuple[str, Any, Any]] = []

    def _mark(self) -> Any:
        if self.cuda is None:
            return time.perf_counter()
        event = self.cuda.Event()
        event.record()
        return event

    def timing(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            entered, before, started = time.perf_counter(), self._mark(), time.perf_counter()
            result = function(*arguments)
            self.on_host[name] += (own := time.perf_counter() - started)
            self._events.append((name, before, self._mark()))
            self.on_host["watching"] += time.perf_counter() - entered - own
            return result

        return timed

    def on_card(self, name: str) -> float:
        pairs = [pair for part, *pair in self._events if part == name]
        if self.cuda is None:
            return sum(after - before for before, after in pairs)
        self.cuda.get_current_stream().synchronize()
        return sum(self.cuda.get_elapsed_time(*pair) for pair in pairs) / 1e3


def split(rival: Ours, steps: int) -> Row:
    rival.run(3)  # its graphs are recorded on their second use
    whole, engine = seconds_per_step(rival, steps), rival.stepper.engine
    watch, repeat, drawer = _Watch(engine), engine.repeat, engine.supply.drawer
    watched = {
        "repeat": lambda key, work: watch.timing(key if isinstance(key, str) else key[0], repeat)(key, work),
        "supply": engine.supply._replace(drawer=drawer._replace(run=watch.timing("draws", drawer.run))),
        "_loaded": {
            name: watch.timing(name, launch) if name in PARTS else launch for name, launch in engine._loaded.items()
        },
        "to_host": watch.timing("waiting", engine.to_host),
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(engine, **watched))
        stack.enter_context(mock.patch.object(engine._card, "pace", watch.timing("waiting", engine._card.pace)))
        total = seconds_per_step(rival, steps) * steps
    parts = {name: watch.on_card(name) for name in PARTS}
    parts |= {"launches": sum(watch.on_host[name] for name in PARTS), "host": total - watch.on_host.total()}
    return {"step": 1e3 * whole, **{name: 1e3 * seconds / steps for name, seconds in parts.items()}}
