"""Everything that a user waits for, apart from training itself."""

from __future__ import annotations

import functools
import statistics
import tempfile
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import sddenet as sd
from bench.harness import report
from bench.harness.commands import sddenet
from bench.harness.report import Row
from sddenet.problems import BUILT_IN

REPEATS, PATHS, SIMULATED = 3, 65_536, 4096
METHOD = (
    f"Commands are timed from starting Python to its exit, and calls inside a running process. Each is the median of "
    f"{REPEATS} after one untimed, but for the runs that test the cache, which happen once and train for one iteration."
)
MODEL = """\
from dataclasses import dataclass
import numpy as np
import sddenet as sd

@dataclass
class Markowitz(sd.Problem):
    horizon: float = 1.5
    steps: int = 60
    premium: float = 0.5

    def history(self, t, rng, paths):
        return 0.0
    def drift(self, t, x, u):
        return self.premium * u.lag(0.5){more}
    def diffusion(self, t, x, u):
        return u.lag(0.5)
    def terminal(self, x):
        return np.sum((x - 1) ** 2)
"""


def _row(route: str, what: str, seconds: float, compiled: bool = False) -> Row:
    report.progress(f"{route}, {what}: {seconds:.3g} s")
    return {"route": route, "what": what, "ms": 1e3 * seconds, "said_compiling": "yes" * compiled}


def _cache(folder: Path, device: str) -> Iterator[Row]:
    def train(more: str, *options: str) -> tuple[float, bool]:
        source = folder / "model.py"
        source.write_text(MODEL.format(more=more))
        problem = ["--problem", f"{source}:Markowitz", "--device", device]
        saved = ["--out", folder / "model.h5", "--force"]
        done = sddenet("train", *problem, "--iterations", 1, *saved, *options, cache=folder / "cache")
        return done.seconds, done.compiled

    edit = " - 0.1 * np.tanh(x)"
    yield _row("cache", "first run, empty cache", *train(""))
    yield _row("cache", "the same again", *train(""))
    yield _row("cache", "after editing the drift", *train(edit))
    yield _row("cache", "after changing a parameter", *train(edit, "--set", "premium=0.7"))


def _command(what: str, *arguments: object) -> Row:
    runs = [sddenet(*arguments) for _ in range(1 + REPEATS)][1:]
    return _row("command", what, statistics.median(run.seconds for run in runs), any(run.compiled for run in runs))


def _seconds(call: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(call, number=1, repeat=1 + REPEATS)[1:])


def _calls(name: str, saved: Path, device: str) -> Iterator[Row]:
    problem = BUILT_IN[name]()
    result = sd.train(problem, iterations=20, seed=0, device=device, progress=False)
    policy = result.policy
    calls: dict[str, Callable[[], object]] = {
        f"evaluate, {PATHS:,} paths": functools.partial(sd.evaluate, problem, policy, paths=PATHS, device=device),
        f"simulate, {SIMULATED:,} paths": functools.partial(
            sd.simulate, problem, policy, paths=SIMULATED, device=device
        ),
        "gradcheck": functools.partial(sd.gradcheck, problem, device=device),
        "save": functools.partial(result.save, saved, overwrite=True),
        "load": functools.partial(sd.load, saved),
    }
    for what, call in calls.items():
        yield _row("call", f"{name}: {what}", _seconds(call))
    yield _row("call", f"{name}: a controller's step", _controller_step(policy))


def _controller_step(policy: sd.Policy) -> float:
    controller, x, times = policy.controller(), np.ones(policy.state_dim), []
    for _ in range(1 + REPEATS):
        controller.reset(np.ones((policy.history_steps + 1, policy.state_dim)))
        times.append(timeit.timeit(lambda: controller.step(x), number=policy.steps) / policy.steps)
    return statistics.median(times[1:])


def run(device: str, out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows, files = list(_cache(Path(folder), device)), {name: Path(folder, f"{name}.h5") for name in BUILT_IN}
        for name, saved in files.items():
            rows += _calls(name, saved, device)
        rows.append(_command("--help", "--help"))
        for name, saved in files.items():
            rows.append(
                _command(f"{name}: evaluate, {PATHS:,} paths", "evaluate", saved, "--paths", PATHS, "--device", device)
            )
            rows.append(_command(f"{name}: gradcheck", "gradcheck", "--problem", name, "--device", device))
    report.save(out, {"waiting": rows}, method=METHOD)
    report.show(f"Waiting on {device}", rows, method=METHOD)
