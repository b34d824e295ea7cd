"""The CUDA build against the CPU's, in the simulator, with poisoned memory and a race detector."""

import inspect
import threading

import numpy as np
import pytest
from cuda_cases import (
    CASES,
    SIMULATED,
    Everything,
    built,
    many_mismatch,
    mismatch,
    product_mismatch,
    sensitivity_mismatch,
)

import sddenet as sd
from sddenet.engine import new_engine
from sddenet.engine.cuda import engine as cuda
from sddenet.engine.cuda import tuning
from sddenet.engine.cuda.blocks import Limits, Shape
from sddenet.engine.cuda.simulator import Simulator
from sddenet.kernels.language import primitives
from sddenet.kernels.networks import lstm
from sddenet.kernels.targets.cuda import tiles
from sddenet.methods.direct import validation
from sddenet.methods.stepper import Stepper
from sddenet.model import sampling
from sddenet.optimisers.soap import Soap

pytestmark = pytest.mark.usefixtures("simulator")
ROOMY = 2**17


@pytest.fixture
def races(monkeypatch):
    """Addresses that two threads touch, at least one of them writing, with no barrier between that holds both."""
    from numba.cuda.simulator.kernel import BlockThread

    found, touched = [], {}

    def watched(access, writes):
        def wrapper(rows, row, *value):
            me = threading.current_thread()
            if not isinstance(row, slice):
                place = me._manager, id(rows.data), rows._address(row)
                in_block = getattr(me, "barriers", 0), me.threadIdx.z
                for stretch, who in (in_block, me), (getattr(me, "meetings", 0), me.threadIdx.z):
                    others = touched.setdefault((place, stretch), {})
                    others[who] = others.get(who, False) or writes
                    if len(others) > 1 and any(list(others.values())):
                        found.append(inspect.currentframe().f_back.f_code.co_name)
            return access(rows, row, *value)

        return wrapper

    def met():
        me = threading.current_thread()
        primitives.cluster_sync()
        me.meetings = getattr(me, "meetings", 0) + 1

    def counted(me, wait=BlockThread.syncthreads):
        wait(me)
        me.barriers = getattr(me, "barriers", 0) + 1

    monkeypatch.setattr(primitives.Rows, "__getitem__", watched(primitives.Rows.__getitem__, False))
    monkeypatch.setattr(primitives.Rows, "__setitem__", watched(primitives.Rows.__setitem__, True))
    monkeypatch.setattr(BlockThread, "syncthreads", counted)
    monkeypatch.setattr(tiles, "cluster_sync", met)
    return found


def card(monkeypatch, threads, processors=100, shared=ROOMY, memory=2**30):
    monkeypatch.setattr(Simulator, "limits", Limits((9, 0), processors, shared, memory, threads, warp=1))


LAYOUTS = {  # threads, processors, shared memory and paths
    "one thread": (1, 100, ROOMY, 2),
    "three threads a path": (3, 100, ROOMY, 1),
    "two paths a block": (4, 1, ROOMY, 3),
    "nothing on chip": (8, 100, 64, 3),
}
# These differ from another case only in their generated source or their draws.
ONCE = "deeponet", "fourier", "convex", "deepset", "symmetric value", "resampled", "called"


@pytest.mark.parametrize(
    ("layout", "case"),
    [(layout, case) for layout in LAYOUTS for case in CASES if case not in ONCE or layout == "three threads a path"],
)
@pytest.mark.slow
def test_every_feature_matches_the_cpu(layout, case, monkeypatch, races):
    *sizes, paths = LAYOUTS[layout]
    card(monkeypatch, *sizes)
    problem, network, risk = CASES[case]
    assert mismatch(problem(), network, risk, SIMULATED, paths) < 1e-12
    assert races == []


@pytest.mark.parametrize(
    ("network", "shape"),
    [
        (sd.LSTM(5), Shape(2, 2, cluster=2)),
        (sd.MLP((17,), window=0.2), Shape(1, 2, cluster=3, held=True, trims=True)),
        (CASES["sloped"][1], Shape(1, 2, held=True)),
    ],
    ids=["a cluster", "with a block to spare", "both ways in one pass"],
)
@pytest.mark.slow
def test_tuned_shapes_match_the_cpu(network, shape, monkeypatch, races):
    card(monkeypatch, threads=2)
    problem = CASES["sloped" if network.with_slopes else "lstm"][0]()
    with tuning.trying(shape):
        assert mismatch(problem, network, None, SIMULATED, 2) < 1e-12
    assert races == []


@pytest.mark.slow
def test_a_cluster_needs_barriers_of_its_own(monkeypatch, races):
    card(monkeypatch, threads=1)
    monkeypatch.setattr(tiles, "cluster_sync", primitives.sync)
    with tuning.trying(Shape(1, 1, cluster=2)):
        mismatch(Everything(), sd.LSTM(5), None, SIMULATED, 1)
    assert "_exchange" in races


def test_a_winner_is_used_for_its_own_sizes_unless_it_is_damaged(monkeypatch, tmp_path):
    def shape(units=3, paths=4):
        return new_engine(*built(Everything(), sd.LSTM(units)), SIMULATED, "float32", paths, training=True).block.shape

    card(monkeypatch, threads=4)
    monkeypatch.setenv("SDDENET_CACHE", str(tmp_path))
    engine = new_engine(*built(Everything(), sd.LSTM(3)), SIMULATED, "float32", 4, training=True)
    usual, *_, other = tuning.candidates(engine.plan, 4, engine.limits)
    tuning.keep(engine.plan, 4, engine.limits, other)
    assert shape() == other != usual == engine.block.shape == shape(units=4) == shape(paths=8)
    for text in "{", "[]", '{"width": 3, "threads": 4}', '{"width": "2", "threads": 4}':
        next(tmp_path.glob("*.tuned")).write_text(text)
        assert shape() == usual


@pytest.mark.slow
def test_many_candidates_run_as_each_does_alone(monkeypatch, races):
    card(monkeypatch, threads=2, shared=64)
    assert many_mismatch("lstm", SIMULATED, 3) < 1e-12
    assert races == []


def test_sensitivities_match_the_cpu(monkeypatch, races):
    card(monkeypatch, threads=4)
    assert sensitivity_mismatch("cuda", 4) < 1e-10
    assert races == []


def test_the_optimisers_products_are_numpys(races):
    assert product_mismatch(SIMULATED) < 1e-14
    assert races == []


@pytest.mark.slow
def test_soaps_step_can_be_replayed(monkeypatch):
    """A graph repeats the same launches, and cannot wait for the host. Only the turns of the axes may."""
    card(monkeypatch, threads=1)
    model, policy = built(sd.problems.Consumption(horizon=0.2, steps=2, delay=0.1), sd.MLP((2,), 0.0))
    stepper = Stepper(model, sampling.Sampler(model, 0, "", "float64", even=True), policy, SIMULATED, 2, Soap)
    events, recorded, waits, load = [], {}, [], Simulator.load

    def repeat(self, key, work):
        events.clear()
        work()
        assert events == recorded.setdefault(key, events.copy())
        assert "wait" not in events

    def noting(self, kernel):
        return lambda *arguments: events.append(kernel) or load(self, kernel)(*arguments)

    monkeypatch.setattr(Simulator, "repeat", repeat)
    monkeypatch.setattr(Simulator, "load", noting)
    monkeypatch.setattr(Simulator, "to_host", lambda self, x: events.append("wait") or waits.append(step) or x.copy())
    for step in range(1, 6):
        stepper.step(step, 0.01)
    assert recorded["covariances"] and recorded["update", 1.0]
    assert set(waits) == {1, 3}


def test_a_lone_step_keeps_its_values_for_the_adjoint(monkeypatch, races):
    card(monkeypatch, threads=3)
    problem = Everything(horizon=0.1, steps=1)
    assert sd.gradcheck(problem, sd.LSTM(3), device="cpu").error < 1e-6
    assert mismatch(problem, sd.LSTM(3), None, SIMULATED, 2) < 1e-12
    assert races == []


@pytest.mark.slow
def test_wide_tiles_in_float32(monkeypatch, races):
    card(monkeypatch, threads=8, processors=1)
    assert mismatch(Everything(), sd.MLP((9,)), None, SIMULATED, 9, "float32") < 2e-5
    assert races == []


@pytest.mark.slow
def test_a_batch_beyond_the_memory_runs_in_chunks(monkeypatch):
    card(monkeypatch, threads=1, memory=45_000)
    launches = []
    monkeypatch.setattr(cuda.CudaEngine, "_add_sums", counting(cuda.CudaEngine._add_sums, launches))
    assert mismatch(Everything(), sd.LSTM(3), None, SIMULATED, 5) < 1e-12
    assert launches == [True, False, False]


def counting(method, calls):
    def wrapper(self, *arguments):
        calls.append(arguments[-1])
        return method(self, *arguments)

    return wrapper


def test_too_little_memory_is_explained(monkeypatch):
    card(monkeypatch, threads=1, memory=1000)
    with pytest.raises(ValueError, match=r"needs about .* GB .* free\. Use fewer steps"):
        mismatch(Everything(), sd.LSTM(3), None, SIMULATED, 2)


def test_running_out_of_memory_is_explained(monkeypatch):
    def fail(self, name, size):
        raise MemoryError("Out of memory allocating 8 bytes")

    monkeypatch.setattr(cuda.CudaEngine, "_reserve", fail)
    with pytest.raises(MemoryError, match=r"ran out of memory.*smaller batch"):
        mismatch(Everything(), sd.LSTM(3), None, SIMULATED, 2)


def test_a_missing_barrier_is_caught(monkeypatch, races):
    card(monkeypatch, threads=3)
    monkeypatch.setattr(lstm, "sync", lambda: None)
    mismatch(Everything(), sd.LSTM(4), None, SIMULATED, 1)
    assert "unit_forward" in races or "warp_multiply" in races


def test_gradcheck_runs_on_the_cuda_build(monkeypatch):
    card(monkeypatch, threads=2)
    problem = sd.problems.Consumption(horizon=0.3, steps=3, delay=0.1)
    assert sd.gradcheck(problem, sd.LSTM(2), device="cuda", paths=1).error < 1e-6


def test_simulated_paths_match_the_cpu(monkeypatch):
    card(monkeypatch, threads=2, processors=1)
    problem = sd.problems.Portfolio(horizon=0.15, steps=3, history_length=0.1)
    ours, theirs = (sd.simulate(problem, problem.solution, paths=3, device=device) for device in ("cuda", "cpu"))
    for name in "x", "u", "noise", "history", "objective":
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-12, equal_nan=False)


@pytest.mark.slow
def test_a_run_trains_as_on_the_cpu_and_loads_there(monkeypatch, tmp_path):
    for name in "CURVE_PATHS", "ROUND_PATHS":
        monkeypatch.setattr(validation, name, 4)
    monkeypatch.setattr(sampling, "EVEN_GROUP", 2)
    card(monkeypatch, threads=1)
    problem = sd.problems.Consumption(horizon=0.3, steps=3, delay=0.1)
    # SOAP's first axes hang on rounding, as a few gradients leave most directions open.
    settings = {"iterations": 3, "batch_size": 2, "dtype": "float64", "test_paths": 4, "optimiser": "adam"}
    trained = sd.train(problem, sd.LSTM(2), device="cuda", out=tmp_path / "run.h5", **settings)
    loaded = sd.load(tmp_path / "run.h5")
    assert sd.evaluate(problem, loaded.policy, paths=4, device="cpu").mean == pytest.approx(
        trained.test.mean, rel=1e-12
    )
    on_cpu = sd.train(problem, sd.LSTM(2), device="cpu", **settings)
    np.testing.assert_allclose(trained.policy.flat_weights(), on_cpu.policy.flat_weights(), rtol=1e-6, atol=1e-9)
