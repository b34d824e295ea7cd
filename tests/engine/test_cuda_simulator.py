"""The CUDA build against the CPU's, in the simulator, with poisoned memory and a race detector."""

import inspect
import threading

import numpy as np
import pytest
from cuda_cases import CASES, SIMULATED, Everything, mismatch

import sddenet as sd
from sddenet.engine.cuda import engine as cuda
from sddenet.engine.cuda.blocks import Limits
from sddenet.engine.cuda.simulator import Simulator
from sddenet.kernels.language import primitives
from sddenet.kernels.networks import lstm
from sddenet.methods.direct import validation
from sddenet.model import sampling

pytestmark = pytest.mark.usefixtures("simulator")
ROOMY = 2**17


@pytest.fixture
def races(monkeypatch):
    """Addresses that two threads touch between the same two barriers, at least one of them writing."""
    from numba.cuda.simulator.kernel import BlockThread

    found, touched = [], {}

    def watched(access, writes):
        def wrapper(rows, row, *value):
            me = threading.current_thread()
            if not isinstance(row, slice):
                key = me._manager, getattr(me, "barriers", 0), id(rows.data), rows._address(row)
                others = touched.setdefault(key, {})
                others[me] = others.get(me, False) or writes
                if len(others) > 1 and any(list(others.values())):
                    found.append(inspect.currentframe().f_back.f_code.co_name)
            return access(rows, row, *value)

        return wrapper

    def counted(me, wait=BlockThread.syncthreads):
        wait(me)
        me.barriers = getattr(me, "barriers", 0) + 1

    monkeypatch.setattr(primitives.Rows, "__getitem__", watched(primitives.Rows.__getitem__, False))
    monkeypatch.setattr(primitives.Rows, "__setitem__", watched(primitives.Rows.__setitem__, True))
    monkeypatch.setattr(BlockThread, "syncthreads", counted)
    return found


def card(monkeypatch, threads, processors=100, shared=ROOMY, memory=2**30):
    monkeypatch.setattr(Simulator, "limits", Limits((9, 0), processors, shared, memory, threads, warp=1))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("threads", "processors", "shared", "paths"),
    [(1, 100, ROOMY, 2), (3, 100, ROOMY, 1), (4, 1, ROOMY, 3), (8, 100, 64, 3)],
    ids=["one thread", "three threads a path", "two paths a block", "nothing on chip"],
)
@pytest.mark.slow
def test_every_feature_matches_the_cpu(case, threads, processors, shared, paths, monkeypatch, races):
    card(monkeypatch, threads, processors, shared)
    problem, network, risk = CASES[case]
    assert mismatch(problem(), network, risk, SIMULATED, paths) < 1e-12
    assert races == []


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
