"""The benchmark's rivals do the same work as sddenet, and its harness reports what happened."""

import itertools
import os
import re
import sys

import h5py
import numpy as np
import pytest

import sddenet as sd
from bench.device import checks, gpu
from bench.harness import parity, settings, tuning, worker
from bench.harness.cases import PAPER, Case
from bench.harness.feature_cases import FEATURES, FeatureCase
from bench.harness.pde_cases import PdeCase
from bench.harness.race import Track
from bench.rivals import rival_class
from bench.rivals.ours import Ours
from bench.speed import steps
from sddenet.kernels.targets.cpu.simd import host_simd
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.policies.policy import new_policy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The benchmark runs on Linux.")


@pytest.fixture(params=["jax", "torch"])
def framework(request):
    pytest.importorskip(request.param)
    return rival_class(request.param)


@pytest.mark.parametrize("name", [*PAPER, "markowitz-lstm"])
@pytest.mark.slow
def test_framework_gives_our_loss_and_gradient(framework, name):
    case = Case(name, 9, "float64").small()
    inputs = case.parity_inputs()
    parity.require_same(name, framework(case).gradient(*inputs), Ours(case).gradient(*inputs), case.dtype)


@pytest.mark.parametrize("name", PAPER[1::2])
@pytest.mark.slow
def test_framework_draws_from_our_distribution(framework, name):
    case = Case(name, 20_000, "float64").small()
    model, _ = case.build()
    history, noise = (np.asarray(array) for array in framework(case).sample())
    ours = Sampler(model, 0, "test", float).draws(0, case.batch).history
    # The bounds are at least five standard errors of a difference at this batch.
    assert np.all(np.abs(history.mean(1) - ours.mean(0)) < 0.06 * ours.std(0))
    np.testing.assert_allclose(history.std(1), ours.std(0), rtol=0.06)
    np.testing.assert_allclose(noise.std(1), model.h**0.5, rtol=0.03)


@pytest.mark.parametrize(
    ("loss", "gradient", "expected", "blamed"),
    [(1.001, 2.0, 2.0, "loss"), (1.0, 2.001, 2.0, "gates"), (1.0, np.nan, 2.0, "gates"), (1.0, 0.0, 0.0, "gates")],
)
def test_parity_refuses_a_wrong_or_empty_result(loss, gradient, expected, blamed):
    with pytest.raises(AssertionError, match=blamed):
        parity.require_same(
            "planted", (loss, {"gates": np.full(3, gradient)}), (1.0, {"gates": np.full(3, expected)}), "float64"
        )


def test_device_parity_names_a_planted_fault_and_goes_on(monkeypatch, capsys):
    honest = Ours.own_gradient

    def faulty(self, *inputs):
        loss, tensors = honest(self, *inputs)
        return loss + (self.case.name == "markowitz-gru") * next(faults), tensors

    faults = itertools.count()
    monkeypatch.setattr(Ours, "own_gradient", faulty)
    with pytest.raises(AssertionError, match="Failed cases: 1"):
        checks.cpu_parity("cpu", "markowitz", "float64")
    printed = capsys.readouterr().out
    assert re.search(r"markowitz-gru, float64, \d+ paths: FAILED", printed)
    assert re.search(r"markowitz-mlp, float64, \d+ paths: error", printed)


def test_operations_count_the_warm_up_of_the_cell_alone():
    assert Case("portfolio-lstm").operations() == 6 * 128 * (240 * 63 * (100 + 79) + 2 * 61 * 100)
    assert Case("portfolio-mlp").operations() == 6 * 128 * 17_474 * 100


@pytest.mark.slow
def test_steps_writes_a_table_a_file_and_a_plot(tmp_path, capsys):
    pytest.importorskip("jax")
    steps.run([Case("consumption-mlp", 8).small()], ["jax"], 2, True, tmp_path / "steps.h5")
    assert "paths/s" in capsys.readouterr().out
    assert (tmp_path / "steps.png").read_bytes().startswith(b"\x89PNG")
    with h5py.File(tmp_path / "steps.h5") as file:
        table = file["steps"]
        assert list(table["rival"].asstr()) == ["sddenet", "jax"]
        np.testing.assert_allclose(table["ms"], np.median(table["turns_ms"], axis=1))
        assert table["error"][1] < parity.TOLERANCE["float32"]
        assert min(table["peak_mb"]) > 10


@pytest.mark.slow
def test_rivals_that_compile_ahead_race_as_usual():
    pytest.importorskip("jax")
    case = Case("consumption-mlp", 8).small()
    with Track(1, 0.01) as track:
        track.compile_ahead([[case]], ["sddenet", "jax"])
        ours, theirs = track.race(case, ["jax"])
        track.release(case)
        assert not track.own
    assert (ours["rival"], theirs["rival"]) == ("sddenet", "jax")
    assert theirs["error"] < parity.TOLERANCE["float32"]


@pytest.mark.parametrize(
    ("command", "seconds", "status", "printed"),
    [
        ([sys.executable, "-c", "print('fine')"], 600, "passed", "fine"),
        ([sys.executable, "-c", "raise SystemExit('broken')"], 600, "failed", "broken"),
        ([sys.executable, "-c", "import signal; signal.pause()"], 0, "timed out", ""),
        (["./no-such-program"], 600, "failed", "Cannot start"),
    ],
)
def test_a_part_reports_how_it_ended(command, seconds, status, printed):
    row = gpu.run_part(gpu.Part("part", command), seconds)
    assert row["status"] == status
    assert printed in row["output"]


@pytest.mark.parametrize("name", ["Execution", "Wall"])
@pytest.mark.slow
def test_the_plain_loop_solves_the_problem_that_we_do(name):
    """With its output layer at zero, its control is a known constant."""
    pytest.importorskip("jax")
    from bench.accuracy.hard.table import PROBLEMS
    from bench.rivals.jax_plain import PlainLoop

    problem = PROBLEMS[name]()
    model = Model(problem)
    loop = PlainLoop(model, new_policy(model, sd.LSTM(), False, np.random.default_rng(0)), 0)
    bias, control = (0.0, np.log(2)) if name == "Execution" else (0.8, 4 / (1 + np.exp(-0.8)) - 2)
    loop.weights = loop.weights[0], (0 * loop.weights[1]).at[-1, 0].set(bias)
    ours = sd.evaluate(problem, [control, 0.0][: model.m], device="cpu")
    assert ours.penalty > 1
    assert loop.objective(2**14) == pytest.approx(ours.mean + ours.penalty, rel=0.005)


def test_tuning_settles_each_option_on_its_fastest_value(monkeypatch):
    class Variant:
        def __init__(self, shards, unroll):
            self.seconds = {1: 4, 2: 3}[shards] + {1: 2, 2: 0, 4: 1}[unroll]

        def run(self, steps):
            pass

    monkeypatch.setattr(tuning, "seconds_per_step", lambda rival, steps: rival.seconds)
    assert tuning.fastest(Variant, {"shards": [1, 2], "unroll": [1, 2, 4]}) == {"shards": 2, "unroll": 2}


def test_the_frameworks_are_held_to_avx2_when_we_are(monkeypatch):
    monkeypatch.setattr(settings, "host_simd", host_simd.__wrapped__)
    monkeypatch.delenv("NUMBA_CPU_FEATURES", raising=False)
    assert "XLA_FLAGS" not in settings.variables(2, framework=True)
    for name, value in settings.OURS_ON_AVX2.items():
        monkeypatch.setenv(name, value)
    with worker.start("jax", 1) as pool:
        assert "--xla_cpu_max_isa=AVX2" in pool.submit(os.getenv, "XLA_FLAGS").result()
    assert "ONEDNN_MAX_CPU_ISA" not in os.environ


def _sharded_first_moment():
    """After one step it is a tenth of the gradient. Returns both devices' copies, and the shards' own gradients."""
    import jax

    rival = rival_class("jax")(Case("consumption-mlp", 8, "float64").small(), shards=2)
    weights = jax.tree.map(np.array, rival.state[0])
    shards = [jax.jit(rival.shard_gradient)(weights, jax.random.key(key))["output"] for key in (2, 3)]
    rival.run(1)
    return [np.array(copy.data) for copy in rival.state[1][0]["output"].addressable_shards], np.array(shards)


@pytest.mark.slow
def test_a_sharded_step_averages_the_gradients_of_different_paths():
    pytest.importorskip("jax")
    with worker.start("jax", 2) as pool:
        copies, shards = pool.submit(_sharded_first_moment).result(timeout=120)
    assert not np.allclose(*shards)
    np.testing.assert_allclose(copies, [0.1 * shards.mean(axis=0)] * 2, rtol=1e-9)


@pytest.mark.parametrize("name", ["deep-bsde 3", "dbdp1 3"])
@pytest.mark.slow
def test_jax_gives_our_gradient_of_a_pde_step(name, monkeypatch):
    pytest.importorskip("jax")
    monkeypatch.setattr(rival_class("jax", "pde"), "begin", lambda *state: None)
    case = PdeCase(name, 16)
    theirs, ours = (rival_class(rival, "pde")(case).gradient(*case.parity_inputs()) for rival in ("jax", "sddenet"))
    parity.require_same(name, theirs, ours, case.dtype)


@pytest.mark.parametrize("name", FEATURES)
@pytest.mark.slow
def test_jax_gives_our_gradient_with_each_feature(name, monkeypatch):
    pytest.importorskip("jax")
    case, theirs = FeatureCase(name, 32, "float64"), rival_class("jax", "feature")
    monkeypatch.setattr(theirs, "begin", lambda *state: None)  # which would compile a whole step
    inputs = case.parity_inputs()
    parity.require_same(name, theirs(case).gradient(*inputs), Ours(case).gradient(*inputs), case.dtype)
