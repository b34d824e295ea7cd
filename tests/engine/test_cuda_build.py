"""The compiled CUDA build: offline everywhere, and on a GPU where there is one."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cuda_cases import CASES, mismatch

import sddenet as sd
from sddenet.engine import device
from sddenet.engine.cuda.blocks import Limits, choose_block
from sddenet.engine.plan import make_plan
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
