"""The parts of the default recipe that save time, each against what it must not change."""

import numpy as np
import pytest
from helpers import assert_matches_reference, make, random_policy
from numpy.testing import assert_allclose, assert_array_equal

import sddenet as sd
from bench.accuracy.hard import tuning, tuning_families
from sddenet.engine.device import choose_device
from sddenet.evaluation import economy
from sddenet.evaluation.scorer import Scorer
from sddenet.methods.calibration import restandardise
from sddenet.methods.direct.descent import Descent
from sddenet.methods.direct.validation import Round, promise_of
from sddenet.methods.direct.widening import Gains, needed_units, widened
from sddenet.methods.pilot import Pilot
from sddenet.methods.stepper import Stepper
from sddenet.model.sampling import Sampler, generator
from sddenet.model.traced import Model
from sddenet.policies.policy import constant_policy, new_policy

RECURRENT = [sd.LSTM, sd.GRU, sd.PeepholeLSTM]
SMALL = sd.problems.LinearQuadratic(dim=3, steps=10, delay=0.3)


def controls(problem, policy):
    return sd.simulate(problem, policy, paths=4, device="cpu").u


@pytest.mark.parametrize("kind", RECURRENT)
def test_trends_match_the_reference_and_finite_differences(kind):
    assert_matches_reference(SMALL, random_policy(SMALL, kind(3, trend=3)))
    assert sd.gradcheck(SMALL, kind(3, trend=3), device="cpu").error < 1e-6


def test_new_scales_leave_a_policy_with_trends_as_it_was():
    policy = random_policy(SMALL, sd.LSTM(3, trend=4))
    changed = restandardise(Pilot(Model(SMALL), 0, None), policy)
    assert not np.allclose(changed.inputs.centre, policy.inputs.centre)
    assert_allclose(controls(SMALL, changed), controls(SMALL, policy), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("kind", RECURRENT)
def test_more_units_leave_a_policy_as_it_was(kind):
    policy = random_policy(SMALL, kind(3, trend=2))
    wide = widened(policy, new_policy(Model(SMALL), kind(7, trend=2), True, generator(0)))
    assert wide.parameter_count > policy.parameter_count
    assert_allclose(controls(SMALL, wide), controls(SMALL, policy), rtol=1e-12, atol=1e-12)


def test_only_a_problem_that_is_not_linear_gets_the_wide_network():
    def trained(terminal):
        members = {"drift": lambda t, x, u: u, "diffusion": lambda t, x, u: 1.0, "running": lambda t, x, u: u @ u}
        problem = make(horizon=1.0, steps=8, state_dim=3, control_dim=3, terminal=terminal, **members)
        return sd.train(problem, test_paths=64, device="cpu").policy.network.hidden

    assert (trained(lambda x: x @ x), trained(lambda x: 4 * np.log(1 + x @ x))) == (8, 32)


@pytest.mark.parametrize(
    ("curved", "gains", "units"),
    [
        (True, Gains(lasting=False, crawling=True, far=True), 8),
        (True, Gains(lasting=True, crawling=False, far=False), 48),
        (False, Gains(lasting=True, crawling=False, far=False), 8),
        (False, Gains(lasting=True, crawling=False, far=True), 16),
        (False, Gains(lasting=True, crawling=True, far=False), 48),
    ],
)
def test_the_units_follow_the_gains_and_the_policys_shape(curved, gains, units):
    policy = random_policy(SMALL, sd.LSTM(8, trend=2))
    first = policy.layout.one + 1 - policy.layout.output.source
    policy.weights["output"][:, first : first + 8] *= 10 * curved  # the columns that read the cell
    assert needed_units(Pilot(Model(SMALL), 0, None), policy, 48, gains) == units


def test_a_problem_that_is_solved_at_once_ends_after_the_rough_rounds():
    """The best control is 1 - t, at a cost of zero."""
    problem = make(steps=10, diffusion=lambda t, x, u: 1.0, running=lambda t, x, u: (u[0] + t - 1) ** 2 + 1)
    result = sd.train(problem, test_paths=64, device="cpu")
    assert (result.iterations, result.levelled_off) == (400, True)
    assert result.test.mean == pytest.approx(1.0, abs=1e-5)


@pytest.mark.parametrize(("noise", "factor"), [(lambda t, x, u: 0.0, 1), (lambda t, x, u: 3 * u, 2)])
def test_a_problem_whose_gains_are_lost_in_the_noise_gets_more_paths(noise, factor, monkeypatch):
    batches, step = {}, Stepper.step

    def noted(self, iteration, rate):
        batches[iteration] = self.batch
        step(self, iteration, rate)

    monkeypatch.setattr(Stepper, "step", noted)
    monkeypatch.setattr(Descent, "_settled_early", False)
    members = {"history": lambda t, rng, paths: 1.0, "drift": lambda t, x, u: x + u, "terminal": lambda x: x @ x}
    problem = make(steps=10, diffusion=noise, running=lambda t, x, u: x @ x + u @ u, **members)
    sd.train(problem, callback=lambda point: point.iteration > 400, test_paths=8, device="cpu")
    assert (batches[399], batches[400]) == (64, 128 * factor)


@pytest.mark.parametrize("fall", [1.5, 2.0, 3.5])
def test_a_clear_gain_promises_the_rest_of_its_series(fall):
    round_ = Round(400, hard=False, may_end=True, last=False, earlier_gain=fall)
    assert promise_of(1.0, 0.01, round_) == pytest.approx(sum(fall**-k for k in range(1, 200)))
    assert promise_of(1.0, 0.5, round_) == promise_of(1.0, 0.01, round_._replace(hard=True)) == 0.5


def test_soap_gets_further_than_adam_which_stays_available():
    soap, adam = (sd.train(SMALL, iterations=200, optimiser=name, device="cpu") for name in (None, "adam"))
    assert (soap.settings["optimiser"], adam.settings["optimiser"]) == ("soap", "adam")
    assert 0 < soap.test.gap < adam.test.gap / 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimiser": "sgd"}, "Unknown optimiser 'sgd'"),
        ({"optimiser": "soap", "preset": "paper"}, "trains with Adam"),
        ({"optimiser": "adam", "method": "hybrid"}, "no use for optimiser"),
    ],
)
def test_an_optimiser_that_cannot_be_used_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        sd.train(sd.problems.Consumption(), **settings)


def test_a_layer_too_wide_to_rotate_still_trains():
    problem = make(horizon=1.0, steps=2, running=lambda t, x, u: (u[0] - t) ** 2)
    assert sd.train(problem, sd.MLP((600,)), iterations=150, test_paths=8, device="cpu").test.mean < 1e-4


def test_a_costly_test_in_float32_gives_the_figures_of_float64(monkeypatch):
    monkeypatch.setattr(economy, "COSTLY", 0)
    problem = sd.problems.Portfolio(steps=20)
    result = sd.train(problem, iterations=200, device="cpu")
    exact = sd.evaluate(problem, result.policy, device="cpu")
    assert result.test.paths == exact.paths and result.test.mean != exact.mean
    assert abs(result.test.mean - exact.mean) < 1e-3 * exact.stderr
    assert abs(result.test.gap - exact.gap) < 0.1 * exact.gap_stderr


@pytest.mark.parametrize(("fee", "dtype"), [(0.0, "float32"), (1e6 + 1 / 3, "float64")])
def test_a_test_that_float32_would_spoil_stays_in_float64(fee, dtype):
    model = Model(make(horizon=1.0, steps=4, diffusion=lambda t, x, u: 1.0, terminal=lambda x: x @ x + fee))
    scorer = Scorer(model, Sampler(model, 0, "test", "float64"), 2**16, choose_device("cpu", 1))
    assert economy.in_float32(scorer, [constant_policy(model)]).sampler.dtype == dtype


@pytest.mark.parametrize("seed", range(3))
def test_a_short_run_is_tested_on_fewer_paths_with_the_same_error_bar(monkeypatch, seed):
    monkeypatch.setattr(economy, "COSTLY", 0)
    problem = sd.problems.Portfolio(steps=20)
    result = sd.train(problem, iterations=10, seed=seed, device="cpu")
    exact = sd.evaluate(problem, result.policy, seed=seed, device="cpu")
    assert result.test.paths < exact.paths / 8
    assert result.test.stderr == pytest.approx(exact.stderr, rel=0.02)
    # Each estimate has about the gain's error from paths that the other lacks.
    apart = 2**0.5 * result.constant.difference_stderr
    assert abs(result.test.mean - exact.mean) < 3 * apart < 1.5 * exact.stderr
    assert result.test.reference.mean - result.test.mean == pytest.approx(result.test.reference.difference, abs=apart)
    assert sd.train(problem, iterations=10, seed=seed, test_paths=exact.paths, device="cpu").test == exact


def test_drawing_ahead_changes_no_path():
    problem = sd.problems.Portfolio(steps=20)
    alone, ahead = (sd.simulate(problem, 0.2, paths=9000, device="cpu", threads=threads).x for threads in (1, 2))
    assert_array_equal(alone, ahead)


def test_a_short_run_leaves_a_flat_start():
    assert sd.train(tuning.Store(), iterations=400, test_paths=4096, device="cpu").test.mean > 0.7


def test_a_constant_that_is_exactly_optimal_has_levelled_off():
    problem = make(horizon=1.0, steps=2, running=lambda t, x, u: u @ u)
    result = sd.train(problem, test_paths=8, device="cpu")
    assert (result.levelled_off, result.notes, result.test.mean) == (True, [], 0.0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Levitation", "Fishery", "Dividends"])
def test_a_problem_that_misleads_a_plain_descent_is_within_two_percent(name):
    """They need linear feedback, a gradient without feedback, and a search without gradients."""
    problem = getattr(tuning_families, name)()
    assert sd.train(problem, device="cpu", test_paths=2**17).test.mean == pytest.approx(problem.best(), rel=0.02)
