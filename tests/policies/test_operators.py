"""DeepONet and the Fourier operator, against finite differences, NumPy's FFT and an exact optimum."""

import json
import runpy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pytest
from composed_cases import random_policy
from numpy.testing import assert_allclose
from operator_cases import Market, Observed, normal

import sddenet as sd
from sddenet.engine.device import Device
from sddenet.evaluation.gradients import check_gradient
from sddenet.model.traced import Model
from sddenet.policies.networks import network_from
from sddenet.policies.networks.operators import PADDING, fourier_matrices, mixed_modes

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "robust_control.py"))
Preview = EXAMPLE["Preview"]
SMALL = sd.DeepONet((5, 3), channels=2, basis=3, branch=4), sd.FourierOperator((5,), channels=5, modes=3)
BOTH = pytest.mark.parametrize("network", SMALL, ids=lambda network: network.kind)
pytestmark = pytest.mark.filterwarnings("ignore::sddenet.support.errors.OutOfRangeWarning")


def resolved(network, problem):
    return network.resolved(Model(problem), True, False)[0]


@BOTH
@pytest.mark.parametrize("problem", [Market, Observed])
@pytest.mark.slow
def test_the_gradient_is_right(network, problem):
    policy, device = random_policy(problem(), network), Device("cpu", "", 1)
    assert check_gradient(Model(problem()), policy, 20, 0, None, device, np.random.default_rng(0)).error < 1e-7


@BOTH
@pytest.mark.slow
def test_a_sensitivity_counts_the_policys_reaction_to_the_curve(network):
    policy, curve = random_policy(Market(), network), np.array([0.3, -0.5, 0.9, 0.1, 0.4])

    def cost(target):
        return sd.evaluate(Market(target), policy, paths=16, dtype="float64", antithetic=False).mean

    found = sd.sensitivities(Market(curve), policy, "target", paths=16)["target"]
    assert_allclose(found.mean, [(cost(curve + e) - cost(curve - e)) / 2e-5 for e in 1e-5 * np.eye(5)], rtol=1e-6)


@BOTH
@pytest.mark.parametrize("points", [4, 7])
def test_the_controller_agrees_at_any_resolution(network, points):
    policy = random_policy(Market(), network)
    paths, controller = sd.simulate(Market(normal(points)), policy, paths=3), policy.controller(paths=3)
    controller.reset(paths.history, parameters=paths.parameters)
    for k in range(3):
        assert_allclose(controller.step(paths.x[:, k]), paths.u[:, k], rtol=1e-9)


@BOTH
def test_the_export_agrees(network, tmp_path):
    policy = random_policy(Market(), network)
    paths, facts = sd.simulate(Market(), policy, paths=3), policy.export(tmp_path / "p.onnx")
    session, memory = onnxruntime.InferenceSession(tmp_path / "p.onnx"), np.zeros((3, facts["memory_size"]))
    told = {name: value.reshape(3, -1) for name, value in paths.parameters.items()}
    controls = []
    for x in np.hstack([paths.history[:, :-1], paths.x[:, :-1]]).swapaxes(0, 1):
        u, memory = session.run(None, {"x": x.copy(), "memory": memory, **told})
        controls.append(u)
    assert_allclose(np.stack(controls[-3:], axis=1), paths.u, rtol=1e-9)


def test_the_spectral_map_is_numpys_fft_with_complex_matrices():
    rng, points, modes = np.random.default_rng(0), 21, 5
    values, matrices = rng.normal(size=(points, 2)), rng.normal(size=(modes, 3, 4))
    forward, inverse = fourier_matrices(points, modes)
    period, trapezoid = round(PADDING * (points - 1)), np.r_[0.5, np.ones(points - 2), 0.5][:, None]
    spectrum = np.fft.rfft(trapezoid * values, period, axis=0)[:modes]
    mixed = np.einsum("moi,mi->mo", matrices[..., :2] + 1j * matrices[..., 2:], spectrum)
    found = inverse @ mixed_modes(forward @ values, matrices.reshape(-1, 4))
    assert_allclose(found, np.fft.irfft(mixed, period, axis=0)[:points], atol=1e-12)


@pytest.mark.parametrize("network", [sd.DeepONet(), sd.FourierOperator()], ids=lambda network: network.kind)
def test_a_finer_curve_gives_nearly_the_same_channels(network):
    policy = random_policy(Preview(), network)

    def channels(points, frequency=3):
        return policy.network.prepared(policy.weights, [np.sin(frequency * np.linspace(0, 2, points))], 50)

    assert abs(channels(101) - channels(51)).max() < 0.02 * abs(channels(51, 4) - channels(51)).max()


@dataclass
class Reader(sd.Problem):
    curve: Any
    read: Any
    horizon, steps = 2.0, 20

    def history(self, t, rng, paths):
        return 0.0

    def drift(self, t, x, u):
        return u

    def running(self, t, x, u):
        return np.sum((x - self.read(self.curve, t)) ** 2)


UNEVEN = np.array([0, 0.1, 0.2, 0.3, 0.4, 0.5, 1.2, 1.9])
READINGS = {  # the shape, how it is read, and then the axis and the times in steps that follow
    "whole horizon": ((6,), lambda r, t: np.interp(t, np.linspace(0, 2, 6), r), 0, [0, 20]),
    "by step": ((20,), lambda r, t: r[round(10 * t)], 0, [0, 19]),
    "beyond the horizon": ((9,), lambda r, t: np.interp(t, np.linspace(-1, 3, 9), r), 0, [-10, 30]),
    "part of it": ((5,), lambda r, t: np.interp(t, np.linspace(0.5, 1.5, 5), r), 0, [5, 15]),
    "in a function": ((31,), lambda r, t: np.sin(3 * np.exp(r)[round(10 * t)]) > 0, 0, [0, 30]),
    "components": ((25, 3), lambda r, t: r[round(10 * t)], 0, [0, 24]),
    "components first": ((2, 7), lambda r, t: np.interp(t, np.linspace(0, 3, 7), 2 * r[1]), 1, [0, 30]),
    "uneven": ((8,), lambda r, t: np.interp(t, UNEVEN, r), 0, 10 * UNEVEN),
    "not in time": ((3,), lambda r, t: r @ [1, t, t * t], 0, [0, 20]),
}


@pytest.mark.parametrize("name", READINGS)
def test_a_curves_times_follow_from_how_it_is_read(name):
    shape, read, axis, times = READINGS[name]
    (grid,) = resolved(sd.FourierOperator(), Reader(normal(*shape), read)).curves
    assert grid.axis == axis
    assert_allclose(grid.times, times, atol=1e-5)


def test_components_are_put_on_one_scale():
    policy = random_policy(Market(), SMALL[0])
    (known,) = (known for known in policy.curves if known.name == "quotes")
    (grid,) = (grid for grid in policy.network.curves if grid.name == "quotes")
    assert_allclose(grid.table((np.tile([110, -0.02], (3, 1)) - known.centre) / known.deviation), [[1, -2]] * 3, 0.05)


def test_rough_curves_get_enough_modes_for_every_point():
    rough = replace(Preview(), curve=normal(51))
    assert resolved(sd.FourierOperator(), rough).modes >= 0.95 * PADDING * 50 / 2
    assert resolved(sd.DeepONet(), rough).basis == 50


@BOTH
def test_its_settings_pass_through_json(network):
    network = resolved(network, Market())
    restored = network_from(json.loads(json.dumps(network.settings())))
    assert (restored, hash(restored)) == (network, hash(network))


@BOTH
def test_mistakes_are_named(network):
    with pytest.raises(ValueError, match="reads a known curve, and Reader has none"):
        sd.train(Reader(sd.Random(normal(20).draw, known=False), READINGS["by step"][1]), network, progress=False)
    with pytest.raises(ValueError, match="Only the number of its points, along axis 0"):
        policy = random_policy(Reader(normal(25, 3), READINGS["components"][1]), network)
        sd.evaluate(Reader(np.zeros((25, 2)), READINGS["components"][1]), policy)
    with pytest.raises(ValueError, match="channels"):
        replace(network, channels=0)


def test_the_exact_rule_has_the_exact_cost():
    """Without noise the cost is quadratic in the curve, so the rows of the covariance's factor give its mean."""
    problem, factor = Preview(), EXAMPLE["curve_factor"](51)
    (lags, gains), h = problem._gains, 0.04
    states = np.vstack([np.zeros((1 + lags, len(factor))), factor.T[:-1]])
    cost = 0.0
    for k, gain in enumerate(gains):
        u = -gain @ states
        cost += h * np.sum((states[0] - states[1 + lags + k]) ** 2 + 0.01 * u**2)
        states[: 1 + lags] = np.vstack([states[0] + h * (states[lags] - states[0]), u, states[1:lags]])
        states = np.column_stack([states, 0.2 * h**0.5 * np.eye(len(states))[0]])  # and each step's noise
    assert cost == pytest.approx(0.592562, abs=1e-6)


@pytest.mark.parametrize("network", [sd.DeepONet(), sd.FourierOperator()], ids=lambda network: network.kind)
@pytest.mark.slow
def test_one_training_serves_every_curve(network, tmp_path):
    sd.train(Preview(), network, iterations=400, batch_size=64, test_paths=256, progress=False).save(tmp_path / "r.h5")
    policy = sd.load(tmp_path / "r.h5").policy
    for problem in Preview(), Preview(EXAMPLE["gaussian_curves"](101)):
        exact = sd.evaluate(problem, policy, paths=1024, reference=problem.solution).reference
        assert 0 < exact.difference < 0.01 * exact.mean


@pytest.mark.slow
def test_the_worst_curve_is_costlier_than_its_neighbours():
    problem, policy = Preview(), random_policy(Preview(), sd.FourierOperator())
    low, high = np.full(4, -0.5), np.array([0.2, 1.0, 0.4, 0.7])
    worst = EXAMPLE["worst_curve"](problem, policy, low, high, starts=1)
    costs = [
        sd.evaluate(Preview(curve), policy, paths=256).mean
        for curve in (worst, *np.clip(worst + 0.05 * np.random.default_rng(0).normal(size=(4, 4)), low, high))
    ]
    assert np.all((low <= worst) & (worst <= high))
    assert costs[0] == max(costs) > min(costs)
