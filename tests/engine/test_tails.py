"""Under CVaR the CPU runs the adjoint on the tail's paths alone. That changes only the order of the sums."""

import numpy as np
import pytest
from helpers import Mixed, random_policy
from numpy.testing import assert_allclose, assert_array_equal

import sddenet as sd
from sddenet.engine import cpu_layout, new_engine
from sddenet.engine.device import choose_device
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model


class Free(Mixed):
    constraint, penalty = None, None


def both_ways(problem, paths, tail, threads, **sampling):
    """The sums of a whole batch, and of the same paths a tile at a time, which never gathers."""
    model, risk = Model(problem), sd.CVaR(0.95)
    policy, sampler = random_policy(problem, sd.LSTM(3, warmup=0.25)), Sampler(model, paths, "", "float64", **sampling)
    engine = new_engine(model, policy, choose_device("cpu", threads), "float64", paths, training=True)
    costs = np.sort(engine.scores(sampler, range(paths)).objective)
    engine.set_risk(risk.kind, risk.slope, np.concatenate([[costs[0] - 1], costs])[paths - tail])
    whole = [np.array(part) for part in engine.gradient(sampler, range(paths))]
    engine.chunk = engine.width
    return whole, engine.gradient(sampler, range(paths))


@pytest.mark.parametrize("seed", range(12))
def test_gathering_keeps_the_gradient_and_the_totals(seed):
    rng = np.random.default_rng(seed)
    paths = int(rng.integers(130, 400))
    tail = [0, 1, paths, 16, 17][seed] if seed < 5 else int(rng.integers(2, paths))
    sampling = {"paired": seed % 2 == 1, "even": seed % 4 == 1}
    (gradient, totals), plain = both_ways(Free(), paths, tail, 1 + seed % 2, **sampling)
    assert totals[2] == pytest.approx(20 * tail) and gradient.any() == (tail > 0)
    assert_allclose(gradient, plain.gradient, rtol=1e-9, atol=1e-9)
    assert_allclose(totals, plain.totals, rtol=1e-12)


def test_gathering_works_on_a_tape_in_segments(monkeypatch):
    problem = Free()
    problem.horizon, problem.steps = 5.0, 40
    (gradient, _), plain = both_ways(problem, 200, 20, 1)
    assert not np.array_equal(gradient, plain.gradient)  # so the paths were gathered
    monkeypatch.setattr(cpu_layout, "NARROW_TAPE_BYTES", 0)
    assert_array_equal(both_ways(problem, 200, 20, 1)[0][0], gradient)


def test_a_penalty_outside_the_tail_keeps_its_gradient():
    (gradient, _), plain = both_ways(Mixed(), 200, 0, 1)
    assert gradient.any()
    assert_allclose(gradient, plain.gradient, rtol=1e-9, atol=1e-9)
