import dataclasses
import importlib
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import sddenet as sd
from sddenet.problems import BUILT_IN

TOKEN = {"preset": "paper", "iterations": 1, "batch_size": 16, "test_paths": 32, "device": "cpu"}


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("han_hu_2021")


# The paper prints 108,910 for lq's feedforward network, which is the count for 4 lags and not its 40.
COUNTS = {
    ("lq", "lstm"): 171_610, ("lq", "mlp"): 216_910,
    ("consumption", "lstm"): 3_991, ("consumption", "mlp"): 4_483,
    ("portfolio", "lstm"): 15_242, ("portfolio", "mlp"): 17_474,
}  # fmt: skip


@pytest.mark.parametrize(("name", "kind"), COUNTS)
def test_the_preset_has_the_papers_parameter_counts(name, kind):
    assert sd.train(BUILT_IN[name](), kind, **TOKEN).policy.parameter_count == COUNTS[name, kind]


def test_the_closed_forms_give_the_published_values(example):
    printed = CliRunner().invoke(example.main, ["--closed-form"]).stdout.split()
    assert printed == ["portfolio", "14.5317", "consumption", "10.7143", "lq", "2.8723"]


def test_the_euler_optimum_follows_the_published_memory(example):
    """The value is from a separate NumPy Riccati recursion on the stacked window."""
    assert example.on_paper_paths("lq", example.PROBLEMS["lq"].euler_optimum) == pytest.approx(2.864786, abs=1e-6)


@pytest.fixture
def dead():
    """The paper's consumption network, with an output that is negative on every path."""
    policy = sd.train(sd.problems.Consumption(), "mlp", **TOKEN).policy
    return dataclasses.replace(policy, weights=policy.weights | {"output": -np.abs(policy.weights["output"]) - 1e-3})


def test_a_relu_output_that_starts_dead_is_revived_and_noted(dead):
    problem = sd.problems.Consumption()
    assert not sd.simulate(problem, dead, paths=16).u.any()
    result = sd.train(problem, dead, **TOKEN)
    assert result.samples["u"].any() and "dead" in " ".join(result.notes) and "dead" in str(result)


def test_a_relu_output_that_ends_dead_is_reported(dead):
    silent = dataclasses.replace(dead, weights=dead.weights | {"output": 0 * dead.weights["output"]})
    with pytest.warns(RuntimeWarning, match="ended dead"):
        sd.train(sd.problems.Consumption(), silent, **TOKEN)


@pytest.mark.slow
def test_the_quick_mode_runs_every_experiment_and_can_be_continued(example):
    everything, arguments = importlib.import_module("han_hu_2021_all"), ["--quick", "--seeds", "1", "--threads", "1"]
    done = CliRunner().invoke(everything.main, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    folder = Path("han-hu-2021-quick")
    assert sorted(int(path.name.split("-")[1]) for path in folder.glob("figure-*.png")) == list(range(1, 11))
    runs = {key: sd.load(folder / f"{key[0]}-{key[1]}-0.h5") for key in COUNTS}
    assert {key: run.policy.parameter_count for key, run in runs.items()} == COUNTS
    assert f"2.8740   {example.on_paper_paths('lq', runs['lq', 'lstm'].policy):.4f}" in done.stdout
    assert sd.load_sweep(folder / "lq-noise.h5").runs[0, 0].policy.network.inputs == "noise"
    assert [r.policy.network.window for r in sd.load_sweep(folder / "lq-window.h5").runs.values()] == [0.2, 1.0]

    written = {path: path.stat().st_mtime_ns for path in folder.glob("*-0.h5")}
    again = CliRunner().invoke(example.main, arguments, catch_exceptions=False)
    assert again.stdout and done.stdout.startswith(again.stdout)
    assert {path: path.stat().st_mtime_ns for path in written} == written
