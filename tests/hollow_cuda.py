"""The package's use of the real CuPy, on `hollow_driver`. It needs the cuda13 extra and no GPU, and runs as a script.

It prints, for each named check, what the driver counted, and raises if CuPy or the driver refuses anything.
`cold PROBLEM` instead times all that the default command compiles up to its first validation. For that, SDDENET_CACHE
and CUPY_CACHE_DIR have to name empty folders.
"""

import contextlib
import gc
import json
import os
import sys
import time
from collections import defaultdict
from unittest import mock

from hollow_driver import Driver

from sddenet.engine.cuda.blocks import Limits

DRIVER = Driver(Limits((9, 0), 132, 226 * 1024, 2**36))
DRIVER.install()

import cupy  # noqa: E402
import numpy as np  # noqa: E402
from cuda_cases import CASES, Everything, built  # noqa: E402

import sddenet as sd  # noqa: E402
from sddenet.engine import ahead, cache, new_engine  # noqa: E402
from sddenet.engine.cuda import card  # noqa: E402
from sddenet.engine.device import choose_device  # noqa: E402
from sddenet.methods.stepper import Stepper  # noqa: E402
from sddenet.model.sampling import Sampler  # noqa: E402
from sddenet.optimisers import OPTIMISERS  # noqa: E402

SETTLED = 12  # steps, by which every graph has been recorded


def _stepper(problem, network, risk=None, optimiser="soap", dtype="float32", batch=128):
    model, policy = built(problem, network)
    sampler, device = Sampler(model, 0, "", dtype, paired=True, even=True), choose_device("cuda", 2)
    stepper = Stepper(model, sampler, policy, device, batch, OPTIMISERS[optimiser].new, risk=risk)
    for iteration in range(SETTLED):
        stepper.step(iteration, 0.01)
    return stepper


def _two_more_steps(stepper):
    DRIVER.counts.clear()
    for iteration in SETTLED, SETTLED + 1:
        stepper.step(iteration, 0.01)
    return dict(DRIVER.counts)


def features():
    """Two steps of each case, and then all else that is asked of a training engine."""
    counts = {}
    for name, (problem, network, risk) in CASES.items():
        counts[name] = _two_more_steps(stepper := _stepper(problem(), network, risk))
        stepper.restore(stepper.state())
        stepper.engine.record(stepper.sampler, range(37))
    return counts


def steps():
    problem, bounded = sd.problems.Consumption(), sd.MLP((8,), lipschitz=2.0)
    with cupy.cuda.Stream(non_blocking=True):
        on_a_stream = _two_more_steps(_stepper(problem, sd.LSTM(4)))
    return {
        "soap": _two_more_steps(_stepper(problem, sd.LSTM(4))),
        "in chunks": _two_more_steps(_stepper(problem, sd.LSTM(4), batch=2**16 + 6)),
        "a risk and a bound": _two_more_steps(_stepper(problem, bounded, sd.CVaR(0.9), "adam", "float64")),
        "on the caller's stream": on_a_stream,
    }


def leaks():
    """The bytes that are not returned to the card after some steppers, beyond those after the first."""
    used = []
    for _ in range(4):
        _stepper(sd.problems.Consumption(), sd.LSTM(4))
        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()
        used.append(DRIVER.used)
    return used[-1] - used[0]


def commands():
    """No kernel runs and no memory is used twice, so every cost and every gradient is zero."""
    cupy.cuda.set_allocator(None)
    problem, pde = sd.problems.Consumption(), sd.problems.HJB(dim=10, steps=4)
    result = sd.train(problem, device="cuda", threads=2, iterations=30)
    sd.evaluate(problem, result.policy, device="cuda")
    sd.simulate(problem, result.policy, device="cuda")
    sd.sensitivities(problem, 1.0, "sigma", device="cuda")
    sd.solve(pde, "dbdp2", iterations=2, device="cuda")
    sd.solve(pde, "deep-bsde", iterations=2, device="cuda")
    model, policy = built(Everything(), sd.LSTM(3))
    engine = new_engine(model, policy, choose_device("cuda", 2), "float64", 111)
    engine.scores_of_many(np.tile(policy.flat_weights(), (3, 1)), Sampler(model, 0, "", "float64"), 37, 0)
    return dict(DRIVER.counts)


def cold(problem):
    """Processor seconds. Each chore of another process runs alone, after those whose pieces it would wait for."""
    seconds = defaultdict(list)

    def one_by_one(chores, cores):
        for chore in reversed(chores):
            if chore := [task for task in chore if not task.is_built]:
                before = sum(os.times()[2:4])
                ahead._launch(chore).wait()
                what = f"{chore[0].function.__name__} of {len(chore)}"
                seconds[f"other processes, {what}"].append(sum(os.times()[2:4]) - before)

    def timed(name, function):
        def call(*arguments, **keywords):
            before, result = time.thread_time(), function(*arguments, **keywords)
            if (spent := time.thread_time() - before) > 0.01:
                seconds[name].append(spent)
            return result

        return mock.patch.object(sys.modules[function.__module__], function.__name__, call)

    cupy.cuda.set_allocator(None)
    seconds["this process, imports"].append(time.thread_time())
    with (
        mock.patch.object(ahead, "start", one_by_one),
        timed("this process, our pieces", cache.fetch),
        timed("this process, CuPy's kernels", cupy.cuda.compiler._compile_module_with_cache),
        contextlib.suppress(SystemExit),
    ):
        sd.train(sd.problems.BUILT_IN[problem](), device="cuda", threads=2, callback=sys.exit)
    return {name: {"sum": round(sum(each), 2), "each": np.round(each, 2).tolist()} for name, each in seconds.items()}


def _checked(names):
    checks = {one.__name__: one for one in (features, steps, leaks, commands)}
    with mock.patch.object(card, "cubin", lambda *_: b"never run"), mock.patch.object(ahead, "start"):
        return {name: checks[name]() for name in names or checks}


if __name__ == "__main__":
    try:
        print(json.dumps(cold(sys.argv[2]) if sys.argv[1:2] == ["cold"] else _checked(sys.argv[1:])))
    finally:
        assert not DRIVER.faults, DRIVER.faults
