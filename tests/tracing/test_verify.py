"""A method whose graph differs from its result on real arrays is refused at the line, and a sound one never is."""

import functools
import inspect

import numpy as np
import pytest
from helpers import make

import sddenet as sd
from sddenet.model.pde import Equation
from sddenet.model.traced import Model
from sddenet.tracing.verify import verify_on

ILL = np.array([[1.0, 1.0], [1.0, 1.0 + 1e-9]])


def asks_for_the_exact_type(x):
    total = x[0] + x[1]
    if type(total) is np.float64:  # here
        return total + 1
    return total


def fills_in_integers(x):
    rates = np.where(x > 0, 1, 2)
    rates[0] = 0.5  # here
    return rates @ x


def follows_asarray(x):
    y = 2 * x
    same = np.asarray(y)
    y[0] = 7.0  # here
    return same[0]


def updates_a_single_number(x):
    total = alias = np.zeros_like(x[0])
    total += x[1]  # here
    return alias + 0


def through_a_helper(x):
    return 2 * fills_in_integers(x)


def only_far_from_the_start(x):
    rates = np.where(x > 0, 1, 1)
    rates[0] = 1 + 0.5 * (x[0] > 1.5)  # here
    return rates[0]


def line_of(function):
    lines, first = inspect.getsourcelines(fills_in_integers if function is through_a_helper else function)
    return first + next(i for i, line in enumerate(lines) if "# here" in line)


def moving(**members):
    motion = {"history": lambda t, rng, paths: [1.0, 2.0], "drift": lambda t, x, u: 1 + u * np.ones(2)}
    return make(state_dim=2, penalty=1.0, control_bounds=(0, 1), **motion | members)


WRONG = [asks_for_the_exact_type, fills_in_integers, follows_asarray, updates_a_single_number, through_a_helper]


@pytest.mark.parametrize("function", [*WRONG, only_far_from_the_start])
def test_a_mismatch_is_refused_at_its_line(function):
    with pytest.raises(ValueError, match="on real arrays") as caught:
        Model(moving(running=lambda t, x, u: function(x)))
    assert str(caught.value).startswith(f"{__file__}, line {line_of(function)},")


METHODS = {
    "drift": lambda t, x, u: x * follows_asarray(x),
    "diffusion": lambda t, x, u: follows_asarray(x),
    "terminal": follows_asarray,
    "constraint": lambda t, x: -follows_asarray(x),
    "observe": lambda t, x, u: follows_asarray(x.lag(0.5)),
}


@pytest.mark.parametrize("name", METHODS)
def test_every_method_is_verified(name):
    with pytest.raises(ValueError, match="on real arrays"):
        Model(moving(**{name: METHODS[name]}))


def test_a_rule_and_a_plain_function_are_verified():
    with pytest.raises(ValueError, match="on real arrays"):
        Model(moving()).rule(lambda t, x, u: follows_asarray(x))
    with pytest.raises(ValueError, match=f"line {line_of(follows_asarray)},"):
        verify_on(follows_asarray, lambda x, y: y * follows_asarray(x), [np.ones(2), np.array(3.0)])


SOUND = [
    lambda x: np.floor(np.linalg.solve(3 * np.eye(2) / 7, 3 * x / 7)),
    lambda x: np.all(np.linalg.solve(ILL, ILL @ x) >= x),
    lambda x: np.linalg.solve(ILL, ILL @ x) - x,
    lambda x: x**3 >= x**3.0,
    lambda x: np.sqrt(x**7 - x**7.0),
    lambda x: 1 / (x**5 - x**5.0),
    lambda x: np.sum(np.tile(x / 10, 100)) - 10 * np.sum(x),
    lambda x: np.sum(np.tile(x / 10, 100)) == 10 * np.sum(x),
    lambda x: np.sin(np.sum(np.tile(x / 3, 99) + 1e15)),
    lambda x: np.var(x + 1e12) + np.std(np.tile(x[0], 49)),
    lambda x: (np.log(-1 - x * x), x / 0, np.exp(1e4 + x) * 0),
    lambda x: x.astype(np.float32) / 3 - x / 3,
    lambda x: np.sum((x > 0) * np.float32(0.1)) - 0.2,
    lambda x: abs(x**5 - x**5.0) > 0,
    lambda x: np.maximum(x, [x[:1], 0.0]),  # only recording arrays take such a list
]


@pytest.mark.parametrize("start", [0.0, 0.1, 1.0, 7.0, 1e6, 1e-12, 1e200])
@pytest.mark.parametrize("index", range(len(SOUND)))
def test_rounding_is_never_refused(index, start):
    Model(moving(history=lambda t, rng, paths: [start, 3 * start], observe=lambda t, x, u: SOUND[index](x)))


PDE_METHODS = {
    "drift": lambda self, t, x: x * follows_asarray(x),
    "diffusion": lambda self, t, x: follows_asarray(x),
    "terminal": lambda self, x: follows_asarray(x),
    "driver": lambda self, t, x, y, z: follows_asarray(z) * (t > 0.7),
    "obstacle": lambda self, t, x: follows_asarray(x) * (t == 0.5),
    "hamiltonian": lambda self, t, x, u, gradient, hessian: follows_asarray(hessian[0]) * (t == 0),
}


@pytest.mark.parametrize("name", PDE_METHODS)
def test_every_method_of_a_pde_is_verified(name):
    members = {"horizon": 1.0, "steps": 4, "dim": 2, "terminal": lambda self, x: x @ x, name: PDE_METHODS[name]}
    with pytest.raises(ValueError, match=f"line {line_of(follows_asarray)},.*on real arrays"):
        sd.solve(type("Wrong", (sd.PDE,), members)(), iterations=1, device="cpu", threads=1)


@pytest.mark.parametrize("name", sd.problems.PDES)
def test_the_built_in_pdes_pass(name):
    Equation(sd.problems.PDES[name]()).verify()


def test_a_method_that_never_names_the_time_is_not_called_at_every_step():
    calls = []
    Model(make(steps=500, drift=lambda t, x, u: calls.append(0) or u - x.lag(0.1)))
    assert len(calls) < 20


@pytest.mark.parametrize(
    "drift",
    [
        lambda t, x, u: (lambda: t * (0.75 - t))(),
        lambda t, x, u: sum(t * (0.75 - t) for _ in range(1)),
        lambda t, x, u: eval("t * (0.75 - t)"),
        lambda *args: args[0] * (0.75 - args[0]),
        functools.partial(lambda end, t, x, u: t * (end - t), 0.75),
    ],
)
def test_the_time_is_followed_however_it_is_read(drift):
    """The drift is the same at the first and the last step."""
    run = sd.simulate(make(drift=drift), 0.0, paths=1, device="cpu")
    assert run.x[0, -1, 0] == pytest.approx(0.25 * 2 * 0.125)
