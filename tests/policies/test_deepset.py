"""The DeepSet, on populations and on exchangeable parts. `python -m bench networks` has its full cases."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pytest
from composed_cases import Crowd, random_policy
from deployed import assert_deployed
from numpy.testing import assert_allclose
from value_cases import check_derivatives, random_fit

import sddenet as sd
from examples.networks import Fleet, Spread
from sddenet.methods.calibration import restandardise, starting_map
from sddenet.methods.direct.growth import with_clock
from sddenet.methods.pde.losses import Step
from sddenet.methods.pde.method import Solve
from sddenet.methods.pilot import Pilot
from sddenet.model.pde import Equation
from sddenet.model.symmetry import equation_parts
from sddenet.model.traced import Model
from sddenet.policies.feedforward import Feedforward
from sddenet.policies.regrid import regridded
from sddenet.policies.scaling import Standardiser
from sddenet.problems import HJB
from sddenet.tracing.array import Traced
from sddenet.tracing.graph import Node
from sddenet.tracing.interpret import values_on_paths

SMALL = sd.DeepSet((3, 2), features=2)


@dataclass
class Shops(sd.Problem):
    """The state is a price, three stocks and three demands. The controls are three late orders and a shared effort."""

    horizon: float = 0.4
    steps: int = 4
    lead: float = 0.2
    aims: Any = 1.0
    noises: tuple[float, ...] = (0.3, 0.3, 0.3)
    state_dim, control_dim, noise_dim = 7, 4, 3
    control_bounds = ([0, 0, 0, -1], [np.inf, np.inf, np.inf, 1])

    def history(self, t, rng, paths):
        return rng.normal(size=(paths, 1, 7))

    def drift(self, t, x, u):
        return np.concatenate([u[3:] - x[:1], u.lag(self.lead)[:3] - x[4:], x[0] - np.mean(x[1:4]) * x[4:]])

    def diffusion(self, t, x, u):
        return np.vstack([np.zeros((4, 3)), np.linalg.cholesky(np.diag(self.noises) + 0.1)])

    def running(self, t, x, u):
        return np.sum((x[1:4] - self.aims) ** 2) + u @ u


@dataclass
class Told(Shops):
    aims: Any = field(default_factory=lambda: sd.Random(lambda rng, paths: rng.normal(size=(paths, 3))))

    def observe(self, t, x, u):
        return [np.sum(x[4:]), x[1:4], x[1:4], 0.0]


class Steered(Fleet):
    """One control for all vehicles."""

    def __post_init__(self):
        self.state_dim, self.control_dim = 2 * self.vehicles + 1, 1

    def drift(self, t, x, u):
        return super().drift(t, x, np.repeat(u, self.vehicles))


class Lopsided(Shops):
    def observe(self, t, x, u):
        return x[:3]


@dataclass
class Basket(sd.PDE):
    """Correlated assets, whose driver reads z = σᵀ∇u in the axes of a Cholesky factor."""

    weights: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)
    horizon, steps, dim = 1.0, 2, 4

    def diffusion(self, t, x):
        return np.linalg.cholesky(np.eye(4) + 0.5)

    def driver(self, t, x, y, z):
        return z @ z

    def terminal(self, x):
        return np.maximum(x @ np.array(self.weights) - 1, 0)


def test_it_finds_the_parts_of_the_state_the_observation_and_the_controls():
    fleet, shops, told = (random_policy(problem, sd.DeepSet()).network for problem in (Fleet(3), Shops(), Told()))
    assert (fleet.parts, fleet.reads, fleet.drives) == (((0, 1), (2, 3), (4, 5)),) * 2 + (((0,), (1,), (2,)),)
    assert (shops.parts, shops.drives) == (((1, 4), (2, 5), (3, 6)), ((0,), (1,), (2,)))
    assert shops.reads[1] == (2, 5, 8, 12, 16, 20)
    assert told.reads == ((1, 4, 8), (2, 5, 9), (3, 6, 10))


@pytest.mark.parametrize(
    ("problem", "network", "message"),
    [
        (Shops(aims=np.array([1.0, 1.1, 1.2])), sd.DeepSet(), "neither a population that interacts nor exchangeable"),
        (Shops(noises=(0.3, 0.31, 0.32)), sd.DeepSet(), "neither a population"),
        (Shops(), sd.DeepSet(parts=[[1, 2], [3, 4]]), "does not stay the same"),
        (Shops(), sd.DeepSet(parts=[6, 7]), "only 7 components"),
        (Lopsided(), sd.DeepSet(), "Change `observe`"),
    ],
)
def test_parts_that_differ_are_refused(problem, network, message):
    with pytest.raises(ValueError, match=message):
        sd.train(problem, network)


@pytest.mark.parametrize("parts", [[[0, 1]], [0, 0], [[0, 1], [2]], [0.5, 1], [-1, 0], 1])
def test_a_bad_table_is_refused(parts):
    with pytest.raises(ValueError, match="parts"):
        sd.DeepSet(parts=parts)


def test_it_finds_the_parts_of_a_pde():
    points = np.random.default_rng(0).normal(size=(32, 4))
    assert equation_parts(Equation(Basket()), points).tolist() == [[0], [1], [2], [3]]
    assert equation_parts(Equation(Basket((2.0, 1.0, 1.0, 1.0))), points).tolist() == [[1], [2], [3]]
    assert equation_parts(Equation(Basket((2.0, 1.0, 2.0, 1.0))), points).tolist() == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match="no exchangeable parts"):
        equation_parts(Equation(Basket((1.0, 2.0, 3.0, 4.0))), points)


def controls(policy, x):
    """Over two steps, for states of shape (paths, state_dim)."""
    controller = policy.controller(paths=len(x))
    controller.reset(x[:, None])
    return np.stack([controller.step(x), controller.step(np.sin(x))])


def test_permuting_the_parts_permutes_their_controls_whatever_the_scaling_was_measured_to_be():
    policy, rng = random_policy(Shops(), SMALL), np.random.default_rng(1)
    inputs = Standardiser(*rng.uniform(0.5, 2, (2, len(policy.inputs))))
    policy = replace(policy, inputs=inputs, outputs=starting_map(policy, *rng.uniform(0.1, 0.9, (2, 4))))
    x = rng.normal(size=(5, 7))
    usual = controls(policy, x)
    assert_allclose(controls(policy, x[:, [0, 3, 1, 2, 6, 4, 5]]), usual[..., [2, 0, 1, 3]], rtol=1e-12)
    assert np.ptp(usual[..., :3], axis=-1).min() > 1e-4


def test_a_control_that_all_parts_share_ignores_their_order():
    policy, x = random_policy(Steered(3), SMALL), np.random.default_rng(1).normal(size=(5, 7))
    assert_allclose(controls(policy, x[:, [2, 3, 4, 5, 0, 1, 6]]), controls(policy, x), rtol=1e-12)
    assert abs(controls(policy, x[:, [1, 0, 2, 3, 4, 5, 6]]) - controls(policy, x)).min() > 1e-6


def test_permuting_the_members_permutes_their_controls_and_each_reads_the_others():
    policy, x = random_policy(Spread(), SMALL), np.random.default_rng(1).normal(size=(6, 1))
    usual = controls(policy, x)
    assert_allclose(controls(policy, x[::-1]), usual[:, ::-1], rtol=1e-12)
    assert_allclose(controls(policy, np.tile(x, (3, 1)))[:, :6], usual, rtol=1e-12)
    assert abs(controls(policy, x[:5]) - usual[:, :5]).min() > 1e-6


def test_a_value_is_invariant_and_its_gradient_equivariant():
    policy = random_fit(SMALL.for_value(np.array([[0, 3], [1, 4]])), 5)[1]
    network, x, order = Feedforward(policy), np.random.default_rng(1).normal(size=(4, 5)), [1, 0, 2, 4, 3]
    assert_allclose(network.value(x[:, order]), network.value(x), rtol=1e-12)
    assert_allclose(network.gradient(x[:, order]), network.gradient(x)[:, order], rtol=1e-12)


@pytest.mark.slow
def test_the_derivatives_of_a_value():
    check_derivatives(*random_fit(SMALL.for_value(np.array([[0, 3], [1, 4]])), 5))


@pytest.mark.slow
@pytest.mark.parametrize("problem", [Shops(), Crowd()])
def test_the_gradient_of_a_policy(problem):
    assert sd.gradcheck(problem, random_policy(problem, SMALL), device="cpu").error < 1e-6


@pytest.mark.slow
def test_it_is_deployed_and_rescaled(tmp_path):
    policy = random_policy(Shops(), SMALL)
    run = assert_deployed(Shops(), policy, tmp_path)
    rescaled = restandardise(Pilot(Model(Shops()), 0, None), policy)
    assert not np.allclose(rescaled.outputs.gain, policy.outputs.gain)
    assert_allclose(controls(rescaled, run.x[:, 0]), controls(policy, run.x[:, 0]), rtol=1e-12)


def test_it_keeps_its_function_on_a_finer_grid_and_when_it_gets_a_clock():
    old, x = random_policy(Shops(), SMALL), np.random.default_rng(1).normal(size=(5, 7))
    new = regridded(old, random_policy(Shops(steps=8), old.network))
    assert [term.steps for term in new.terms[-2:]] == [2, 4]
    assert_allclose(controls(new, x)[0], controls(old, x)[0], rtol=1e-12)
    timeless = replace(old, clock=0 * old.clock)
    assert_allclose(controls(with_clock(timeless, old.clock), x), controls(timeless, x), rtol=1e-12)


def test_the_control_variate_has_mean_zero_and_takes_out_a_diagonal_hessian():
    """By Gauss-Hermite quadrature, on a network that is nearly a multiple of |x|²."""
    policy = random_fit(SMALL.for_value(np.arange(4)[:, None]), 4, size=0.02)[1]
    policy.weights["output"][0, 4] = 1.0
    nodes, weights = np.polynomial.hermite_e.hermegauss(4)
    indices = np.indices((4,) * 4).reshape(4, -1).T
    noise, weights = nodes[indices], weights[indices].prod(axis=1) / (2 * np.pi) ** 2
    later, x = Feedforward(policy), np.array([0.7, -0.2, 0.1, 1.0])
    even, _ = Step(Equation(HJB(4)), "euler", 1, later).parts(x, 0.0, 0 * x, Traced(Node("input", 4), (4,)))
    found, shocks = values_on_paths(even.node, 0, lambda leaf: noise)[:, 0], noise * 0.1**0.5
    plain = (later.value(x + shocks) + later.value(x - shocks)) / 2
    assert weights @ found == pytest.approx(weights @ plain, abs=1e-10)
    assert weights @ (found - weights @ found) ** 2 < 0.25 * weights @ (plain - weights @ plain) ** 2


@pytest.mark.slow
def test_it_learns_a_populations_spread_and_runs_on_another_size(tmp_path):
    file, larger = tmp_path / "spread.h5", Spread(steps=2, population=200)
    sd.train(Spread(steps=2, population=32), "deepset", iterations=800, threads=1, test_paths=1024, out=file)
    result = sd.load(file, larger)
    run = sd.simulate(larger, result.policy, paths=50 * 200, device="cpu")
    least = [larger.least_cost(square) for square in np.mean(run.x[:, 0].reshape(50, -1) ** 2, axis=1)]
    assert run.objective.mean() == pytest.approx(np.mean(least), rel=0.02)
    assert_deployed(larger, result.policy, tmp_path, paths=200)
    result.plot(tmp_path / "policy.png", kind="policy")


@pytest.mark.slow
def test_it_solves_a_pde_and_resumes_to_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(Solve, "_audited", lambda *given: "left out, so that the value is the networks' own")
    pde, file = HJB(30, steps=5), tmp_path / "hjb.h5"
    settings = {"network": sd.DeepSet(features=3), "iterations": 15, "threads": 1}
    whole = sd.solve(pde, **settings)
    assert abs(whole.error) < 1e-3
    assert not sd.solve(
        pde, **settings, out=file, callback=lambda point: point.planned - point.iteration < 100
    ).finished
    assert sd.solve(pde, out=file, resume=True, threads=1).value == whole.value
    x, saved = np.random.default_rng(0).normal(size=30), sd.load(file)
    assert_allclose(saved.gradient(0.6, x[::-1]), whole.gradient(0.6, x)[::-1], rtol=1e-10)
