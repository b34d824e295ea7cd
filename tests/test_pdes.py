"""The PDE methods on small cases. `python -m bench pdes` runs the full ones."""

import dataclasses
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import sddenet as sd
from sddenet.cli.main import main
from sddenet.engine.device import Device
from sddenet.local.backward import Backward
from sddenet.local.deep_bsde import Shooting
from sddenet.local.equation import Equation
from sddenet.local.fitting import Fitter
from sddenet.local.frozen import Frozen
from sddenet.local.solving import forward_paths
from sddenet.networks import SlopedMLP
from sddenet.problems import HJB, Merton

FILE = Path(__file__).parents[1] / "examples" / "pdes.py"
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
    assert Merton().exact == pytest.approx(-0.506617, abs=1e-6)
    assert EXAMPLES["MertonWithFactors"]().exact == pytest.approx(-0.501568, abs=1e-6)
    assert EXAMPLES["Bounded"](10).exact == pytest.approx(-1.383395, abs=1e-6)
    assert EXAMPLES["Unbounded"](8).exact == pytest.approx(1.160317, abs=1e-6)


@pytest.mark.parametrize("method", ["deep-bsde", "dbdp1", "dbdp2", "pwg", "multistep"])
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
def test_the_hessian_enters_a_hamiltonian(method):
    assert solve(HeatByHamiltonian(), method).value == pytest.approx(1.5, rel=0.01)


def test_deep_bsde_has_the_nonlinear_term():
    pde = HJB(100)  # without it, the value is 0.22% higher
    assert solve(pde).value == pytest.approx(pde.exact, rel=1e-3)


def test_merton():
    assert abs(solve(Merton(steps=20), "multistep").error) < 5e-3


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
    backward = Backward(
        equation, method, Fitter(CPU, "float64", 8, 0, print), forward_paths(equation, 256, 0, CPU, "float64")
    )
    policy = randomised(backward.start(network)[1])
    problem = backward.problem(1, policy)
    return problem, dataclasses.replace(policy, state_dim=problem.state_dim)


@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "relu", "groupsort"])
@pytest.mark.parametrize("hidden", [(6,), (6, 4, 8)])
def test_the_mixed_derivative_of_dbdp2(activation, hidden):
    problem, policy = step_of(HJB(3, steps=4), "dbdp2", SlopedMLP(hidden, 0.0, activation))
    assert sd.gradcheck(problem, policy, device="cpu").error < 1e-6
    paths, frozen = sd.simulate(problem, policy, paths=5, device="cpu"), Frozen(policy)
    x, outputs = paths.x[:, 0], paths.u[:, 0]
    differences = [(frozen.value(x + 1e-6 * unit) - frozen.value(x - 1e-6 * unit)) / 2e-6 for unit in np.eye(3)]
    np.testing.assert_allclose(outputs, np.column_stack([frozen.value(x), *differences]), atol=1e-7)
    np.testing.assert_allclose(outputs[:, 1:], frozen.gradient(x), atol=1e-12)


@pytest.mark.parametrize(("pde", "method"), [(HJB(3, steps=4), "dbdp1"), (HeatByHamiltonian(), "multistep")])
def test_the_other_adjoints(pde, method):
    assert sd.gradcheck(*step_of(pde, method, sd.MLP((6, 4), 0.0, "tanh")), device="cpu").error < 1e-6


def test_the_adjoint_of_deep_bsde():
    problem = Shooting(Equation(HJB(3, steps=4)))
    points = np.random.default_rng(0).normal(size=(9, 3))
    policy = Fitter(CPU, "float64", 8, 0, print).network(problem, sd.MLP((6,), 0.0, "tanh"), points, points[:, 0] / 10)
    assert sd.gradcheck(problem, randomised(policy), device="cpu").error < 1e-6


def test_the_command_saves_and_plots(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = f"solve --problem {FILE}:Unbounded --set steps=3 --method dbdp2 --iterations 20 --device cpu --json"
    done = CliRunner().invoke(main, arguments.split())
    assert done.exit_code == 0, done.output
    summary, direct = (
        json.loads(done.stdout),
        sd.solve(EXAMPLES["Unbounded"](steps=3), "dbdp2", iterations=20, device="cpu"),
    )
    loaded = sd.load(summary["file"])
    assert summary["value"] == loaded.value == direct.value == loaded.u(0, 0.5)
    np.testing.assert_array_equal(loaded.gradient(1 / 3, [0.1, 0.7]), direct.gradient(1 / 3, [0.1, 0.7]))
    assert CliRunner().invoke(main, ["plot", summary["file"]]).exit_code == 0
    assert (tmp_path / "unbounded.png").stat().st_size > 10_000
    assert "holds a solution" in CliRunner().invoke(main, ["evaluate", summary["file"]]).output


def test_the_first_format_of_a_solution_opens():
    solution = sd.load(Path(__file__).with_name("data") / "solution-v1.h5")
    assert solution.u(0, 0.5) == pytest.approx(solution.value, rel=1e-12)
    assert (len(solution.networks), solution.settings["method"]) == (3, "dbdp2")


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
