"""The control against the state."""

from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import make
from numpy.testing import assert_allclose

import sddenet as sd
from sddenet.cli.main import main
from sddenet.plotting.responses import Responses

NAMES = "place in $", "speed $"
MEMBERS = {
    "state_dim": 2,
    "state_names": NAMES,
    "drift": lambda t, x, u: u - x.lag(0.25),
    "diffusion": lambda t, x, u: 0.5,
    "running": lambda t, x, u: x @ x + u @ u,
}


def linear(problem, gains):
    """A run whose policy is gains @ its observations."""
    result = sd.train(problem, sd.MLP((), 0.0, plain=True), iterations=1, test_paths=64, device="cpu", progress=False)
    policy = result.policy.with_weights(np.append(gains, [0, 0]))
    paths = sd.simulate(problem, policy, paths=64, device="cpu")
    return replace(result, policy=policy, samples={"t": paths.t, "x": paths.x, "u": paths.u})


@pytest.fixture(scope="module")
def run():
    return linear(make(**MEMBERS), [2.0, -1.0, 0.5, 0.0])


def test_against_one_state_a_linear_policy_is_the_regression_line_of_its_samples(run):
    (axes,) = run.plot(kind="policy", names=NAMES[0], times=[0.74, 0.0], ranges={NAMES[0]: (-0.5, 0.7)}).axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["t = 0", "t = 0.75"]
    (x, first), (_, later) = (line.get_data() for line in axes.lines)
    assert (x[0], x[-1]) == (-0.5, 0.7)
    assert_allclose(first, 2 * x, atol=1e-12)
    line = np.polyfit(run.samples["x"][:, 3, 0], run.samples["u"][:, 3, 0], 1)
    assert_allclose(later, np.polyval(line, x), atol=1e-5)


def test_against_two_states_the_first_named_runs_across(run):
    figure = run.plot(kind="policy", names=NAMES[::-1], times=0, ranges={NAMES[0]: (0, 1), NAMES[1]: (10, 20)})
    axes = figure.axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel(), axes.get_xlim()) == (NAMES[1], NAMES[0], (10, 20))
    assert_allclose(axes.collections[0].get_array()[::40, ::40], [[-10, -20], [-8, -18]])


def test_without_its_observe_a_policy_shows_only_its_sample_paths():
    result = linear(make(**MEMBERS, observe=lambda t, x, u: x[0] ** 2), [1.0])
    (axes,) = result.plot(kind="policy", names=NAMES[0], times=0.5).axes
    assert_allclose(axes.lines[0].get_ydata(), axes.lines[0].get_xdata() ** 2, atol=1e-12)
    result.policy.problem = None
    (axes,) = result.plot(kind="policy", names=NAMES[0], times=0.5).axes
    assert (axes.get_title(), len(axes.lines), len(axes.collections)) == ("sample paths only", 0, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"times": 1.5}, "a time must be at least 0 and at most 1"),
        ({"times": np.linspace(0, 1, 11)}, "the number of times"),
        ({"ranges": {"u": (0, 1)}}, "Unknown plotted state 'u'"),
        ({"ranges": {NAMES[0]: (1, 0)}}, "low < high"),
        ({"kind": "fans", "times": 0.5}, "no use for `times`"),
    ],
)
def test_bad_options_are_refused(run, options, message):
    with pytest.raises(ValueError, match=message):
        run.plot(**{"kind": "policy"} | options)


def test_the_command_draws_it_from_the_file_alone(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run.save("run.h5")
    done = CliRunner().invoke(main, ["plot", "run.h5", "--time", "0.5", "--range", NAMES[0], "-1", "1"])
    assert done.exit_code == 0, done.output
    assert (tmp_path / "run-policy.png").read_bytes().startswith(b"\x89PNG")
    assert "Only --kind policy" in CliRunner().invoke(main, ["plot", "run.h5", "--problem", "lq"]).output


def test_paths_that_have_stopped_are_left_out(run):
    stopped = np.where(np.arange(64) < 40, 0.25, 0.75)
    ended = replace(run, samples=run.samples | {"stopped": stopped})
    x = run.samples["x"][:, :, 0]
    path, dot = ended.plot(kind="paths", names=NAMES[0], paths=1).axes[0].lines
    assert_allclose(path.get_ydata(), [*x[0, :2], np.nan, np.nan, np.nan])
    assert_allclose(np.ravel(dot.get_data()), [0.25, x[0, 1]])
    median = ended.plot(kind="fans", names=NAMES[0]).axes[0].lines[0].get_ydata()
    assert_allclose(median, [*np.median(x[:, :2], axis=0), *np.median(x[40:, 2:4], axis=0), np.nan])
    dots = ended.plot(kind="policy", names=NAMES[0], times=0.5, ranges={NAMES[0]: (-9, 9)}).axes[0].collections[0]
    assert_allclose(dots.get_offsets()[:, 0], x[40:, 2])


@pytest.mark.slow
def test_known_parameters_are_at_the_middle_of_their_range():
    class Aiming(sd.Problem):
        horizon, steps = 1.0, 2
        aim = sd.Random(lambda rng, paths: rng.uniform(1, 3, paths))

        def drift(self, t, x, u):
            return u

        def diffusion(self, t, x, u):
            return 0.3

        def terminal(self, x):
            return (x - self.aim) ** 2

    result = sd.train(Aiming(), sd.MLP((), 0.0), iterations=300, threads=1, test_paths=256)
    response, controller = Responses(result, [0], {}).at(1), result.policy.controller()
    controller.reset(0.0, parameters={"aim": 2.0})
    controller.step(0.0)
    assert response.controls[0] == pytest.approx(controller.step(response.axes[0][0]), abs=0.02)
