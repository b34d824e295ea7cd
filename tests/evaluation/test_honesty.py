"""Comparisons count the penalty, and an error bar covers the truth or is withheld."""

import math

import numpy as np
import pytest
from helpers import make

import sddenet as sd
from sddenet.evaluation.intervals import reported


@pytest.mark.parametrize("sign", [1, -1])
def test_a_gap_counts_both_penalties_and_the_table_shows_both_violations(sign):
    """Under a control u, x = u t. The cost is 2 - u, and the constraint x ≤ ½ is short by ¼ and ½ when u = 1."""
    problem = make(
        drift=lambda t, x, u: u, running=lambda t, x, u: sign * (2 - u), constraint=lambda t, x: 0.5 - x,
        penalty=16.0, maximize=sign < 0,
    )  # fmt: skip
    through, around = (sd.evaluate(problem, a, reference=b, paths=2, device="cpu") for a, b in ((1, 0.5), (0.5, 1)))
    assert (through.mean, through.penalty, through.violation_size) == pytest.approx((sign, 3, 0.1875))
    assert (through.reference.difference, through.gap, around.gap) == pytest.approx((2.5, 2.5 / 1.5, -2.5 / 4))
    broken = "100 % of paths, by 0.188 (size × time) on those; mean penalty 3"
    assert dict(through.rows())["constraint violations"] == dict(around.rows())["reference's violations"] == broken
    assert dict(through.rows())["reference's violations"] == "none"


@pytest.mark.parametrize(("aversion", "least_shown", "most_shown"), [(1, 40, 40), (3, 0, 0), (10, 0, 0)])
def test_entropic_risk_beyond_the_sample_has_no_error_bar(aversion, least_shown, most_shown):
    """For a standard normal cost it is half the aversion."""
    problem = make(steps=1, diffusion=lambda t, x, u: 1.0, terminal=lambda x: x)
    estimates = [sd.evaluate(problem, 0, seed=seed, risk=sd.Entropic(aversion), device="cpu") for seed in range(40)]
    shown = [estimate for estimate in estimates if not math.isnan(estimate.stderr)]
    assert least_shown <= len(shown) <= most_shown
    assert sum(abs(estimate.mean - aversion / 2) < 1.96 * estimate.stderr for estimate in shown) >= 0.85 * len(shown)
    assert ("lower the risk aversion" in str(estimates[0])) == (estimates[0].summary()["stderr"] is None) == (not shown)


@pytest.mark.parametrize(
    ("draw", "withheld"),
    [
        (lambda rng: rng.pareto(1.2, 65_536), True),
        (lambda rng: 1.0 * (np.arange(65_536) < 2), True),
        (lambda rng: 1.0 * (rng.random(65_536) < 1e-3), False),
        (lambda rng: rng.lognormal(0, 1.5, 65_536), False),
        (lambda rng: 1e200 * rng.normal(size=256), False),
        (lambda rng: np.full(256, 0.1), False),
    ],
)
def test_only_a_heavy_tail_withholds(draw, withheld):
    errors = [reported(draw(np.random.default_rng(seed)))[1] for seed in range(10)]
    assert np.isfinite(errors).tolist() == [not withheld] * 10
