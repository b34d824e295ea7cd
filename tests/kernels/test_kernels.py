"""The compiled kernels: elementary functions, noise, networks, and what a path may not depend on."""

import ctypes
import functools
import math
from fractions import Fraction

import numpy as np
import pytest
from helpers import Mixed, assert_matches_reference, loss_gradient, make, random_policy
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import sddenet as sd
from sddenet.engine import new_engine
from sddenet.engine.device import choose_device
from sddenet.engine.loading import address
from sddenet.kernels.rollout.noise import threefry
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.tracing.emit import IMPORTS

DTYPES, WIDTH = ("float32", "float64"), 8
# The reference, and the largest relative error, in units of the precision's epsilon.
ELEMENTARY = {
    "exp": (np.exp, 2),
    "expm1": (np.expm1, 4),
    "log": (np.log, 3),
    "log1p": (np.log1p, 4),
    "log2": (np.log2, 4),
    "log10": (np.log10, 4),
    "tanh": (np.tanh, 4),
    "bounded_tanh": (np.tanh, 4),
    "sin": (np.sin, 2),
    "cos": (np.cos, 2),
    "expit": (special.expit, 3),
    "softplus": (lambda x: np.logaddexp(x, 0), 4),
}
NAMES = [*ELEMENTARY, "sigmoid", "power", "hypot"]
SOURCE = (
    f"{IMPORTS}from sddenet.kernels.language.elementary import sigmoid, softplus, tanh\ndef each(x, out):\n"
    + "".join(
        f"    out[{i}] = {name}({'x[0], x[1]' if name in NAMES[-2:] else 'x[0]'})\n" for i, name in enumerate(NAMES)
    )
)


def compiled(x, y=1.0):
    """Every elementary function of x, by name; `power` and `hypot` take y too."""
    start = address(SOURCE, "each", "rows rows", x.dtype.name, WIDTH)
    each = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(start)
    tiles = math.ceil(len(x) / WIDTH)
    rows = np.stack([np.resize(np.asarray(v, x.dtype), (tiles, WIDTH)) for v in (x, y)], axis=1)
    out = np.empty((tiles, len(NAMES), WIDTH), x.dtype)
    for source, target in zip(rows, out, strict=True):
        each(source.ctypes.data, target.ctypes.data)
    return {name: out[:, i].ravel()[: len(x)] for i, name in enumerate(NAMES)}


@functools.cache
def spread(dtype):
    """Arguments of every normal size and both signs, and dense ones where the functions bend."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    sizes = 2 ** rng.uniform(info.minexp, info.maxexp - 0.01, 20_000)
    dense = [rng.uniform(-limit, limit, 20_000) for limit in (2, 20, math.log(info.max))]
    x = np.concatenate([sizes, -sizes, *dense, 1 + rng.uniform(-1e-4, 1e-4, 1000)]).astype(dtype)
    return x, compiled(x)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ELEMENTARY)
def test_relative_error_of_elementary_functions(name, dtype):
    (x, values), (exact, bound), info = spread(dtype), ELEMENTARY[name], np.finfo(dtype)
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.longdouble)).astype(dtype)
    assert_allclose(values[name], expected, rtol=bound * info.eps, atol=info.tiny)


@pytest.mark.parametrize(("dtype", "turns"), [("float32", 1400), ("float64", 700_000)])
def test_sine_and_cosine_keep_their_digits_near_their_zeros(dtype, turns):
    x = (np.unique(np.linspace(0, turns, 20_000).round()) * (np.pi / 2)).astype(dtype)
    values = compiled(x)
    for name in "sin", "cos":
        assert_allclose(values[name], getattr(np, name)(x.astype(float)), rtol=2 * np.finfo(dtype).eps)
    assert values["cos"][0] == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_absolute_error_of_the_gates_sigmoid(dtype):
    x, values = spread(dtype)
    assert_allclose(values["sigmoid"], special.expit(x.astype(float)), rtol=0, atol=2 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_error_of_power_grows_only_with_its_logarithm(dtype):
    x, y = np.random.default_rng(0).uniform([1e-3, -5], [100, 5], (20_000, 2)).astype(dtype).T
    exact = x.astype(np.longdouble) ** y
    assert np.all(abs(compiled(x, y)["power"] / exact - 1) < (2 + 3 * abs(np.log(exact))) * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_power_that_can_be_exact_is(dtype):
    cases = [
        (float(root**degree), whole / degree, float(root**whole))
        for root in range(2, 200)
        for degree, wholes in ((1, range(1, 24)), (2, (1, 3, 5)), (4, (1, 3)), (3, (1,)), (5, (1,)))
        for whole in wholes
        if root ** max(degree, whole) < 2**24
    ]
    cases += [(2.0, k, 2.0**k) for k in range(-120, 120)] + [(-3.0, 3, -27), (0.25, -1.5, 8), (10.0, -3, 1e-3)]
    x, y, exact = np.array(cases, dtype).T
    assert_array_equal(compiled(x, y)["power"], exact)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_power_does_not_depend_on_its_neighbours(dtype):
    x, y = np.random.default_rng(0).uniform(0.1, 9, (2, 64)).astype(dtype)
    among_squares = np.where(np.arange(64) % 2, 2.0, y)
    assert_array_equal(compiled(x, among_squares)["power"][::2], compiled(x, y)["power"][::2])


@pytest.mark.parametrize("dtype", DTYPES)
def test_logarithms_of_whole_powers_are_exact(dtype):
    for name, base, most in ("log2", 2, 120), ("log10", 10, 10):
        powers = np.arange(-most, most + 1)
        x = np.array([float(Fraction(base) ** int(k)) for k in powers], dtype)
        assert_array_equal(compiled(x)[name], powers)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_traced_tanh_reaches_one_and_never_passes_it(dtype):
    x = np.linspace(-25, 25, 20_001).astype(dtype)
    values = compiled(x)["bounded_tanh"]
    assert abs(values).max() == 1
    assert_array_equal(values[abs(x) > 20], np.sign(x[abs(x) > 20]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_hypot_neither_overflows_nor_underflows(dtype):
    x = spread(dtype)[0][:20_000] / 2
    for y in x, x[::-1]:
        assert_allclose(compiled(x, y)["hypot"], np.hypot(x, y), rtol=2 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
def test_special_values_follow_numpy(dtype):
    info = np.finfo(dtype)
    x = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, -2.0, info.max, info.min, 1000.0, -1000.0], dtype)
    values = compiled(x)
    bases, exponents = (v.ravel() for v in np.meshgrid(x[:8], np.array([0, 1, 2, 3, -1, -2, 0.5, np.nan], dtype)))
    usual = ~((np.signbit(bases) & (bases == 0) & (exponents == -1)) | (np.isneginf(bases) & (exponents == 0.5)))
    with np.errstate(all="ignore"):
        for name, (exact, bound) in ELEMENTARY.items():
            assert_allclose(values[name], exact(x), rtol=bound * info.eps, err_msg=name)
        assert_allclose(compiled(bases, exponents)["power"][usual], (bases**exponents)[usual], rtol=4 * info.eps)


@pytest.mark.parametrize(
    ("key_and_counter", "expected"),
    [
        ((0, 0, 0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF,) * 4, (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_known_answers(key_and_counter, expected):
    assert_array_equal(np.ravel(threefry(*np.array(key_and_counter, np.uint32)[:, None])), expected)


def brownian(**members):
    return make(horizon=5.0, steps=5, state_dim=3, diffusion=lambda t, x, u: 1.0, **members)


def test_compiled_noise_is_box_muller_on_the_threefry_of_jax():
    from jax.extend.random import threefry_2x32

    key = Sampler(Model(brownian()), 7, "test", "float64").draws(0, 1).key
    counters = np.indices((37, 8), np.uint32)  # the path, and the pair of normals
    a, b = np.asarray(threefry_2x32(np.array(key, np.uint32), counters))
    radius = np.sqrt(-2 * np.log(((a >> 1) + 0.5) / 2**31))
    angle = np.pi * (((b >> 1) + 0.5) / 2**31 - 0.5)
    normals = np.stack([radius * np.sin(angle), np.where(b & 1, -radius, radius) * np.cos(angle)], axis=-1)
    noise = sd.simulate(brownian(), paths=37, seed=7, device="cpu").noise
    assert_allclose(noise.reshape(37, 15), normals.reshape(37, 16)[:, :15], atol=1e-14)


@pytest.mark.parametrize("dtype", DTYPES)
def test_noise_is_normal_and_independent(dtype):
    paths = 100_000
    noise, other = (
        sd.simulate(brownian(), paths=paths, seed=seed, device="cpu", dtype=dtype)
        .noise.reshape(paths, 15)
        .astype(float)
        for seed in (0, 1)
    )
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-3
    assert stats.binomtest(np.count_nonzero(abs(noise) > 3.5), noise.size, 2 * stats.norm.sf(3.5)).pvalue > 1e-3
    columns = np.hstack([noise, noise**2, other, np.roll(noise, 1, axis=0)])
    assert np.abs(np.corrcoef(columns.T) - np.eye(60)).max() < 5 / math.sqrt(paths)


def random_network(rng):
    options = {"inputs": str(rng.choice(["observed", "state", "noise"])), "plain": bool(rng.integers(2))}
    options["output"] = str(rng.choice(["smooth", "relu"]))
    kind, past = rng.choice([sd.LSTM, sd.GRU, sd.PeepholeLSTM, sd.MLP]), rng.integers(6) / 8
    if kind is not sd.MLP:
        return kind(int(rng.choice([1, 2, rng.integers(3, 40), 230])), warmup=past, **options)
    widths = rng.choice([1, *rng.integers(2, 40, 3), 230], rng.integers(4)).tolist()
    return sd.MLP(widths, past, str(rng.choice(["relu", "tanh", "sigmoid", "identity"])), **options)


@pytest.mark.parametrize("seed", range(40))
def test_random_network_matches_the_reference(seed):
    rng = np.random.default_rng(seed)
    policy = random_policy(Mixed(), random_network(rng), seed)
    assert_matches_reference(Mixed(), policy, paths=int(rng.integers(1, 70)), tolerance=1e-10)


@pytest.fixture(scope="module")
def policy():
    return random_policy(Mixed(), sd.LSTM(7))


def test_paths_do_not_depend_on_threads_or_their_number(policy):
    whole = sd.simulate(Mixed(), policy, paths=2500, device="cpu", threads=1)  # more than a block of histories
    for paths, threads in (2500, 3), (1, 2), (77, 2):
        part = sd.simulate(Mixed(), policy, paths=paths, device="cpu", threads=threads)
        assert_array_equal(part.x, whole.x[:paths])
        assert_array_equal(part.objective, whole.objective[:paths])
    assert len(np.unique(whole.history[:, 0, 0])) == 2500


def test_paths_do_not_depend_on_the_dtype(policy):
    single, double = (sd.simulate(Mixed(), policy, paths=50, device="cpu", dtype=dtype) for dtype in DTYPES)
    assert single.x.dtype == np.float32
    assert_allclose(single.x, double.x, atol=1e-5)


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(
    "noise", [None, lambda rng, paths: rng.laplace(0, 0.2, (paths, 8, 4))], ids=["brownian", "own"]
)
def test_scores_do_not_depend_on_the_launches(policy, paired, noise):
    model = Model(make(Mixed, noise=noise))
    engine = new_engine(model, policy, choose_device("cpu"), "float64", 2100)
    sampler = Sampler(model, 0, "test", "float64", paired=paired)
    whole = engine.scores(sampler, range(2100))
    engine.chunk = 3 * engine.width
    assert_array_equal(engine.scores(sampler, range(2100)), whole)
    assert_array_equal(engine.scores(sampler, range(10, 99)), np.array(whole)[:, 10:99])


def test_a_gradient_depends_on_threads_and_launches_only_by_rounding(policy):
    expected = loss_gradient(Mixed(), policy, 101, threads=1)
    for options in {"threads": 3}, {"threads": 2, "chunk": 32}:
        actual = loss_gradient(Mixed(), policy, 101, **options)
        assert_allclose(actual, expected, rtol=0, atol=1e-13 * np.abs(expected).max())
        assert_array_equal(loss_gradient(Mixed(), policy, 101, **options), actual)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("output", ["smooth", "relu"])
def test_bounds_are_met_exactly(dtype, output):
    """The nearest float32 to each of these bounds lies outside it."""
    low, high = np.array([-0.3, 0.7]), np.array([0.3, np.inf])
    problem = make(Mixed, control_bounds=(low, high))
    policy = random_policy(problem, sd.LSTM(7, output=output))
    policy = policy.with_outputs(gain=1000 * policy.outputs.gain)
    u = sd.simulate(problem, policy, paths=200, device="cpu", dtype=dtype).u.astype(float)
    assert np.all((low <= u) & (u <= high))
    assert_allclose([*u.min(axis=(0, 1)), u[..., 0].max()], [*low, high[0]], rtol=2 * np.finfo(dtype).eps)
