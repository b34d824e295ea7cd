"""The compiled CUDA build: offline everywhere, and on a GPU where there is one."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cuda_cases import CASES, many_mismatch, mismatch, product_mismatch, sensitivity_mismatch

import sddenet as sd
from sddenet.engine import device, new_engine
from sddenet.engine.cpu import CpuEngine
from sddenet.engine.cuda import engine, tuning
from sddenet.engine.cuda.blocks import Limits, choose_block
from sddenet.engine.plan import make_plan
from sddenet.engine.workload import Workload
from sddenet.methods.direct.presets import paper_network
from sddenet.model.traced import Model
from sddenet.policies.policy import new_policy

needs_compiler = pytest.mark.skipif(importlib.util.find_spec("numba_cuda") is None, reason="needs numba-cuda")
H100, SMALL = Limits((9, 0), 132, 226 * 1024, 2**36), Limits((7, 5), 14, 63 * 1024, 2**31)


def python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_ENABLE_CUDASIM"}
    done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def offline(*arguments):
    return json.loads(python((Path(__file__).parents[1] / "offline_cuda.py"), *arguments))


@needs_compiler
@pytest.mark.parametrize("card", ["80", "90"])
@pytest.mark.slow
def test_the_papers_configurations_assemble_cleanly(card):
    reports = offline("assemble", card)
    assert len(reports) == 8
    for name, report in reports.items():
        assert report["cubin"] == b"\x7fELF".hex(), name
        assert report["spilled"] == [0, 0, 0], name
        assert report["float64"] == report["atomics"] == 0, name
        assert report["unplaced"] == 0, f"{name} has accesses whose memory space is not known"
        assert report["mma"] == (report["width"] >= 8), name


@needs_compiler
@pytest.mark.parametrize(
    ("case", "dtype", "paths", "hidden", "tolerance"),
    [
        ("lstm", "float32", 2, 17, 2e-6),
        ("mlp", "float32", 17, [70, 37], 2e-6),
        ("sloped", "float64", 9, [3], 1e-12),
        ("moving", "float64", 5, 2, 1e-12),
    ],
    ids=["a path a block", "tensor cores", "shuffles", "look-ups"],
)
@pytest.mark.slow
def test_the_compiled_build_matches_the_cpu(case, dtype, paths, hidden, tolerance):
    assert offline("emulate", case, dtype, paths, hidden) < tolerance


@needs_compiler
@pytest.mark.slow
def test_a_cluster_assembles_with_its_size():
    report = offline("cluster")
    assert report["cluster"] == [2, 2] and report["held"]


@needs_compiler
@pytest.mark.slow
def test_the_compiled_build_of_a_cluster_that_holds_its_weights_matches_the_cpu():
    assert offline("emulate", "lstm", "float32", 8, 5, "[8, 32, 2, true, true]") < 2e-6


@needs_compiler
@pytest.mark.slow
def test_each_kind_of_kernel_assembles_from_the_oldest_card_to_the_newest():
    reports = offline("features", "75,120", "population", "resampled")
    assert {name.split(", ")[1] for name in reports} >= {"rollout", "means", "gradient", "product", "history", "noise"}
    for name, report in reports.items():
        assert report["cubin"] == b"\x7fELF".hex() and report["atomics"] == report["unplaced"] == 0, name


@pytest.mark.skipif(importlib.util.find_spec("cupy") is None, reason="needs the cuda13 extra, but no GPU")
@pytest.mark.slow
def test_cupy_takes_every_call_and_a_step_is_all_launches():
    found = json.loads(python(Path(__file__).parents[1] / "hollow_cuda.py"))
    assert found["leaks"] == 0
    for name, counts in found["steps"].items():
        assert counts["launches in graphs"] > counts["launches"], name
        assert not counts.keys() & {"waits", "copies to the card", "graphs recorded"}, name


@pytest.mark.parametrize("name", sd.problems.BUILT_IN)
@pytest.mark.parametrize("kind", ["lstm", "mlp"])
def test_blocks_fill_the_card_and_fit_it(name, kind):
    model = Model(sd.problems.BUILT_IN[name]())
    policy = new_policy(model, paper_network(model.problem, kind), True, np.random.default_rng(0))
    for limits in H100, SMALL:
        for paths in 1, 128, 16_384:
            block = choose_block(make_plan(model, policy, "float32"), paths, True, limits)
            assert 4 * block.shared <= limits.shared
            assert block.places.scratch_at >= 0
            shapes = tuning.candidates(plan := make_plan(model, policy, "float32"), paths, limits)
            assert shapes[0] == block.shape and len(shapes) > 1
            assert all(4 * choose_block(plan, paths, True, limits, shape).shared <= limits.shared for shape in shapes)
            assert limits is H100 or all(shape.cluster == 1 for shape in shapes)
    narrow, wide = (
        choose_block(make_plan(model, policy, "float32"), n, True, H100).tiling.width for n in (128, 16_384)
    )
    assert narrow == (4 if name == "lq" else 1)
    assert wide >= 8


def test_the_cpu_path_imports_nothing_of_cuda():
    script = (
        "import sys, sddenet as sd; sd.train(sd.problems.Portfolio(), iterations=2, test_paths=8, device='cpu');"
        "print([m for m in sys.modules if m.startswith(('cupy', 'numba.cuda', 'numba_cuda.'))])"
    )
    assert python("-c", script).strip() == "[]"


@pytest.mark.skipif(importlib.util.find_spec("cupy") is not None, reason="CuPy is installed")
def test_cuda_without_a_gpu_says_what_to_install(monkeypatch):
    monkeypatch.delenv("NUMBA_ENABLE_CUDASIM")
    with pytest.raises(ValueError, match=r"CuPy is not installed.*cuda13"):
        sd.simulate(sd.problems.Portfolio(), device="cuda")


def test_auto_leaves_small_fits_on_the_cpu(monkeypatch):
    pde = sd.problems.HJB(dim=1, steps=1)
    sd.solve(pde, "dbdp1", iterations=1, device="cpu")  # Numba must not be imported while the simulator is off
    monkeypatch.delenv("NUMBA_ENABLE_CUDASIM", raising=False)
    monkeypatch.setattr(device, "_gpu", lambda threads, rank: device.Device("cuda", "a card", threads))
    assert device.choose_device("auto").kind == device.choose_device("cuda", small=True).kind == "cuda"
    assert "CPU" in sd.solve(pde, "dbdp1", iterations=1).settings["device"]


def test_auto_goes_by_the_size_of_the_job(monkeypatch):
    monkeypatch.delenv("NUMBA_ENABLE_CUDASIM", raising=False)
    monkeypatch.setattr(device, "_gpu", lambda threads, rank: device.Device("cuda", "a card", threads))
    narrow, wide = Workload(80, 500, 200, 128, 2000), Workload(80, 170_000, 2600, 4096, 2000)
    jobs = narrow, wide, wide._replace(passes=3)
    assert [device.choose_device("auto", 16, job=job).kind for job in jobs] == ["cpu", "cuda", "cpu"]
    assert device.choose_device("cuda", 16, job=narrow).kind == "cuda"


def test_a_sparing_card_leaves_small_scoring_to_the_cpu(monkeypatch):
    monkeypatch.setattr(engine, "CudaEngine", lambda *arguments: "on the card")
    model, card = Model(sd.problems.Portfolio()), device.Device("cuda", "a card", 2, sparing=True)
    policy = new_policy(model, sd.LSTM(60), True, np.random.default_rng(0))
    for dtype, paths in ("float32", 8), ("float64", 4096):
        assert isinstance(new_engine(model, policy, card, dtype, paths), CpuEngine)
    for where, paths, training in (card, 4096, False), (card, 8, True), (card._replace(sparing=False), 8, False):
        assert new_engine(model, policy, where, "float32", paths, training=training) == "on the card"


def test_a_gpu_runs_candidates_products_and_sensitivities(gpu):
    assert max(many_mismatch("lstm", gpu, 37), many_mismatch("population", gpu, 37), product_mismatch(gpu)) < 1e-12
    assert sensitivity_mismatch("cuda", 601) < 1e-10


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("dtype", "paths", "tolerance"),
    [("float64", 33, 1e-12), ("float64", 1201, 1e-12), ("float32", 601, 2e-5), ("float32", 5000, 2e-5)],
)
def test_a_gpu_matches_the_cpu(gpu, case, dtype, paths, tolerance):
    problem, network, risk = CASES[case]
    assert mismatch(problem(), network, risk, gpu, paths, dtype) < tolerance


def test_a_gpu_trains(gpu):
    result = sd.train(sd.problems.Portfolio(), device="cuda")
    assert result.settings["device"] == gpu.name
    assert result.test.gap < 5e-4


def test_a_gpu_shoots_as_the_cpu_does(gpu):
    pde, settings = sd.problems.HJB(dim=2, steps=3), {"iterations": 5, "dtype": "float64"}
    ours, theirs = (sd.solve(pde, "deep-bsde", device=device, **settings).value for device in ("cuda", "cpu"))
    assert ours == pytest.approx(theirs, rel=1e-6)


def test_a_gpu_solves_backwards(gpu):
    """Against the closed form: rounding turns the optimiser's axes, so even two thread counts give different runs."""
    pde = sd.problems.HJB(dim=10)
    assert sd.solve(pde, "dbdp1", device="cuda").value == pytest.approx(pde.exact, rel=5e-3)


def test_a_gpu_follows_a_risk_and_a_bound_as_the_cpu_does(gpu):
    problem, network = sd.problems.Consumption(steps=10), sd.MLP((8,), lipschitz=2.0)
    settings = {"risk": sd.CVaR(0.9), "iterations": 30, "dtype": "float64", "test_paths": 64}
    ours, theirs = (sd.train(problem, network, device=device, **settings).policy for device in ("cuda", "cpu"))
    np.testing.assert_allclose(ours.flat_weights(), theirs.flat_weights(), rtol=1e-6, atol=1e-9)
