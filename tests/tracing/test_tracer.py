"""Traced expressions against real NumPy, and their adjoints against central differences.

Each expression runs on its own as generated source in plain Python, which takes no compiling.
Then many at a time go through the compiled kernel.
"""

import copy
import functools
import math
import numbers
import warnings

import numpy as np
import pytest
from helpers import assert_matches_reference, make, random_policy
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import sddenet as sd
from sddenet.engine.plan import make_plan
from sddenet.kernels.language import primitives
from sddenet.kernels.language.primitives import Rows
from sddenet.model.reference import flat_values
from sddenet.model.step import flattened
from sddenet.model.traced import Model
from sddenet.tracing.array import FUNCTIONS
from sddenet.tracing.emit import IMPORTS, emit
from sddenet.tracing.graph import Graph
from sddenet.tracing.operations import OPERATIONS

A, B = np.cos(np.arange(9.0)).reshape(3, 3) + np.eye(3), np.sin(np.arange(1.0, 7.0)).reshape(3, 2)
V, WIDE = np.array([0.5, -1.0, 2.0]), np.sin(np.arange(18.0) ** 2).reshape(3, 6)
KNOTS, VALUES = [-1.0, 0.0, 0.4, 1.0], [1.0, -1.0, 0.5, 2.0]


def filled_in(t, x, u):
    y = np.zeros_like(x)
    y[0] = x[1] * u[0]
    y[1:] = u
    y[-1] += t
    return y


def matrix_filled_in(t, x, u):
    m = np.zeros_like(x, shape=(3, 2))
    m[:, 0], m[1], m[[0, 2], 1] = x, u, [u[1] ** 2, 4.0]
    m.T[0, 2] *= x[0]
    return m


def updated_in_place(t, x, u):
    y = x.copy()
    alias, before = y, y + 0
    y *= 2
    y -= u[0]
    y **= 2
    y /= 3
    np.add(y, x, out=y)
    return alias, before, x


def accumulated(t, x, u):
    total, vector, first = 0.0, np.zeros(3), x[0]
    for component in u:
        total += component
        vector += component * x
        first *= component
    return total, vector, first, x


def views_follow_their_base(t, x, u):
    m = np.outer(x, u)
    row, flat, flipped, number, picked = m[1], m.ravel(), m.T[::-1], m[1, 0], m[[1]]
    diagonal = np.diag(m)
    m[1] = 3 * u
    row[1:] += x[0]
    flipped[0][0] = 7.0
    return m, row, flat, flipped, number, picked, diagonal


def copies_do_not(t, x, u):
    m = np.outer(x, u)
    copies = m.T.ravel(), m.T.reshape(6), m[::2].reshape(-1), m.flatten(), np.copy(m), np.conj(m), +m, m**1
    copies[0][1] = 5.0
    row, nested = copy.copy(m[0]), np.array([m, m])
    m @= A[:2, :2]
    return m, row, nested, *copies


def split_parts_are_views(t, x, u):
    y = np.append(x, u[0])
    head, tail = np.split(y, 2)
    head[0] = u[1]
    y[3] = t
    return y, head, tail, np.array_split(x, 2)


def overlapping_shift(t, x, u):
    y = x * u[0]
    y[1:] = y[:-1]
    y[1:] += y[:-1]
    y[0], y[2] = y[2], y[0]
    return y


def masked(t, x, u):
    y, flags = x * 2, np.zeros_like(x > 0)
    y[y < 0] = u[0]
    flags[0] = u[1]
    return y, flags, flags + flags


def unpacked(t, x, u):
    (wealth, *others), (rate, share) = x, u
    return wealth * rate, others, [share - part for part in x.tolist()]


def list_array_updated(t, x, u):
    y = np.array([x[0], u[1], 1.0])
    alias = y
    y += x
    y *= 2
    y[1] = u[0]
    return alias


def branch_on_time(t, x, u):
    rate = 0.5 if t < 0.4 else max(t, 0.6)
    return rate * x + (t > 0.4) * u[0] + V[int(2 * t)]


def counts_of_conditions(t, x, u):
    a, b = np.array([x[0] > -9, x[1] > -9, x[2] > 0]), np.array([u[0] < 9, u[1] < 9, x[0] < 0])
    as_numbers = np.stack([a[0]], dtype=float) + np.concatenate([x[:1] < 9], dtype=float)
    return np.sum(a & b), (a | b).sum(), np.cumsum(~~a), np.sum(a * (V > -9)), np.sum([a[0], b[0]]), as_numbers


def einsum_gives_a_view(t, x, u):
    y = A * x
    np.einsum("ii->i", y)[:] = u[0]
    return y


def order_in_memory(t, x, u):
    y = (B * u).T * 2
    flat, other = y.T.ravel(), y.ravel()
    y[0, 1] = x[0]
    kept = y, np.copy(y), y.copy(), np.zeros_like(y) + x, np.asfortranarray(B) * u, y * (B.T.copy() * x)
    return flat, other, [np.ravel(a, order="K") for a in kept], np.reshape(y, 6, order="A")


def cube(x, u):
    return x[:, None, None] * A[:, :, None] * u


def by_type(t, x, u):
    tests = np.isscalar(x[0]), np.isscalar(x), isinstance(x[0] > 0, float), isinstance(u @ u, numbers.Real)
    return x[0] ** 2 if isinstance(x[0], float) else 0.0, 2 * x if isinstance(x, np.ndarray) else x, tests


def by_type_with_a_plain_branch(t, x, u):
    return math.exp(x[0]) if np.isscalar(x[0]) else np.exp(x[0])


with warnings.catch_warnings(action="ignore", category=PendingDeprecationWarning):
    MATRIX = np.matrix(A)


ARITHMETIC = {
    "operators": lambda t, x, u: (x + u[0], 2 - x, -x * V, +x, V / x, x / 3, np.reciprocal(x), np.conj(x)),
    "whole powers": lambda t, x, u: [x**k for k in (0, 1, 2, 3, 7, -1, -2, 17, 3.0, np.int64(4))],
    "powers": lambda t, x, u: (abs(x) ** 0.7, 2**x, abs(u[0]) ** x, x ** np.arange(3), np.float_power(abs(x), 1 + t)),
    "exponentials": lambda t, x, u: (np.exp(x), np.expm1(x), np.exp2(x), np.sinh(x), np.cosh(x), np.tanh(x)),
    "logarithms": lambda t, x, u: [f(np.fabs(x)) for f in (np.log, np.log1p, np.log2, np.log10, np.sqrt, np.square)],
    "trigonometry": lambda t, x, u: [f(x / 2) for f in (np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan)],
    "scipy": lambda t, x, u: [f(x) for f in (special.erf, special.erfc, special.ndtr, special.expit, special.expm1)],
    "pairs": lambda t, x, u: (np.hypot(x, u[0]), np.logaddexp(x, 0), np.logaddexp(V, x), np.polyval([1, u[0], 3], x)),
    "steps": lambda t, x, u: [f(3 * x) for f in (np.sign, np.floor, np.ceil, np.rint)] + [np.round(x, 1)],
    "extremes": lambda t, x, u: (np.maximum(x, 0), np.minimum(0.2, x), np.maximum(x, u[0]), np.heaviside(x, 0.5)),
    "clip": lambda t, x, u: (np.clip(x, -0.3, V), x.clip(0), x.clip(max=0.1), np.clip(0.1, None, x)),
}
LOGIC = {
    "comparisons": lambda t, x, u: (x > 0, x >= u[0], x > V, x <= 0.2, x == x[0], x != x[1], (x > 0) * x),
    "combined": lambda t, x, u: ((x > 0) & (x < 1), (x > 1) | (u[0] > 0), ~(x > 0), (x > 0) ^ (V > 0)),
    "boolean sums": lambda t, x, u: ((x > 0) + (x > -1), (x > 0) * 1 + (x > -1), np.sum(x > -1), sum(x > -1)),
    "boolean types": lambda t, x, u: (np.min(x > -9) + np.max(x > -9), (x > -1) @ (x < 1), np.diff(x > 0)),
    "boolean results": lambda t, x, u: (np.where(x, True, False) + (x > -9), np.einsum("i,i", x > -9, x < 9)),
    "logit": lambda t, x, u: special.logit(abs(x) / 2),
    "any and all": lambda t, x, u: ((x > 1).any(), np.all(x > -1), np.any(np.outer(x, u) > 0, axis=1)),
    "where": lambda t, x, u: (np.where(x > 0, x, u[0]), np.where(V > 0, 1, x), np.where(t < 0.4, u, -1.0)),
    "select": lambda t, x, u: np.select([x < -0.5, x < 0.5], [x**2, V], u[0]),
    "interp": lambda t, x, u: (np.interp(x, KNOTS, VALUES), np.interp(u[0], KNOTS, VALUES, left=-5, right=5)),
    "time": lambda t, x, u: (math.exp(-t) * x, np.interp(t, KNOTS, VALUES) * u, (A + t * A.T) @ x, x @ (B * t), t),
}
PRODUCTS = {
    "matmul": lambda t, x, u: (A @ x, x @ A, B @ u, x @ B, x @ x, V @ x, x @ V, x @ A @ x, x[None] @ B),
    "traced matrices": lambda t, x, u: (np.outer(x, u) @ u, x @ np.diag(x) @ B, A @ np.outer(x, u) @ np.diag(u)),
    "fixed matrices": lambda t, x, u: (WIDE.T @ np.outer(x, u), np.outer(u, x) @ (WIDE * t), A @ (A * x) @ WIDE),
    "dot": lambda t, x, u: (np.dot(A, x), x.dot(B), np.dot(2.0, x), np.inner(x, A), np.vdot(x, x), np.dot([1, 2], u)),
    "solve": lambda t, x, u: np.linalg.solve(A + t * np.eye(3), x),
    "einsum": lambda t, x, u: (np.einsum("i,ij,j", x, B, u), np.einsum("ij,j->ji", B, u), np.einsum("ii", A * x)),
    "sums": lambda t, x, u: (x.sum(), np.sum(B * u, 0), (B * u).mean(axis=-1, keepdims=True), sum(x), x[3:].sum()),
    "moments": lambda t, x, u: (x.var(), np.std(B * u, axis=0, ddof=1), np.average(x, weights=V), np.trace(A * x)),
    "max and min": lambda t, x, u: (x.max(), np.min(x), np.amax(B * u, axis=1), np.amin(B * u, 0, keepdims=True)),
    "products": lambda t, x, u: (x.prod(), np.prod(B * u, axis=0), x[:0].prod()),
    "running": lambda t, x, u: (x.cumsum(), np.cumsum(B * u, axis=0), np.diff(x), np.diff(B * u, 2, axis=0)),
    "norms": lambda t, x, u: [np.linalg.norm(x, p) for p in (None, 1, 2, 3, np.inf)] + [np.linalg.norm(B * u, axis=1)],
}
ARRANGING = {
    "indexing": lambda t, x, u: (x[-1], x[1:], x[::-1], x[[0, 0, 2]], x[V > 0], x[:, None] * u, (A * x)[1:, ::2].T),
    "shapes": lambda t, x, u: (np.reshape(B * u, (2, 3), order="F"), np.transpose(B * u), np.swapaxes(A * x, 0, 1)),
    "axes": lambda t, x, u: (np.moveaxis(np.expand_dims(B * u, 0), 2, 0), np.squeeze(np.atleast_2d(x)), np.ravel(u)),
    "repeats": lambda t, x, u: (np.tile(u, 2), np.repeat(x, [1, 0, 2]), np.broadcast_to(u, (2, 2))),
    "moves": lambda t, x, u: (np.flip(x), np.roll(x, 1), np.take(x, [2, 1]), np.delete(x, 1), np.atleast_1d(u[0])),
    "diagonals": lambda t, x, u: (np.diag(x), np.diag(u, 1), np.diag(A * x), np.diagflat(u), np.diagonal(A * x, 1)),
    "three axes": lambda t, x, u: [f(cube(x, u)) for f in (np.trace, np.linalg.trace, np.linalg.diagonal)],
    "several": lambda t, x, u: (np.atleast_1d(x[0], 2.0), np.atleast_2d(x, u), np.inner(u[0], B), np.trace(A * x, 1)),
    "np.matrix": lambda t, x, u: (MATRIX * x[:, None], x * MATRIX, x[0] * MATRIX, x * np.ma.array(V)),
    "triangles": lambda t, x, u: (np.triu(A * x), np.tril(A * x, -1)),
    "joins": lambda t, x, u: (np.concatenate([x, [t], u]), np.stack([x, V], axis=1), np.hstack([1.0, u, x[0]])),
    "pieces in place": lambda t, x, u: (
        np.tanh(np.r_[(y := np.exp(x)), y, u + 1]) + np.r_[x * x, y + x, -u],
        y[1:] * u,
    ),
    "stacks": lambda t, x, u: (np.vstack([A, x]), np.column_stack([x, B]), np.stack([u[0], 2.0]), np.r_[x, 1.0, u]),
    "blocks": lambda t, x, u: np.block([[np.diag(u), np.zeros((2, 1))], [x[0], 1.0, t]]),
    "likes": lambda t, x, u: (np.ones_like(x) + x, np.full_like(u, x[0]), np.empty_like(x).shape, len(u) * u),
    "sizes": lambda t, x, u: (np.shape(x), np.size(u), np.ndim(x), x.size, x.ndim),
}
HABITS = {
    "arrays of components": lambda t, x, u: (np.array([x[1], -x[0] + u[0], 1.0]), np.array([[x[0], 0], [t, u[1]]]) @ u),
    "functions of them": lambda t, x, u: (np.exp(np.array([x[0], u[1]])), B @ np.array([u[1], 2.0]), np.diag([*u, 1])),
    "functions of lists": lambda t, x, u: (np.sum([x[0], u[1]]), np.mean([x, V], axis=0), np.linalg.norm([x[0], u[0]])),
    "asarray": lambda t, x, u: (np.asarray(x) * x, np.clip(np.asarray(x)[0], 0, 1), np.array([x, 2 * x]).T),
    "lists as operands": lambda t, x, u: (u * [x[0], 2], np.maximum(u, [x[0], 0]), np.array([x[0] > 0, x[1]])),
} | {
    function.__name__: function
    for function in (
        filled_in, matrix_filled_in, updated_in_place, accumulated, views_follow_their_base, copies_do_not,
        split_parts_are_views, overlapping_shift, masked, unpacked, list_array_updated, branch_on_time,
        counts_of_conditions, einsum_gives_a_view, order_in_memory, by_type, by_type_with_a_plain_branch,
    )
}  # fmt: skip
CASES = ARITHMETIC | LOGIC | PRODUCTS | ARRANGING | HABITS


def graph_of(expression):
    model = Model(make(state_dim=3, control_dim=2, steps=2))
    return Graph([model.trace(expression, flattened)], "The expression")


def plain_product(out, a, a_row, a_col, b, rows, depth, keep):
    for i in range(rows):
        out[i] = (out[i] if keep else 0.0) + sum(a[i * a_row + k * a_col] * b[k] for k in range(depth))


def interpreted(expression):
    """A function (k, point, seed) -> (values, gradient) that runs the generated source. A point is x, then u."""
    graph = graph_of(expression)
    code = emit(graph, lambda node: 3 if node.op == "input" else 0)
    namespace = {}
    exec(IMPORTS + code.function("traced").removeprefix("@inline"), namespace)
    namespace["product"] = plain_product
    fixed = np.concatenate([[], *(part[0] for part in code.fixed)])
    indices = np.concatenate([[], *code.indices]).astype(int)

    def run(k, point, seed):
        vars(primitives.thread).update(y=0, height=1, barrier=lambda: None)
        table = np.concatenate([[], *(part[min(k, len(part) - 1)] for part in code.table)])
        values, gradient = np.full(graph.size, np.nan), np.zeros(5)
        for out, backward in (values, False), (seed, True):
            buffers = point, gradient, out, np.full(code.work, np.nan), table, fixed, indices
            with np.errstate(all="ignore"):
                namespace["traced"](*map(Rows, buffers), None, None, 0, backward, False, 0)
        return values, gradient

    return run


def check(expression, rng, points=2):
    run = interpreted(expression)
    for k, point in enumerate(rng.uniform(-1.5, 1.5, (2 * points, 5))):

        def real(p, t=k % 2 / 2):
            with np.errstate(all="ignore"):
                return flat_values(expression(t, p[:3].copy(), p[3:].copy()))

        seed = rng.standard_normal(len(real(point)))
        values, gradient = run(k % 2, point, seed)
        assert_allclose(values, real(point), rtol=1e-12, atol=1e-13, equal_nan=False)
        slopes = [seed @ (real(point + step) - real(point - step)) / 2e-6 for step in 1e-6 * np.eye(5)]
        assert_allclose(gradient, slopes, rtol=1e-6, atol=1e-8 * (1 + np.abs(values).sum()), equal_nan=False)


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("name", CASES)
def test_expression_matches_numpy(name):
    check(CASES[name], np.random.default_rng(0))


def test_the_cases_use_every_supported_function(monkeypatch):
    used = set()

    def noting(name, function):
        return functools.wraps(function)(lambda *args, **options: used.add(name) or function(*args, **options))

    for name, function in list(FUNCTIONS.items()):
        monkeypatch.setitem(FUNCTIONS, name, noting(name, function))
    for case in CASES.values():
        used.update(node.op for node in graph_of(case).nodes)
    assert {*FUNCTIONS, *OPERATIONS} - used == set()


def positive(a):
    return 0.5 + a * a


DOMAINS = {
    "sqrt": [positive],
    "log": [positive],
    "log2": [positive],
    "log10": [positive],
    "log1p": [positive],
    "power": [positive, np.tanh],
    "divide": [np.positive, positive],
    "where": [lambda a: a > 0, np.positive, np.positive],
} | {name: [lambda a: 0.9 * np.tanh(a)] for name in ("arcsin", "arccos", "tan", "exp", "expm1")}
MOVES = [
    lambda a: a[::-1],
    lambda a: A @ a / 2,
    lambda a: a[1] + np.zeros(3),
    lambda a: np.concatenate([a[1:], [a.mean()]]),
    lambda a: a - a.max(),
    lambda a: np.outer(a, V) @ np.tanh(a),
]


def applied(name, args):
    return (getattr(np, name, None) or getattr(special, name))(*args)


def random_expression(rng, names):
    """Applies the rules `names` in turn, each to earlier values, which are often shared."""
    arities = [len(OPERATIONS[name].adjoints) for name in names]
    picks = [rng.integers(4 + i, size=arity) for i, arity in enumerate(arities)]
    moves = rng.integers(2 * len(MOVES), size=len(names))

    def expression(t, x, u):
        values = [x, B @ u, V * (t - 0.3), x * u[1]]
        for name, pick, move in zip(names, picks, moves, strict=True):
            domains = DOMAINS.get(name, [np.positive] * len(pick))
            # The offsets keep rounding from deciding a tie.
            value = 1.0 * applied(name, [domains[j](values[i] + 0.0137 * (1 + j)) for j, i in enumerate(pick)])
            values.append(MOVES[move](value) if move < len(MOVES) else value)
        return values[4:]

    return expression


@pytest.mark.parametrize("seed", range(40))
def test_random_expression_matches_numpy(seed):
    rng = np.random.default_rng(seed)
    check(random_expression(rng, rng.choice(list(OPERATIONS), 12)), rng, points=1)


def updated(operation):
    def statement(a, b, p, q):
        operation(a, b, p)
        return a, p

    return statement


# Each takes two vectors and two vectors of conditions, and gives one of each. On quarters, all are exact.
STATEMENTS = [
    lambda a, b, p, q: (a + b, a >= b),
    lambda a, b, p, q: (a[::-1], p[::-1]),
    lambda a, b, p, q: (a.reshape(3, 1).T[0], p + q),
    lambda a, b, p, q: (a.copy(), p * q),
    lambda a, b, p, q: (np.where(p, a, b), a == b),
    lambda a, b, p, q: (a * p - q, p ^ q),
    lambda a, b, p, q: (a + np.sum(np.array([p[0], q[1], p[2]]) & np.array([q[0], q[1], True])), ~p),
    lambda a, b, p, q: (1.0 * np.cumsum(p), p | q.any()),
    lambda a, b, p, q: (np.floor(np.clip(a, -9, 9) ** 2.0), abs(a) ** 0.5 >= 1.5),
    lambda a, b, p, q: (np.ceil(np.log2(1 + abs(a))), np.mean(np.tile(p, 49)) * np.ones(3) >= 1),
    lambda a, b, p, q: (2.0 ** np.rint(np.clip(a, -2, 6)), np.log10(10.0 ** np.sum(p)) * np.ones(3) == 3),
    lambda a, b, p, q: (np.einsum("ii->i", np.outer(np.sign(a), b)), np.hypot(3 * a, 4 * a) == abs(5 * a)),
    lambda a, b, p, q: (np.maximum(a, b), np.stack([p[0] + q[0], p.all(), p @ q])),
    updated(lambda a, b, p: np.subtract(a, b, out=a)),
    updated(lambda a, b, p: np.logical_xor(p, a < b, out=p)),
    updated(lambda a, b, p: a.__setitem__(slice(1, None), b[:2])),
    updated(lambda a, b, p: a.__setitem__(p, b[0])),
    updated(lambda a, b, p: p.__setitem__(0, a[1])),
]


def random_program(rng):
    """Its statements share arrays, make views of them, and change them in place."""
    lines = [(STATEMENTS[rng.integers(len(STATEMENTS))], rng.integers(2 + i, size=4)) for i in range(14)]

    def program(t, x, u):
        vectors, conditions = [x.copy(), x * u[0] + t], [x >= u[1], x != 1]
        for statement, (i, j, k, m) in lines:
            vector, condition = statement(vectors[i], vectors[j], conditions[k], conditions[m])
            vectors.append(vector)
            conditions.append(condition)
        return vectors, conditions

    return program


@pytest.mark.parametrize("seed", range(40))
def test_random_program_matches_numpy_at_exact_points(seed):
    rng = np.random.default_rng(seed)
    program = random_program(rng)
    run = interpreted(program)
    for point in rng.integers(-4, 9, (4, 5)) / 2:
        expected = flat_values(program(0.5, point[:3], point[3:]))
        assert_array_equal(run(1, point, 0 * expected)[0], expected)


@pytest.mark.parametrize("seed", range(20))
def test_a_random_program_is_never_refused(seed):
    rng = np.random.default_rng(seed)
    start = rng.choice([0.0, 1.0, 0.1, 1e6, 1e-9], 3)
    for program in random_program(rng), random_expression(rng, rng.choice(list(OPERATIONS), 12)):
        Model(make(state_dim=3, control_dim=2, history=lambda t, rng, paths: start, observe=watching(program)))


def watching(expression):
    return lambda t, x, u: expression(t, x, u.lag(0.25))


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("name", CASES)
def test_a_supported_expression_is_never_refused(name):
    moving = {"drift": lambda t, x, u: B @ u, "diffusion": lambda t, x, u: 0.5}
    Model(make(state_dim=3, control_dim=2, observe=watching(CASES[name]), **moving))


INFINITE_TABLES = [
    ([-np.inf, 0, 1, np.inf], [0, 0, 1, 1]),
    ([-np.inf, 0, 1, np.inf], [5, 0, 1, 7]),
    ([-3, 0, 1, 2], [-np.inf, 0, np.inf, np.inf]),
]
EDGES = {
    "interp": (lambda x: [np.interp(x, *table) for table in INFINITE_TABLES], [-2.0, 0.0, 1.5]),
    "logaddexp": (lambda x: (np.logaddexp(x, x), np.logaddexp(x, x[::-1])), [-np.inf, 1.0, np.inf]),
    "hypot": (lambda x: (np.hypot(x, x), np.hypot(x, np.inf), np.hypot(x, 0)), [1e200, 1e-200, np.nan]),
    "round": (lambda x: np.round(x, -5) == [3e5, 7e5, 0], [312345.0, 654321.0, 5e4]),
    "mean": (lambda x: [np.mean(np.arange(10) < 3 * x[0]) <= 0.3, np.tile(x, 49).mean() == 1], [1.0, 1.0, 1.0]),
}


@pytest.mark.parametrize("name", EDGES)
def test_edges_match_numpy(name):
    function, x = EDGES[name]
    with np.errstate(all="ignore"):
        expected = flat_values(function(np.array(x)))
    values, _ = interpreted(lambda t, x, u: function(x))(0, np.array([*x, 0, 0]), np.zeros(len(expected)))
    assert_allclose(values, expected, rtol=1e-15)


def carrying(expressions):
    """A problem whose first three states follow the control, and whose others add up the expressions."""
    size = len(flat_values([expression(0.0, V / 4, V[:2]) for expression in expressions]))

    def parts(value):
        return [p for v in value for p in parts(v)] if isinstance(value, list | tuple) else [np.ravel(value)]

    return make(
        steps=2,
        state_dim=3 + size,
        control_dim=2,
        control_bounds=(-1.0, 1.0),
        history=lambda t, rng, paths: rng.uniform(0.3, 1.3, (paths, 1, 3 + size)) * (-1) ** np.arange(3 + size),
        drift=lambda t, x, u: np.concatenate([B @ u / 10, *parts([f(t, x[:3], u) for f in expressions])]),
        terminal=lambda x: x @ np.cos(np.arange(3 + size)),
        observe=lambda t, x, u: x[:3],
    )


def every_rule(t, x, u):
    inputs, values = [x, B @ u, x * u[1] + t], []
    for name, rule in OPERATIONS.items():
        domains = DOMAINS.get(name, [np.positive] * len(rule.adjoints))
        values.append(applied(name, [domain(value) for domain, value in zip(domains, inputs, strict=False)]))
    return np.concatenate(values)


ARRAY_KERNELS = [CASES[name] for name in ("traced matrices", "max and min", "interp", "time", "overlapping_shift")]


@pytest.mark.parametrize("expressions", [[every_rule], ARRAY_KERNELS], ids=["rules", "arrays"])
def test_compiled_expressions_match_numpy(expressions):
    problem = carrying(expressions)
    policy = random_policy(problem, sd.MLP((), 0.0))
    assert_matches_reference(problem, policy, paths=9)
    assert sd.gradcheck(problem, policy, paths=5, device="cpu").error < 1e-6


def test_many_products_compile():
    problem = carrying([lambda t, x, u: functools.reduce(lambda y, _: (A / 2) @ y, range(35), x)])
    assert_matches_reference(problem, lambda t, x, u: 0.5)


GUARDED = [
    lambda t, x, u: np.where(x > 0, np.log(x), 0.0),
    lambda t, x, u: np.where(x > 0, np.sqrt(x) * u[0], x),
    lambda t, x, u: np.where(x > 0, x**0.3, 1.0),
    lambda t, x, u: np.where(x < 9, x, u[0] / (x - x)),
    lambda t, x, u: np.where(x < 9, x, np.exp(1e4 * x * x) * np.arcsin(9 + x)),
    lambda t, x, u: np.where(x < 9, x, np.outer(np.log(x - 9), u) @ (u * np.inf) + A @ np.sqrt(x - 9)),
    lambda t, x, u: np.where(x < 9, x, np.interp(np.log(x - 9), KNOTS, VALUES) + np.max(np.log(x - 9))),
    lambda t, x, u: np.where(t > 0, x / t, u[0]),
    lambda t, x, u: np.cumsum(np.stack([x[0], np.log(x[1] - 9)]))[0] * V,
    lambda t, x, u: np.sqrt(np.maximum(x, 0)) + np.maximum(x, 0) ** 0.5 + np.linalg.norm(0 * u),
]


@pytest.mark.parametrize("index", range(len(GUARDED)))
def test_an_unused_value_never_poisons_a_gradient(index):
    check(GUARDED[index], np.random.default_rng(index))


def test_an_unused_value_never_poisons_a_compiled_gradient():
    with np.errstate(all="ignore"):
        problem = carrying([GUARDED[0], GUARDED[5]])
    assert sd.gradcheck(problem, random_policy(problem, sd.MLP((), 0.0)), device="cpu").error < 1e-6


@pytest.mark.parametrize(
    ("n", "noises", "diffusion"),
    [
        (2, 3, lambda t, x, u: [[x[0], 0.0, t], [1.0, u[0], x[1]]]),
        (2, 2, lambda t, x, u: x * u),
        (2, 2, lambda t, x, u: 0.3),
        (2, 1, lambda t, x, u: [x[1], 0.5]),
        (1, 3, lambda t, x, u: V * x),
    ],
)
def test_diffusion_may_be_a_matrix_a_diagonal_or_a_number(n, noises, diffusion):
    problem = make(steps=1, state_dim=n, noise_dim=noises, diffusion=diffusion)
    x, noise = V[:n], np.array([0.3, -0.2, 0.7])[:noises]
    sigma = np.array(diffusion(0.0, x, np.array([2.0])))
    shock = sigma.reshape(n, noises) @ noise if sigma.size == n * noises else sigma * noise
    run = sd.simulate(problem, 2.0, history=x, noise=noise[None, None], device="cpu")
    assert_allclose(run.x[0, 1], x + shock, rtol=1e-14)


def sources(problem):
    model = Model(problem)
    return [function.body for function in make_plan(model, lambda t, x, u: 0.0, "float32").functions.values()]


def test_the_source_does_not_grow_with_the_dimension():
    small, large = (sources(sd.problems.LinearQuadratic(dim=dim, steps=4)) for dim in (10, 100))
    assert [source.count("\n") for source in small] == [source.count("\n") for source in large]


def test_parameters_stay_out_of_the_source():
    changed = sd.problems.Consumption(horizon=3.0, steps=30, delay=0.5, gamma=0.5, mu=math.cos, a=0.0, sigma=1.0)
    assert sources(changed) == sources(sd.problems.Consumption())
