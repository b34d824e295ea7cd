"""The origin and the scale of the state and of the cost make no difference."""

from dataclasses import dataclass

import pytest

import sddenet as sd


@dataclass
class Moved(sd.Problem):
    origin: float = 0.0
    unit: float = 1.0
    fee: float = 0.0
    currency: float = 1.0
    horizon, steps = 1.0, 10

    def history(self, t, rng, paths):
        return self.origin

    def drift(self, t, x, u):
        return self.unit * u

    def diffusion(self, t, x, u):
        return 0.3 * self.unit

    def running(self, t, x, u):
        return self.currency * (((x - self.origin) / self.unit - 1) ** 2 + 0.1 * u**2) + self.fee


def optimum():
    """By Riccati's recursion."""
    weight = noise = 0.0
    for _ in range(10):
        noise += weight * 0.009
        weight = 0.1 + weight / (1 + weight)
    return weight + noise


@pytest.mark.parametrize(
    ("changes", "widened"),
    [
        ({}, False),
        ({"origin": 1e6, "unit": 0.1}, True),
        ({"origin": -1e9}, True),
        ({"unit": 1e-9}, False),
        ({"unit": 1e12}, False),
        ({"fee": 1e8}, True),
        ({"currency": 1e-40}, True),
        ({"currency": 1e40}, True),
    ],
)
def test_training_reaches_the_optimum(changes, widened):
    problem = Moved(**changes)
    result = sd.train(problem, iterations=400, device="cpu", threads=1)
    assert (result.test.mean - problem.fee) / problem.currency == pytest.approx(optimum(), rel=0.005)
    assert ("float64" in str(result)) == widened


@pytest.mark.slow
def test_hybrid_now_does_too():
    result = sd.train(Moved(origin=1e7), method="hybrid", iterations=50, device="cpu", threads=1)
    assert result.test.mean == pytest.approx(optimum(), rel=0.005)
    assert "float64" in str(result)
