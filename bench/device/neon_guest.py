"""The side of `python -m bench neon` that trains. It writes lines of JSON: requests for kernels, then its outcomes."""

from __future__ import annotations

import json
import platform
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from bench.harness.cases import Case
from bench.rivals.ours import Ours
from sddenet.engine import cache

# Each network and each problem, in both precisions.
NAMES = "portfolio-lstm", "consumption-gru", "lq-peephole", "markowitz-mlp"
CASES = [(name, dtype) for dtype in ("float64", "float32") for name in NAMES]
PATHS, THREADS = 37, 2  # the last tile is part full
STEPS = {"float64": 20, "float32": 0}  # in float32, Adam would blow up the rounding of tiny gradients


def _compile_on_host() -> None:
    fetch, entry = cache.fetch, {}

    def noting(name: str, source: str, build: Callable[[dict[str, Any]], bytes]) -> bytes:
        entry.update(name=name, source=source)
        return fetch(name, source, build)

    def cpu_object(function: Callable[..., Any], *arguments: Any) -> bytes:
        print(json.dumps(entry | {"function": function.__name__, "arguments": arguments}), flush=True)
        return bytes.fromhex(input())

    cache.fetch = noting
    sys.modules["sddenet.kernels.compiler.native"] = SimpleNamespace(cpu_object=cpu_object)


def _outcome(name: str, dtype: str) -> tuple[float, dict[str, list[float]]]:
    """The loss, the gradient and the weights after some training steps, on noise that the kernels make."""
    rival = Ours(Case(name, PATHS, dtype, threads=THREADS).small())
    rival.run(STEPS[dtype])
    engine = rival.stepper.engine
    gradient, totals = engine.gradient(rival.stepper.sampler, range(PATHS), STEPS[dtype], PATHS)
    return float(totals[0]), {"the gradient": gradient.tolist(), "the weights": engine.weights.tolist()}


if __name__ == "__main__":
    if "--native" not in sys.argv:
        _compile_on_host()
    print(json.dumps({"machine": platform.machine(), "outcomes": [_outcome(*case) for case in CASES]}))
