"""`fit_generator`, against the models that made its data."""

import pickle
import runpy
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from arch.data import sp500
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

import sddenet as sd
from bench.accuracy.data import KNOWN, Trader
from sddenet.cli.commands.plot import plot
from sddenet.methods.data import recurrent
from sddenet.model.traced import Model
from sddenet.series.corrections import Network, corrected
from sddenet.series.shocks import Shocks, student_log_density

PRICES = sp500.load()["Adj Close"]
RETURNS = 100 * np.log(PRICES).diff().dropna()


def market(rows, seed=0):
    """Two series with Student noise, GARCH, a correlation that swings and a nonlinear lead; and their log density."""
    rng, values, density = np.random.default_rng(seed), np.zeros((rows + 3, 2)), np.zeros(rows)
    variance, products, usual = np.ones(2), np.eye(2), np.array([[1, 0.4], [0.4, 1]])
    for t in range(3, rows + 3):
        mean = [0.3 * values[t - 3, 0], 0.5 * abs(values[t - 1, 0])]
        sizes = np.sqrt(variance / products.diagonal())
        root = np.linalg.cholesky(products * np.outer(sizes, sizes) * 4 / 6)
        shock = rng.standard_normal(2) / np.sqrt(rng.chisquare(6) / 6)
        values[t] = mean + (error := root @ shock)
        density[t - 3] = -np.log(2 * np.pi * np.linalg.det(root)) - 4 * np.log1p(shock @ shock / 6)
        products = 0.03 * usual + 0.9 * products + 0.07 * np.outer(error, error) / np.sqrt(np.outer(variance, variance))
        variance = 0.05 + 0.85 * variance + 0.1 * error**2
    return values[3:], density


MARKET, TRUTH = market(8000)


@pytest.fixture(scope="module")
def pair():
    return sd.fit_generator(pd.DataFrame(MARKET[:4000], columns=["lead", "follow"]))


@pytest.fixture(scope="module")
def index():
    return sd.fit_generator(RETURNS[:"2014"])


def test_it_beats_gjr_garch_on_the_sp500(index):
    assert index.log_likelihood(RETURNS)[4024:].mean() > -1.0646


def test_it_comes_near_the_true_likelihood_in_two_dimensions(pair):
    assert 0 < TRUTH[4000:].mean() - pair.log_likelihood(MARKET)[4000:].mean() < 0.03
    assert pair.process.filters.correlation.pace == pytest.approx(0.07, abs=0.04)


def test_the_network_learns_what_the_filters_cannot():
    errors = 0.3 * np.random.default_rng(0).standard_normal(4000)
    values = errors.copy()
    for t in range(2, len(values)):
        values[t] += np.cos(2 * values[t - 1] * values[t - 2]) - 0.5
    found = sd.fit_generator(values[:3000])
    alone = replace(found, process=replace(found.process, network=None))
    best = stats.norm.logpdf(errors[3000:], scale=0.3).mean()
    with_network, without = (best - one.log_likelihood(values)[3000:].mean() for one in (found, alone))
    assert "mean" in found.training["corrects"]
    assert 0 < with_network < without / 2


def test_samples_have_the_tails_and_the_memory_of_the_data(pair):
    def figures(values):
        flat = values.reshape(-1, 2)
        sizes = np.corrcoef(abs(values[:, 5:, 0]).ravel(), abs(values[:, :-5, 0]).ravel())[0, 1]
        lagged = np.corrcoef(values[:, 3:, 0].ravel(), values[:, :-3, 0].ravel())[0, 1]
        return [*np.quantile(flat, [0.01, 0.5, 0.99], axis=0).ravel(), np.corrcoef(flat.T)[0, 1], sizes, lagged]

    assert_allclose(figures(pair.sample(0, 100, 1000)), figures(MARKET[None]), rtol=0.1, atol=0.06)


def test_noise_that_cannot_be_predicted_gets_no_structure():
    found = [sd.fit_generator(np.random.default_rng(seed).standard_t(5, 3000)).process for seed in range(5)]
    parts = [(bool(one.network), len(one.filters.mean.lag), one.filters.variance.decay.any()) for one in found]
    assert np.sum(parts) <= 1  # each part is taken in by chance a few times in a hundred
    assert_allclose([one.shocks.freedom.item() for one in found], 5, atol=1.2)


def test_drawing_and_reading_are_the_same_model(pair):
    process, rng = pair.process, np.random.default_rng(0)
    past = np.moveaxis((MARKET[:300].reshape(3, 100, 2) - pair.centre) / pair.scale, -1, 0)
    shocks = rng.standard_normal((30, 2, 3))
    drawn = process.continued(process.states(past, np.arange(3), np.full(3, 100)), shocks)
    read, _ = process.residuals(np.concatenate([past, np.moveaxis(drawn, 0, -1)], axis=-1))
    assert_allclose(read[:, 100:], np.moveaxis(shocks, -1, 0), atol=1e-4)


def test_the_density_of_the_next_observation_is_that_of_the_samples(pair):
    past, axis = MARKET[:60], np.linspace(-9, 9, 61)
    points = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 1, 2)
    paths = np.concatenate([np.broadcast_to(past, (len(points), 60, 2)), points], axis=1)
    weights = np.exp(pair.log_likelihood(paths)[:, -1]) * 0.3**2
    drawn = pair.sample(0, 100_000, 1, after=past)[:, 0]
    assert weights.sum() == pytest.approx(1, abs=3e-3)
    assert_allclose(weights @ points[:, 0], drawn.mean(axis=0), atol=0.015)
    assert_allclose(np.cov(points[:, 0].T, aweights=weights, ddof=0), np.cov(drawn.T), rtol=0.05, atol=0.02)


def test_the_kernels_and_numpy_agree_on_the_likelihood(pair):
    shocks, series = pair.process.shocks, (MARKET[:97].T[:, None] - pair.centre[:, None, None])
    reading = pair.process.filters.read(series)
    windows = recurrent.Windows(reading)
    learners = [recurrent.Learner(Model(recurrent.Forecasting(shocks, 96)), windows, 3, 0, fold) for fold in (0, 1)]
    noise, outputs = windows.held_out(2)[:1], []
    inputs = np.concatenate([np.zeros((10, 1, 1), np.float32), noise[:, :-1, 3:].transpose(2, 0, 1)], axis=-1)
    for learner in learners:
        learner.train(30)
        outputs.append(learner.network((0, 2)).run(inputs)[0])
        found, log_scale = corrected(noise[0, :, :2], outputs[-1][:, 0].T)
        expected = noise[0, :, 2] @ (log_scale - shocks.log_density(found))
        assert learner.loss(noise, (0, 2)) == pytest.approx(expected, rel=1e-4)
    average = Network.average([learner.network((0, 2)) for learner in learners])
    assert_allclose(average.run(inputs)[0], np.mean(outputs, axis=0), atol=1e-5)


def test_the_shocks_take_in_students_laws():
    count, freedom = np.arange(3), 5.0
    joint = Shocks(np.zeros(3), np.ones(3), freedom + count, np.zeros(3), count / (freedom - 2 + count), np.full(3, 99))
    points, law = np.random.default_rng(0).normal(0, 2, (9, 3)), stats.multivariate_t(shape=np.eye(3) * 0.6, df=5)
    assert_allclose(joint.log_density(points), law.logpdf(points))
    drawn = joint.draw(np.random.default_rng(0), 1, 20_000)[0]
    assert stats.kstest(np.sum(drawn**2, axis=0) / 1.8, stats.f(3, 5).cdf).pvalue > 0.01
    grid = np.linspace(-30, 30, 20_001)
    cdf = integrate.cumulative_trapezoid(np.exp(student_log_density(grid, 1.0, 5.0, -0.4)), grid, initial=0)
    skewed = replace(joint, skew=np.full(3, -0.4)).draw(np.random.default_rng(0), 1, 20_000)[0, 0]
    assert stats.kstest(skewed, lambda x: np.interp(x, grid, cdf)).pvalue > 0.01


def test_units_and_containers_change_nothing():
    whole = np.rint(100 * RETURNS[:600]).astype(int)
    first = sd.fit_generator(whole)
    for data, unit in (whole.tolist(), 1), (whole.astype("Int64").to_frame(), 1), (whole.to_numpy() / 1e4, 1e-4):
        found = sd.fit_generator(data)
        assert_allclose(found.log_likelihood(data) + np.log(unit), first.log_likelihood(whole), atol=0.02)
        assert found.sample(0, 500, 9).std() == pytest.approx(unit * first.sample(0, 500, 9).std(), rel=0.01)


def test_several_paths_are_learned_together():
    found = sd.fit_generator(MARKET[:3000, :1].reshape(60, 50, 1))
    assert found.process.filters.mean.lag.tolist() == [3]
    assert found.log_likelihood(MARKET[:100, :1].reshape(2, 50, 1)).shape == (2, 50)


def test_columns_are_matched_by_name_and_other_units_are_refused(pair):
    swapped = pd.DataFrame({"follow": MARKET[:50, 1], "lead": MARKET[:50, 0]})
    assert_array_equal(pair.log_likelihood(swapped), pair.log_likelihood(MARKET[:50]))
    with pytest.raises(ValueError, match="same units"):
        pair.log_likelihood(swapped / 100)


def test_samples_go_on_from_calm_or_from_a_crash(index):
    calm, crash = (index.sample(0, 2000, 5, after=RETURNS[:day]).std() for day in ("2006-12-15", "2008-10-15"))
    assert crash > 5 * calm


def test_a_file_holds_it_whole_and_can_be_plotted(pair, tmp_path):
    pair.save(path := tmp_path / "pair.h5")
    for other in sd.load(path), pickle.loads(pickle.dumps(pair)):
        assert_array_equal(other.sample(1, 7, 9), pair.sample(1, 7, 9))
        assert str(other) == str(pair)
    done = CliRunner().invoke(plot, [str(path), "--name", "follow", "--out", str(tmp_path / "pair.png")])
    assert done.exit_code == 0, done.exception
    assert len(pair.plot().axes) == 9
    with h5py.File(path, "r+") as file:
        file["mean/source"][0] = 2
    with pytest.raises(ValueError, match="do not fit together"):
        sd.load(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PRICES, "wanders like a level"),
        (np.log(PRICES[:150]), "wanders like a level"),
        (PRICES.pct_change(), r"first in row 0 \(1999-01-04.*dropna"),
        (RETURNS.astype("Float64").mask(RETURNS < -9), "3 missing"),
        (np.ma.masked_less(RETURNS, -9), "3 missing"),
        (RETURNS[::-1], "not in order of time"),
        (RETURNS.set_axis(RETURNS.index.astype(str))[::-1], "not in order of time"),
        (RETURNS.reset_index(), "column Date of data must be real numbers"),
        (RETURNS[:50], "too few"),
        (MARKET.T, "Transpose it"),
        (MARKET.T[None], "Swap its last two axes"),
        (MARKET[:, [0, 0]], "determine each other"),
        (np.column_stack([RETURNS, 0 * RETURNS]), "column 1 of data is 0 in 100%"),
        ([MARKET[:200], MARKET[:300]], "one length"),
        ("returns.csv", "must be real numbers"),
        ([], "no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_data_that_are_no_series_of_increments_are_refused(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sd.fit_generator(data)


@pytest.mark.slow
def test_a_policy_trained_on_a_generator_gets_most_of_the_attainable_gain():
    draw = KNOWN["autoregression"]
    generator = sd.fit_generator(draw(np.random.default_rng(0), 1, 5000))
    policy = sd.train(Trader(generator.sample), iterations=400, test_paths=256, threads=1).policy
    fresh = draw(np.random.default_rng(1), 8192, Trader.steps)
    # The best policy for one who knew the true mean and variance of every return, from the second on.
    mean, variance, best = 0.05 + 0.2 * fresh[:, :-1, 0], 1.0, []
    for t, errors in enumerate((fresh[:, 1:, 0] - mean).T):
        best.append(mean[:, t] / (mean[:, t] ** 2 + variance) * fresh[:, t + 1, 0])
        variance = 0.05 + 0.85 * variance + 0.1 * errors**2
    constant = fresh.mean() ** 2 / np.mean(fresh**2) / 2
    attainable = np.mean(np.array(best) - np.array(best) ** 2 / 2) * 39 / 40 - constant
    assert sd.evaluate(Trader(draw), policy, noise=fresh, threads=1).mean - constant > 0.9 * attainable


@pytest.mark.slow
def test_the_example_hedges_as_well_as_delta_out_of_sample(tmp_path, monkeypatch):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "learned_hedging.py"))
    monkeypatch.chdir(tmp_path)
    losses = example["main"](iterations=150)
    assert losses["learned"] < 1.15 * losses["delta"] < losses["none"] / 2
