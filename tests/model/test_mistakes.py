"""A mistake in a problem is refused before anything is compiled, at the user's own line."""

import inspect
import math
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.special
from helpers import make

import sddenet as sd
from sddenet.engine import cache
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model


@pytest.fixture(autouse=True)
def no_compiling(monkeypatch):
    monkeypatch.setattr(cache, "fetch", lambda *args: pytest.fail("a kernel was asked for"))


def branches(t, x, u):
    if x[0] > 0:  # here
        return u
    return -u


def fills_a_plain_array(t, x, u):
    result = np.zeros(2)
    result[0] = x[0]  # here
    return result


def changes_the_state(t, x, u):
    x[0] = 0.0  # here
    return x


def adds_to_the_state(t, x, u):
    x += u  # here
    return x


def updates_an_alias(t, x, u):
    alias = total = np.zeros(2)
    total += x
    return x - 2 * alias  # here


def compares_an_updated_array(t, x, u):
    net = np.empty(2)
    np.multiply(x, 2, out=net)  # here
    return x * (net < -1e9)


def writes_through_asarray(t, x, u):
    y = 2 * x
    np.asarray(y)[0] = 0.0  # here
    return y


def updates_integers(t, x, u):
    total = np.array([0, 0])
    total += x  # here
    return total


def helper(x):
    return math.log(x[0])  # here


def calls_a_helper(t, x, u):
    return helper(x) * x


def forgets_to_return(t, x, u):  # here
    np.exp(x)


def branches_on_time(t, x, u):  # here
    return x if t < 0.5 else x * u


def line_of(function):
    lines, first = inspect.getsourcelines(helper if function is calls_a_helper else function)
    return first + next((i for i, line in enumerate(lines) if "# here" in line), 0)


DRIFTS = [
    (branches, "np.where"),
    (fills_a_plain_array, "np.zeros_like"),
    (changes_the_state, "read-only"),
    (adds_to_the_state, "read-only"),
    (updates_an_alias, "updated in place"),
    (writes_through_asarray, "read-only"),
    (updates_integers, "updated in place"),
    (lambda t, x, u: np.max(x, initial=0) * x, "`max` with initial"),
    (calls_a_helper, "np.exp in place of math.exp"),
    (forgets_to_return, "returned None"),
    (branches_on_time, "different branches"),
    (lambda t, x, u: np.ones(3) * u, r"shape \(3,\).*state_dim = 2"),
    (lambda t, x, u: x[0], r"shape \(\).*state_dim = 2"),
    (lambda t, x, u: x + np.ones(3), "broadcast"),
    (lambda t, x, u: np.ones((2, 3)) @ x, r"shapes \(2, 3\) and \(2,\)"),
    (lambda t, x, u: x[2], "out of bounds"),
    (lambda t, x, u: [x, u], "np.concatenate"),
    (lambda t, x, u: max(x[0], 0) * x, "np.maximum"),
    (lambda t, x, u: np.maximum(np.array([x[0], 1.0]), 0), "np.stack"),
    (lambda t, x, u: np.array([x[0] > 0, x[1] > 0]).cumsum(), "np.stack"),
    (lambda t, x, u: (~np.array([x[0] > 0, x[1] > 0])).cumsum(), "np.stack"),
    (lambda t, x, u: x * np.ma.array([1.0, 2.0], mask=[0, 1]), "filled"),
    (compares_an_updated_array, "updated in place"),
    (lambda t, x, u: np.array([x[0], x[1]], dtype=float), "depends on x or u"),
    (lambda t, x, u: np.sort(x), "`sort` is not supported"),
    (lambda t, x, u: scipy.special.gamma(x), "`gamma` is not supported"),
    (lambda t, x, u: np.exp(x, where=x > 0), "`exp` with where"),
    (lambda t, x, u: x[x > 0], "index or mask"),
    (lambda t, x, u: x.astype(int), "cannot become int"),
    (lambda t, x, u: np.full_like(x, 2.5, dtype=int), "dtype"),
    (lambda t, x, u: ~(x > 0).astype(int), "combine comparisons"),
    (lambda t, x, u: np.interp(x, [1.0, 0.0], [0.0, 1.0]), "increasing"),
    (lambda t, x, u: 1j * x, "real numbers"),
    (lambda t, x, u: x * np.random.default_rng().random(), "random numbers only"),
    (lambda t, x, u: x.lag([0.25, 0.5]), "each component with its own"),
    (lambda t, x, u: x.lag(-0.25), "at least 0"),
    (lambda t, x, u: x.lag(x[0]), "longest="),
    (lambda t, x, u: x.lag(x, longest=1.0), "each component with its own"),
    (lambda t, x, u: x.lag(t, longest=0.5), "above longest"),
    (lambda t, x, u: x.memory(1.0, x[0]), "depends on the state"),
    (lambda t, x, u: x.memory(1 + t), "depends on time"),
    (lambda t, x, u: x.memory(u), "depends on the state"),
    (lambda t, x, u: x.memory(0.0), "infinite"),
    (lambda t, x, u: x.memory(1.0, 0.5, "simpson"), "midpoint, trapezoid"),
    (lambda t, x, u: x.integral(0.5, np.exp), "function of s"),
    (lambda t, x, u: x.integral(np.exp, math.inf), "window"),
    (lambda t, x, u: x.integral(lambda s: 1 / s, 0.5, "trapezoid"), "holds -?inf"),
    (lambda t, x, u: x.weighted(np.ones((2, 3))), "2 columns"),
    (lambda t, x, u: (math.sqrt(t) * x).lag(0.25), "also called with t back to -0.25"),
]


@pytest.mark.parametrize(("drift", "message"), DRIFTS)
def test_a_mistake_is_reported_at_its_line(drift, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        sd.simulate(make(state_dim=2, drift=drift), device="cpu")
    assert str(caught.value).startswith(f"{__file__}, line {line_of(drift)},")


METHODS = [
    ("diffusion", lambda t, x, u: np.ones((2, 3)), "noise_dim"),
    ("diffusion", lambda t, x, u: None, "returned None"),
    ("running", lambda t, x, u: x**2, "np.sum"),
    ("running", lambda x, u: 0.0, "positional argument"),
    ("terminal", lambda x: x, "np.sum"),
    ("constraint", lambda t, x: x >= 0, "margins"),
    ("observe", lambda t, x, u: [x, u], "current control"),
    ("observe", lambda t, x, u: u.lag(0), "current control"),
    ("history", lambda t, rng, paths: np.zeros(3), "must broadcast"),
    ("history", lambda t, rng, paths: [0.0, math.nan], "holds nan"),
    ("history", lambda t, rng, paths: None, "real numbers"),
    ("history", lambda t, rng, paths: rng.random(2), "one history for all paths"),
    ("noise", lambda rng, paths: np.zeros((paths, 2, 4)), r"\(paths, steps, noise_dim\)"),
    ("noise", lambda rng, paths: np.full((paths, 4, 2), np.inf), "holds inf"),
    ("control_history", lambda t: [1.0, 2.0], r"shape \(1,\)"),
]


@pytest.mark.parametrize(("name", "method", "message"), METHODS)
def test_every_method_is_checked(name, method, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        model = Model(make(state_dim=2, penalty=1.0, **{name: method}))
        Sampler(model, 0, "test", "float64").draws(0, 4)
        model.past_controls(1)
    assert str(caught.value).startswith(f"{__file__}, line {line_of(method)},")


def test_a_rule_cannot_read_the_current_control():
    with pytest.raises(ValueError, match=r"test_mistakes.py, line \d+.*current control"):
        sd.evaluate(make(), lambda t, x, u: x - u, device="cpu")


def test_a_value_kept_from_another_call_is_refused():
    class Keeps(sd.Problem):
        horizon, steps = 1.0, 4

        def drift(self, t, x, u):
            self.price = math.exp(t) * x
            return u

        def running(self, t, x, u):
            return self.price * u

    with pytest.raises(ValueError, match="kept from another call"):
        Model(Keeps())


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"difusion": lambda t, x, u: 1.0}, r"test_mistakes.py, line \d+.*`difusion` but not `diffusion`"),
        ({"terminal_cost": lambda x: x}, "but not `terminal`"),
        ({"maximise": True}, "but not `maximize`"),
        ({"control_bound": (0, 1)}, "but not `control_bounds`"),
        ({"noise": 0.3}, "must be a method"),
        ({"drift": None}, "must be a method"),
        ({"horizon": 0}, "horizon must be above 0"),
        ({"horizon": math.nan}, "horizon"),
        ({"steps": 2.5}, "whole number"),
        ({"steps": "4"}, "must be a number"),
        ({"state_dim": 0}, "state_dim must be at least 1"),
        ({"control_dim": -1}, "control_dim"),
        ({"noise_dim": 0}, "noise_dim"),
        ({"maximize": "yes"}, "True or False"),
        ({"history_length": 0.3}, "whole number of steps"),
        ({"control_bounds": (1, 0)}, "no value between"),
        ({"control_bounds": (0, math.nan)}, "no value between"),
        ({"control_bounds": 1.0}, r"\(low, high\)"),
        ({"control_bounds": ([0, 0], 1)}, r"\(low, high\)"),
        ({"control_bounds": [(0, 1), (0, 1)], "control_dim": 2}, "not a pair for each control"),
        ({"penalty": -1}, "at least 0"),
        ({"state_names": ("a", "b")}, "2 names for 1"),
    ],
)
def test_a_bad_member_is_refused(members, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sd.simulate(make(**members), device="cpu")


def test_a_class_or_a_missing_grid_is_refused():
    with pytest.raises(TypeError, match=r"Portfolio\(\)"):
        sd.simulate(sd.problems.Portfolio)
    with pytest.raises(ValueError, match="no `horizon`"):
        sd.simulate(sd.Problem())


@pytest.mark.parametrize(
    "members",
    [
        {"terminal": lambda x: x**2},
        {"drift": lambda t, x, u: u},
        {"drift": lambda t, x, u: u.lag(10.0), "terminal": lambda x: x**2},
        {"drift": lambda t, x, u: 1.0 * (u == 1), "terminal": lambda x: x**2},
        {"drift": lambda t, x, u: u, "constraint": lambda t, x: x, "penalty": 0.0},
    ],
)
def test_training_needs_a_control_that_matters(members):
    with pytest.raises(ValueError, match="No control affects"):
        sd.train(make(**members), device="cpu", progress=False)


@pytest.mark.parametrize(
    "members",
    [
        {"running": lambda t, x, u: u.lag(0.25) ** 2},
        {"diffusion": lambda t, x, u: u, "terminal": lambda x: x.memory(1.0)},
        {"drift": lambda t, x, u: u, "constraint": lambda t, x: [x, 1 - x[0]], "penalty": 1},
        {"running": lambda t, x, u: u[0], "state_dim": 2000, "steps": np.int64(2), "horizon": 3},
        {"running": lambda t, x, u: u @ u, "control_dim": 2, "control_bounds": ([0, None], None)},
        {"running": lambda t, x, u: u, "observe": lambda t, x, u: [x[0], np.zeros_like(u), t]},
        {"running": lambda t, x, u: u, "sigma": 1, "step": 1, "drifts": 1, "noise_std": 1, "_difusion": abs},
    ],
)
def test_a_sound_problem_is_accepted(members):
    Model(make(**members)).require_control()


@dataclass
class Spelling(sd.Problem):
    horizon: float = 1.0
    steps: int = 4
    noise_sd: float = 0.1
    control_lim: float = 2.0

    @property
    def control_bounds(self):
        return -self.control_lim, self.control_lim

    def terminal_wealth(self, x):
        return x + 1

    def diffusion(self, t, x, u):
        return [self.noise_sd * part for part in self.terminal_wealth(x)]


def test_a_near_miss_is_the_users_own_if_they_read_it():
    @dataclass
    class Unread(Spelling):
        maximise: bool = True

    assert Model(Spelling()).high == 2
    with pytest.raises(ValueError, match="`maximise`"):
        Model(Unread())
