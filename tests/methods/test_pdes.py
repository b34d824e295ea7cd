"""The PDE methods on small cases. `python -m bench pdes` runs the full ones."""

import dataclasses
import itertools
import json
import math
import runpy
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.special import exp1

import sddenet as sd
from bench.accuracy.pde_grid import scheme_value
from sddenet.cli.main import main
from sddenet.engine.device import Device, choose_device
from sddenet.methods import fitting
from sddenet.methods.fitting import Fit, Fitter, OneStep, map_rows
from sddenet.methods.pde.backward import Backward
from sddenet.methods.pde.deep_bsde import Shooting
from sddenet.methods.pde.losses import Step
from sddenet.methods.pde.paths import forward_paths, training_paths
from sddenet.model.pde import Equation
from sddenet.optimisers.adam import clipped_adam
from sddenet.optimisers.soap import Soap
from sddenet.policies.feedforward import Feedforward
from sddenet.policies.networks import SlopedMLP
from sddenet.problems import HJB, Merton

FILE = Path(__file__).parents[2] / "examples" / "pdes.py"
EXAMPLES = runpy.run_path(str(FILE))
CPU = Device("cpu", "cpu", 1)


def solve(pde, *args, **settings):
    return sd.solve(pde, *args, device="cpu", threads=1, **settings)


@dataclasses.dataclass
class Heat(sd.PDE):
    """u = |x|² + tr(σσᵀ)(T - t), for which the Euler scheme is exact."""

    horizon: float = 1.0
    steps: int = 4
    dim = 2
    start = (1.0, -0.5)

    def diffusion(self, t, x):
        return np.array([[0.5, 0.0], [0.3, 0.4]])

    def terminal(self, x):
        return x @ x


class HeatByHamiltonian(Heat):
    """Half the diffusion of the one that it is learned on."""

    def hamiltonian(self, t, x, u, gradient, hessian):
        return np.trace(self.diffusion(t, x).T @ hessian @ self.diffusion(t, x)) / 4


def test_the_known_values():
    assert [HJB(dim).exact for dim in (1, 10, 100)] == pytest.approx([-0.087354, 2.157022, 4.590162], abs=1e-6)
    assert HJB(2, 1e6).exact == pytest.approx(-math.log(math.exp(0.25e-6) * exp1(0.25e-6) / 2e6), rel=1e-9)
    assert EXAMPLES["FisherWave"]().exact == pytest.approx(0.271476, abs=1e-6)
    assert EXAMPLES["Call"](strike=100.0).exact == pytest.approx(10.450584, abs=1e-6)
    assert Merton().exact == pytest.approx(-0.506617, abs=1e-6)
    assert EXAMPLES["MertonWithFactors"]().exact == pytest.approx(-0.501568, abs=1e-6)
    assert EXAMPLES["Bounded"](10).exact == pytest.approx(-1.383395, abs=1e-6)
    assert EXAMPLES["Unbounded"](8).exact == pytest.approx(1.160317, abs=1e-6)


@pytest.mark.parametrize(("dim", "horizon"), [(1000, 10), (100, 100), (900, 100)])
def test_the_known_value_of_a_wide_hjb(dim, horizon):
    squares = 2 * horizon * np.random.default_rng(0).chisquare(dim, 10**6)
    assert HJB(dim, horizon).exact == pytest.approx(-np.log(np.mean(2 / (1 + squares))), abs=5e-4)


@pytest.mark.parametrize("method", ["deep-bsde", "dbdp1", "dbdp2", "pwg", "multistep"])
@pytest.mark.slow
def test_each_method_learns_the_value_and_the_gradient(method):
    solution, points = solve(Heat(), method), np.array([[1.2, -0.3], [0.8, -0.7]])
    assert solution.value == pytest.approx(1.75, rel=5e-3)
    np.testing.assert_allclose(solution.gradient(0.5, points), 2 * points, atol=0.05)
    if method == "deep-bsde":
        with pytest.raises(ValueError, match="only at"):
            solution.u(0.5, points)
    else:
        np.testing.assert_allclose(solution.u(0.5, points), (points**2).sum(1) + 0.25, rtol=0.01)


@pytest.mark.parametrize("method", ["pwg", "multistep"])
@pytest.mark.slow
def test_the_hessian_enters_a_hamiltonian(method):
    assert solve(HeatByHamiltonian(), method).value == pytest.approx(1.5, rel=0.01)


@pytest.mark.slow
def test_deep_bsde_has_the_nonlinear_term():
    pde = HJB(100)  # without it, the value is 0.22% higher
    assert solve(pde).value == pytest.approx(pde.exact, rel=1e-3)


def test_merton():
    assert abs(solve(Merton(steps=20), "multistep").error) < 5e-3


@pytest.mark.parametrize(("rule", "order"), [("euler", 1), ("trapezoid", 2)])
def test_the_order_of_each_rule_on_a_grid(rule, order):
    pdes = [EXAMPLES["Bounded"](horizon=0.5, steps=steps) for steps in (16, 32)]
    coarse, fine = (scheme_value(pde, rule) - pde.exact for pde in pdes)
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.2)


@pytest.mark.parametrize("rule", ["euler", "trapezoid"])
@pytest.mark.slow
def test_dbdp1_finds_the_solution_of_its_recursion(rule):
    pde = EXAMPLES["Unbounded"](steps=6)
    assert abs(scheme_value(pde, "euler") - scheme_value(pde, "trapezoid")) > 0.01
    assert solve(pde, "dbdp1", rule=rule).value == pytest.approx(scheme_value(pde, rule), abs=0.002)


def test_a_fast_oscillation_in_ten_dimensions_is_found():
    equation, fitter = Equation(EXAMPLES["Unbounded"](10, steps=20)), Fitter(CPU, "float32", 256, 0)
    paths = training_paths(equation, 8192, fitter)
    backward = Backward(equation, "dbdp1", "trapezoid", fitter, paths, 1)
    start = backward.terminal_problem(), backward.first_network(sd.MLP((32, 32), 0.0, "tanh"))
    fit = Fit(fitter, *start, 1000, 0.01, "a test", Soap, paired=False)
    network, points = Feedforward(fit.finish()[0]), paths.x[:, -1]
    assert np.std(network.value(points) - np.cos(points @ np.arange(1, 11))) < 0.25  # a flat network leaves 0.7


class UncertainVolatility(sd.PDE):
    """A call, with the worst volatility between 0.1 and 0.2. It is convex, so that is 0.2."""

    horizon, steps, start = 1.0, 20, 100.0

    def diffusion(self, t, x):
        return 0.15 * x

    def hamiltonian(self, t, x, u, gradient, hessian):
        return x[0] ** 2 * np.maximum(0.2**2 * hessian[0, 0], 0.1**2 * hessian[0, 0]) / 2

    def terminal(self, x):
        return np.maximum(x - 100, 0.0)


@pytest.mark.slow
def test_a_hamiltonian_with_a_kinked_terminal_condition():
    solution = solve(UncertainVolatility())
    assert solution.value == pytest.approx(100 * math.erf(0.1 / math.sqrt(2)), rel=0.01)  # Black & Scholes
    assert solution.settings["widening"] == pytest.approx([0.2 / 0.15])


class Faster(Heat):
    """Diffuses 1.5 times as fast as its paths along the first axis, and more slowly along the second."""

    def hamiltonian(self, t, x, u, gradient, hessian):
        return (0.75**2 * hessian[0, 0] + 0.1**2 * hessian[1, 1]) / 2


class Edged(Faster):
    def terminal(self, x):
        return np.log(x[0] + 1.2)  # 4.4 deviations of the paths as stated, and 2.9 of the wider ones


@pytest.mark.parametrize(("pde", "deviations"), [(Faster(), [0.75, 0.5]), (Edged(), [0.5, 0.5]), (Heat(), [0.5, 0.5])])
def test_paths_spread_as_fast_as_the_hamiltonian_within_its_domain(pde, deviations):
    paths = training_paths(Equation(pde), 8192, Fitter(CPU, "float64", 8, 0))
    np.testing.assert_allclose(paths.x[:, -1].std(axis=0), deviations, rtol=0.04)


def test_rotated_adam_solves_an_ill_conditioned_regression():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(512, 1)) + 0.003 * rng.normal(size=(512, 4))
    values = (points[:, 0] - points[:, 1]) * 30 + points[:, 2]
    problem = OneStep(np.column_stack([points, values]), 4, lambda row, outputs, noise: (outputs[0] - row[-1]) ** 2)
    losses = []
    for optimiser in clipped_adam, Soap:
        fitter = Fitter(CPU, "float64", 64, 0)
        policy = fitter.network(problem, sd.MLP((8,), 0.0, "identity"), points, values)
        losses.append(Fit(fitter, problem, policy, 1000, 0.05, "a test", optimiser, paired=False).finish()[1])
    assert losses[1] < 1e-3 * losses[0]


@pytest.mark.slow
def test_the_american_put_matches_a_binomial_tree(tmp_path):
    pde = EXAMPLES["AmericanPut"](steps=10)  # the European put is worth 8% less
    solution = solve(pde)
    assert solution.value == pytest.approx(pde.exact, rel=0.01)
    solution.save(tmp_path / "put.h5")
    with pytest.raises(ValueError, match=r"sd\.load\(path, pde\)"):
        sd.load(tmp_path / "put.h5").u(0.5, -0.3)
    assert sd.load(tmp_path / "put.h5", pde).u(0.5, [-0.3]) == pytest.approx(1 - np.exp(-0.3))


def randomised(policy):
    rng = np.random.default_rng(0)
    return policy.with_weights(0.4 * rng.standard_normal(policy.parameter_count))


def step_of(pde, method, network):
    equation = Equation(pde)
    fitter, rule = Fitter(CPU, "float64", 8, 0), "euler" if pde.hamiltonian else "trapezoid"
    backward = Backward(equation, method, rule, fitter, forward_paths(equation, 256, 0, CPU, "float64"), 1)
    policy = randomised(backward.first_network(network))
    problem = backward.step_problem(1, policy, backward.carried, scale=1.0)
    return problem, dataclasses.replace(policy, state_dim=problem.state_dim)


@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "relu", "groupsort"])
@pytest.mark.parametrize("hidden", [(6,), (6, 4, 8)])
@pytest.mark.slow
def test_the_mixed_derivative_of_dbdp2(activation, hidden):
    problem, policy = step_of(HJB(3, steps=4), "dbdp2", SlopedMLP(hidden, 0.0, activation))
    assert sd.gradcheck(problem, policy, device="cpu").error < 1e-6
    paths, frozen = sd.simulate(problem, policy, paths=5, device="cpu"), Feedforward(policy)
    x, outputs = paths.x[:, 0], paths.u[:, 0]
    differences = [(frozen.value(x + 1e-6 * unit) - frozen.value(x - 1e-6 * unit)) / 2e-6 for unit in np.eye(3)]
    np.testing.assert_allclose(outputs, np.column_stack([frozen.value(x), *differences]), atol=1e-7)
    np.testing.assert_allclose(outputs[:, 1:], frozen.gradient(x), atol=1e-12)


@pytest.mark.parametrize(("pde", "method"), [(HJB(3, steps=4), "dbdp1"), (HeatByHamiltonian(), "multistep")])
@pytest.mark.slow
def test_the_other_adjoints(pde, method):
    assert sd.gradcheck(*step_of(pde, method, sd.MLP((6, 4), 0.0, "tanh")), device="cpu").error < 1e-6


@pytest.mark.parametrize("pde", [Heat(), HeatByHamiltonian()])
def test_the_control_variate_leaves_the_mean(pde):
    """By Gauss-Hermite quadrature over the noise, against the plain residual in NumPy."""
    later, equation = Feedforward(step_of(pde, "pwg", sd.MLP((6, 4), 0.0, "tanh"))[1]), Equation(pde)
    nodes, weights = np.polynomial.hermite_e.hermegauss(6)
    noise, weights = np.array(list(itertools.product(nodes, nodes))), np.outer(weights, weights).ravel() / (2 * np.pi)
    x, step, sigma = np.array([0.7, -0.2]), Step(equation, "euler", 1, later), pde.diffusion(0, 0)
    rows = np.column_stack([np.tile(x, (len(noise), 1)), noise])
    even = map_rows(rows, lambda row: step.parts(row[:2], 0.0, x, row[2:])[0], 1, CPU)[:, 0]
    push = -np.trace(sigma.T @ later.hessian(x) @ sigma) / 16 if pde.hamiltonian else 0.0
    assert weights @ even == pytest.approx(weights @ later.value(x + noise @ sigma.T / 2) + push, abs=1e-10)


def test_the_adjoint_of_deep_bsde():
    problem = Shooting(Equation(HJB(3, steps=4)))
    points = np.random.default_rng(0).normal(size=(9, 3))
    policy = Fitter(CPU, "float64", 8, 0).network(problem, sd.MLP((6,), 0.0, "tanh"), points, points[:, 0] / 10)
    assert sd.gradcheck(problem, randomised(policy), device="cpu").error < 1e-6


@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize("method", ["dbdp2", "multistep"])
@pytest.mark.slow
def test_a_step_on_cuda_matches_the_cpu(method, monkeypatch):
    """Only the first: axes that no gradient has yet pointed along are arbitrary, and depend on rounding."""
    monkeypatch.setattr(fitting, "CHECK_PATHS", 2)
    pde = HJB(2, steps=4) if method == "dbdp2" else HeatByHamiltonian()
    problem, policy = step_of(pde, method, (SlopedMLP if method == "dbdp2" else sd.MLP)((4,), 0.0, "tanh"))
    cpu, cuda = (
        Fit(Fitter(device, "float64", 8, 0), problem, policy, 1, 0.01, "a test", Soap, paired=False)
        .finish()[0]
        .flat_weights()
        for device in (CPU, choose_device("cuda"))
    )
    assert abs(cpu - policy.flat_weights()).max() > 1e-3
    np.testing.assert_allclose(cuda, cpu, atol=1e-6)


@pytest.mark.slow
def test_the_command_saves_and_plots(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = f"solve --problem {FILE}:Unbounded --set steps=3 --method dbdp2 --iterations 20 --device cpu --json"
    arguments += " --rule euler"
    done = CliRunner().invoke(main, arguments.split())
    assert done.exit_code == 0, done.output
    summary, direct = (
        json.loads(done.stdout),
        sd.solve(EXAMPLES["Unbounded"](steps=3), "dbdp2", rule="euler", iterations=20, device="cpu"),
    )
    loaded = sd.load(summary["file"])
    assert summary["error_estimate"] == loaded.error_estimate == direct.measures()["stderr"] > abs(direct.error) / 2
    assert "error estimate" in str(loaded)
    assert summary["value"] == loaded.value == direct.value == loaded.u(0, 0.5)
    np.testing.assert_array_equal(loaded.gradient(1 / 3, [0.1, 0.7]), direct.gradient(1 / 3, [0.1, 0.7]))
    assert CliRunner().invoke(main, ["plot", summary["file"]]).exit_code == 0
    assert (tmp_path / "unbounded.png").stat().st_size > 10_000
    assert "holds a solution" in CliRunner().invoke(main, ["evaluate", summary["file"]]).output


def test_the_first_format_of_a_solution_opens():
    solution = sd.load((Path(__file__).parents[1] / "data") / "solution-v1.h5")
    assert solution.u(0, 0.5) == pytest.approx(solution.value, rel=1e-12)
    assert (len(solution.networks), solution.settings["method"]) == (3, "dbdp2")
    assert solution.summary()["error_estimate"] is None


class Misspelt(Heat):
    def drivr(self, t, x, y, z):
        return y


class Vector(Heat):
    def driver(self, t, x, y, z):
        return z**2


class Infinite(Heat):
    def driver(self, t, x, y, z):
        return np.log(x[0] - 1)


@pytest.mark.parametrize(
    ("pde", "arguments", "error", "message"),
    [
        (Merton(), ["dbdp1"], ValueError, "Hessian.*pwg or multistep"),
        (EXAMPLES["AmericanPut"](), ["deep-bsde"], ValueError, "obstacle"),
        (Heat(), ["bsde"], ValueError, "Unknown method"),
        (Heat(), ["dbdp1", sd.LSTM()], ValueError, "needs an sd.MLP"),
        (Misspelt(), [], ValueError, "`drivr` but not `driver`"),
        (Vector(), [], ValueError, r"^\S*test_pdes.py, line \d+, in driver: it returned shape \(2,\)"),
        (Infinite(), ["dbdp1"], sd.DivergenceError, "not finite in step 3"),
        (sd.problems.Portfolio(), [], TypeError, "sd.train"),
    ],
)
def test_refusals(pde, arguments, error, message):
    with pytest.raises(error, match=message):
        solve(pde, *arguments, iterations=2)


@pytest.mark.parametrize(
    ("pde", "rule", "message"), [(Merton(), "trapezoid", "Use euler"), (Heat(), "simpson", "Unknown rule")]
)
def test_a_rule_that_does_not_apply_is_refused(pde, rule, message):
    with pytest.raises(ValueError, match=message):
        solve(pde, rule=rule)
