"""A solve's error estimate, its default method and its precision, against closed forms."""

import dataclasses
import math
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import sddenet as sd
from sddenet.engine.device import Device
from sddenet.methods.pde.choosing import chosen_method
from sddenet.methods.pde.defects import _inverse
from sddenet.methods.pde.precision import resolving_dtype
from sddenet.model.pde import Equation

EXAMPLES = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "pdes.py"))


def solve(pde, *args, **settings):
    return sd.solve(pde, *args, device="cpu", threads=1, **settings)


@dataclasses.dataclass
class Bowl(sd.PDE):
    """u(0, start) = level + height, in any units."""

    start: float = 0.0
    sigma: float = 1.0
    level: float = 0.0
    height: float = 1.0
    horizon, steps = 1.0, 3

    def diffusion(self, t, x):
        return self.sigma

    def terminal(self, x):
        return self.level + self.height * ((x[0] - self.start) / self.sigma) ** 2


class Heated(Bowl):
    """The same value, which comes from the driver alone."""

    def driver(self, t, x, y, z):
        return self.height * ((x[0] - self.start) / self.sigma) ** 2 + self.height / 2

    def terminal(self, x):
        return self.level


class Slower(Bowl):
    """Grows, and diffuses more slowly than its paths."""

    def hamiltonian(self, t, x, u, gradient, hessian):
        return 0.32 * hessian[0, 0] + u


class Growing(sd.PDE):
    """Four Euler steps make (5/4)⁴ of e."""

    horizon, steps, start = 1.0, 4, 1.0

    def drift(self, t, x):
        return x

    def diffusion(self, t, x):
        return 0.2 * x

    def terminal(self, x):
        return x


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pde", "exact", "method", "settings"),
    [
        (Growing(), math.e, "deep-bsde", {"iterations": 500}),
        (Growing(), math.e, "dbdp1", {"iterations": 20}),
        (Bowl(), 1.0, "dbdp1", {"iterations": 1, "learning_rate": 1e-3}),
        (EXAMPLES["FisherWave"](), EXAMPLES["FisherWave"]().exact, "deep-bsde", {}),
        (Slower(), 0.64 * math.e, "pwg", {"iterations": 30}),
    ],
    ids=["shot forward", "time step", "networks", "wave", "hamiltonian"],
)
def test_the_estimate_covers_the_error_and_is_near_it(pde, exact, method, settings):
    solution = solve(pde, method, **settings)
    assert 1 <= solution.error_estimate / abs(solution.value - exact) < 2.5


@pytest.mark.slow
def test_the_estimate_does_not_read_the_exact_value():
    misled = Bowl()
    misled.exact = 5.0
    assert solve(misled, iterations=20).error_estimate == solve(Bowl(), iterations=20).error_estimate < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tolerance", "widest"), [("FisherWave", 0.005, 0.015), ("Call", 0.05, 0.08)])
def test_the_default_finds_a_value_that_few_paths_decide(name, tolerance, widest):
    pde = EXAMPLES[name]()
    solution = solve(pde)
    assert abs(solution.error) < tolerance
    assert abs(solution.error) <= solution.error_estimate / pde.exact < widest
    assert solution.u(0, pde.start) == solution.value


class Spreading(sd.problems.HJB):
    def diffusion(self, t, x):
        return 1 + t


class Remote(sd.problems.HJB):
    def terminal(self, x):
        return 1 + np.maximum(x[0] - 4.0, 0.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pde", "method"),
    [
        (sd.problems.HJB(), "deep-bsde"),
        (sd.problems.AllenCahn(), "deep-bsde"),
        (sd.problems.AllenCahn(horizon=3.0), "corrected"),
        (Spreading(), "corrected"),
        (Remote(), "corrected"),
        (sd.problems.HJB(10), "corrected"),
        (EXAMPLES["AmericanPut"](), "corrected"),
        (sd.problems.Merton(), "pwg"),
    ],
)
def test_the_default_method(pde, method):
    assert chosen_method(Equation(pde), None) == method


class Tabled(Bowl):
    def driver(self, t, x, y, z):
        return {0: 0.0, 2: 0.1, 4: 0.2}[round(6 * t)]


class Gapped(Bowl):
    def driver(self, t, x, y, z):
        return np.sqrt(np.cos(6 * np.pi * t) + 0 * y)


@pytest.mark.slow
@pytest.mark.parametrize(("pde", "reason"), [(Tabled(), "between the times.*in driver"), (Gapped(), "not finite")])
def test_an_estimate_that_cannot_be_made_is_withheld(pde, reason, tmp_path):
    solve(pde, iterations=2, out=tmp_path / "a.h5")
    solution = sd.load(tmp_path / "a.h5")
    assert math.isfinite(solution.value) and math.isnan(solution.error_estimate)
    assert re.search(reason, str(solution))


def test_a_covariance_is_inverted_even_if_it_is_singular():
    sigma = np.array([[2.0, 1.0, 0.0], [0.0, 0.0, 0.0], [1e-3, 3e-3, 0.0]])
    np.testing.assert_allclose(_inverse(sigma @ sigma.T) @ sigma, np.linalg.pinv(sigma).T, rtol=1e-6, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, "deep-bsde"])
@pytest.mark.parametrize(
    "pde",
    [
        Bowl(start=1e6, sigma=0.02),
        Bowl(level=1e7),
        Bowl(sigma=1e-20, height=1e-20),
        Bowl(sigma=1e20, height=1e20),
        Bowl(sigma=1e-6, height=1e6),
        Bowl(sigma=1e6, height=1e-6),
        Heated(height=1e9),
        Heated(height=1e-9),
        Heated(level=1e7),
    ],
    ids=repr,
)
def test_any_origin_and_scale(pde, method):
    solution = solve(pde, method)
    error, estimate = abs(solution.value - pde.level - pde.height) / pde.height, solution.error_estimate / pde.height
    biased = isinstance(pde, Heated)  # Euler's rule, over three steps
    assert error <= estimate < (0.3 if biased else 0.1)
    assert error < (0.2 if biased and method else 0.02)


def test_float32_is_used_where_it_resolves_the_problem():
    pdes = Bowl(start=100.0), Bowl(start=1e6), Bowl(level=1e7), Bowl(height=1e-20), Heated(level=1e7)
    chosen = [resolving_dtype(Equation(pde), None, Device("cpu", "cpu", 1)) for pde in pdes]
    assert chosen == ["float32", *["float64"] * 4]


@pytest.mark.parametrize(
    ("pde", "dtype", "message"),
    [
        (Bowl(start=1e6), "float32", r"float32 cannot resolve Bowl: x\[0\] is near 1e\+06.*use float64"),
        (Bowl(level=1e7), "float32", r"u is near 1e\+07.*use float64"),
        (Bowl(level=1e15), None, "float64 cannot.*Shift or rescale"),
    ],
)
def test_a_type_that_cannot_resolve_the_problem_is_refused(pde, dtype, message):
    with pytest.raises(ValueError, match=message):
        solve(pde, dtype=dtype)
