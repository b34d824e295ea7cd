import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import sddenet as sd
from sddenet.cli.main import main

SHORT = {"iterations": 30, "test_paths": 64, "device": "cpu"}
PRICE = r"price in $, \frac{ or $"  # not a valid formula


@dataclass
class Shop(sd.Problem):
    horizon: float = 1.0
    steps: int = 4
    sigma: float = 0.5

    maximize = True
    state_names = (PRICE,)
    control_names = ("_orders",)

    def drift(self, t, x, u):
        return u - x.lag(0.5)

    def diffusion(self, t, x, u):
        return self.sigma

    def running(self, t, x, u):
        return np.sum(1 + x - u**2)


class KnownShop(Shop):
    def solution(self, t, x, u):
        return 0.2 - 0.1 * x


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def known():
    return sd.train(KnownShop(), **SHORT)


@pytest.fixture(scope="module")
def unknown():
    return sd.train(Shop(), **SHORT)


@pytest.fixture(scope="module")
def sweep():
    return sd.sweep(
        KnownShop(), {"sigma": [0.9, 0.1, 0.5], "policy.inputs": ["state", "observed"]}, seeds=2, jobs=1, **SHORT
    )


def plot(*arguments):
    return CliRunner().invoke(main, ["plot", *arguments])


def legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_paths_lie_beside_the_reference_on_the_same_noise(known):
    state, control = known.plot("a.png", "paths", paths=2).axes
    assert (state.get_ylabel(), control.get_ylabel()) == (PRICE, "_orders")
    problem = KnownShop()
    runs = [sd.simulate(problem, policy, paths=2) for policy in (problem.solution, known.policy)]
    assert_allclose([line.get_ydata() for line in state.lines], np.vstack([r.x[..., 0] for r in runs]), atol=1e-6)
    assert_allclose(
        [line.get_ydata()[:-1] for line in control.lines], np.vstack([r.u[..., 0] for r in runs]), atol=1e-6
    )


@pytest.mark.parametrize("x", ["iteration", "seconds"])
def test_curves_show_each_run_and_a_gap_that_is_positive_when_worse(known, unknown, x):
    objective, gap = sd.plot({PRICE: known, "other": [unknown, unknown]}, "a.png", x=x).axes
    assert legend(objective) == ["reference", PRICE, "other"]
    assert [line.get_color() for line in objective.lines[1:]] == ["C0", "C1", "C1"]
    assert_allclose(objective.lines[1].get_xydata().T, [known.curve[x], known.curve["objective"]])
    (line,) = gap.lines
    assert_allclose(line.get_ydata(), 100 * (1 - known.curve["objective"] / known.curve_reference))


def test_without_a_reference_the_overview_has_fans_and_the_distribution(unknown):
    _, histogram, state, _ = unknown.plot("a.png").axes
    assert sum(bar.get_height() for bar in histogram.patches) == 64
    assert histogram.lines[0].get_xdata()[0] == unknown.test.mean
    final = sd.simulate(Shop(), unknown.policy, paths=64).x[:, -1, 0]
    for band, levels in zip(state.collections, ([25, 75], [5, 95]), strict=True):
        corners = band.get_paths()[0].vertices
        assert_allclose(np.unique(corners[corners[:, 0] == 1, 1]), np.percentile(final, levels), atol=1e-6)


def test_a_problem_without_noise_has_a_distribution():
    histogram = sd.train(Shop(sigma=0.0), **SHORT).plot("a.png", "distribution").axes[0]
    assert max(bar.get_height() for bar in histogram.patches) == 64


def test_many_components_are_cut_to_five_unless_named(known):
    wide = copy.deepcopy(known)
    wide.problem["state_names"] = list("abcdefg")
    wide.samples |= {key: known.samples[key] * np.arange(7) for key in ("x", "reference_x")}
    assert [axes.get_ylabel() for axes in wide.plot(kind="paths").axes] == [*"abcde", "_orders"]
    (last,) = wide.plot(kind="paths", names="g", paths=1).axes
    assert_allclose(last.lines[1].get_ydata(), 6 * known.samples["x"][0, :, 0], rtol=1e-6)


def test_a_swept_value_is_sorted_and_has_the_spread_over_seeds(sweep):
    objective, _ = sweep.plot("a.png").axes
    assert objective.get_xlabel() == "sigma" and legend(objective) == ["policy.inputs=state", "policy.inputs=observed"]
    means = np.array([[sweep.runs[point, seed].test.mean for seed in (0, 1)] for point in (3, 5, 1)])
    line, _, (bars,) = objective.containers[1]
    assert_allclose(np.array(line.get_data(), float), [[0.1, 0.5, 0.9], means.mean(axis=1)])
    assert_allclose([np.ptp(bar[:, 1]) / 2 for bar in bars.get_segments()], means.std(axis=1, ddof=1))


def test_a_sweep_with_words_and_diverged_points_is_drawn(sweep):
    damaged = copy.deepcopy(sweep)
    damaged.runs |= {(0, 0): "diverged", (0, 1): "diverged", (1, 0): "diverged"}
    objective, _ = damaged.plot("a.png", x="policy.inputs").axes
    assert [tick.get_text() for tick in objective.get_xticklabels()] == ["state", "observed"]
    assert_allclose(np.array(objective.containers[0][0].get_ydata(), float), [np.nan, sweep.runs[1, 1].test.mean])


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("PDF", b"%PDF"), ("svg", b"<?xml")])
def test_the_command_needs_only_the_file_and_replaces_nothing_unasked(known, suffix, start):
    known.save("run.h5")
    out = Path(f"figure.{suffix}")
    out.write_bytes(b"mine")
    arguments = "run.h5", "--kind", "fans", "--title", PRICE, "--out", str(out)
    assert "exists" in plot(*arguments).stderr and out.read_bytes() == b"mine"
    assert plot(*arguments, "--force").exit_code == 0 and out.read_bytes().startswith(start)


def test_the_command_chooses_the_figure_by_its_files(known, unknown, sweep):
    for name, source in ("a", known), ("b", unknown), ("s", sweep):
        source.save(f"{name}.h5")
    for arguments in "a.h5 b.h5", "s.h5", "s.h5 --kind curves":
        assert plot(*arguments.split()).exit_code == 0
    assert sorted(path.name for path in Path().glob("*.png")) == ["a-curves.png", "s-curves.png", "s.png"]


def test_an_unfinished_run_has_only_its_curve(known):
    unfinished = copy.copy(known)
    unfinished.samples, unfinished.curve_reference = {}, None
    assert [axes.get_xlabel() for axes in unfinished.plot().axes] == ["iteration"]
    with pytest.raises(ValueError, match="unfinished"):
        unfinished.plot(kind="paths")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.h5 --out a.jpg", ".png, .pdf, .svg"),
        ("a.h5 --kind fan", "Did you mean 'fans'"),
        ("a.h5 --kind sweep", "no sweep plot of one run"),
        ("a.h5 a.h5 --kind paths", "no paths plot of several runs"),
        ("a.h5 --name orders", "Did you mean '_orders'"),
        ("a.h5 --paths 65", "at most 64"),
        ("a.h5 --x time", "iteration, seconds"),
        ("a.h5 --kind curves --paths 2", "no use for `paths`"),
        ("s.h5 --x sigm", "Did you mean 'sigma'"),
        ("a.h5 s.h5", "holds a sweep"),
        ("missing.h5", "Cannot read"),
    ],
)
def test_bad_input_is_explained(known, sweep, arguments, message):
    known.save("a.h5")
    sweep.save("s.h5")
    done = plot(*arguments.split())
    assert done.exit_code == 1 and message in done.stderr, done.output
    assert len(list(Path().iterdir())) == 2
