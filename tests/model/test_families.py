"""Random parameters, against the same problem with each path's values fixed."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnxruntime
import pytest
from composed_cases import Curved, Woven, random_policy
from scipy import stats

import sddenet as sd
from sddenet.engine.device import Device
from sddenet.evaluation.gradients import check_gradient
from sddenet.model.traced import Model
from sddenet.support.errors import OutOfRangeWarning

NETS = pytest.mark.parametrize("network", [sd.LSTM(3), Woven()], ids=str)


@NETS
@pytest.mark.filterwarnings("ignore::sddenet.support.errors.OutOfRangeWarning")
def test_each_path_is_the_member_with_its_values(network):
    policy = random_policy(Curved(), network)
    paths = sd.simulate(Curved(), policy, paths=40)
    for i in 0, 17, 39:
        member = Curved(**{name: values[i] for name, values in paths.parameters.items()})
        alone = sd.simulate(member, policy, history=paths.history[i : i + 1], noise=paths.noise[i : i + 1])
        np.testing.assert_allclose(alone.u[0], paths.u[i], rtol=1e-10)
        assert alone.objective[0] == pytest.approx(paths.objective[i], rel=1e-10)
    assert np.std(paths.history[:, -1, 0] - paths.parameters["start"]) == pytest.approx(0.1, rel=0.4)


@NETS
def test_the_gradient_is_right(network):
    policy, device = random_policy(Curved(), network), Device("cpu", "", 2)
    assert check_gradient(Model(Curved()), policy, 40, 0, None, device, np.random.default_rng(0)).error < 1e-7


def test_a_hidden_parameter_reaches_no_first_control():
    policy, history = random_policy(Curved(), sd.LSTM(3)), np.ones((1, 2, 1))
    fixed = {"target": np.zeros(5), "start": 0.0}
    assert np.ptp(sd.simulate(Curved(**fixed), policy, history=history, paths=9).u[:, 0]) == 0
    assert np.ptp(sd.simulate(Curved(start=0.0), policy, history=history, paths=9).u[:, 0]) > 0


@NETS
def test_a_deployed_policy_is_told_the_known_ones(network, tmp_path):
    policy = random_policy(Curved(), network)
    paths, controller = sd.simulate(Curved(), policy, paths=4), policy.controller(paths=4)
    known = {name: paths.parameters[name] for name in ("start", "target")}
    controller.reset(paths.history, parameters=known)
    facts = policy.export(tmp_path / "p.onnx")
    session, memory = onnxruntime.InferenceSession(tmp_path / "p.onnx"), np.zeros((4, facts["memory_size"]))
    told = {name: value.reshape(4, -1) for name, value in known.items()}
    for k, x in enumerate(np.hstack([paths.history[:, :-1], paths.x[:, :-1]]).swapaxes(0, 1), -1):
        u, memory = session.run(None, {"x": x.copy(), "memory": memory, **told})
        if k >= 0:
            np.testing.assert_allclose(u, paths.u[:, k], rtol=1e-9)
            np.testing.assert_allclose(controller.step(x), paths.u[:, k], rtol=1e-9)
    with pytest.raises(ValueError, match="reads start, target"):
        controller.reset(paths.history)


@dataclass
class Aim(sd.Problem):
    """The cost is level + scale * (u - goal + noise), squared or not."""

    horizon: float = 1.0
    steps: int = 1
    goal: Any = sd.Random(stats.uniform(0, 2))
    scale: Any = 1.0

    def __post_init__(self):
        if self.goal < -5:
            raise ValueError("too low")
        self.twice = 2 * self.goal

    def drift(self, t, x, u):
        return u

    def diffusion(self, t, x, u):
        return self.scale

    def terminal(self, x):
        return 3 * np.sin(self.twice) + (1 + self.goal) * x[0]


@pytest.mark.parametrize(
    ("risk", "premium"),
    [
        (sd.CVaR(0.9), 2 * stats.norm.pdf(stats.norm.ppf(0.9)) / 0.1),
        (sd.Entropic(0.3), 0.15 * 13 / 3),
        (sd.MeanVariance(0.5), 0.5 * 13 / 3),
    ],
    ids=str,
)
def test_risk_is_conditional_on_what_is_known(risk, premium):
    level = 3 * (1 - math.cos(4)) / 4
    known = sd.evaluate(Aim(), 0.0, risk=risk)
    hidden = sd.evaluate(Aim(goal=sd.Random(stats.uniform(0, 2), known=False)), 0.0, risk=risk)
    assert known.mean == pytest.approx(level + premium, abs=3.5 * known.stderr)
    assert hidden.mean > known.mean + 10 * known.stderr


class Hitting(Aim):
    def terminal(self, x):
        return 10 * self.goal + (x[0] - np.sin(self.twice)) ** 2


@pytest.mark.slow
def test_training_under_a_conditional_risk_serves_every_member(tmp_path):
    """Pooled, the tail would hold only the highest goals, and the others would learn nothing."""
    result = sd.train(Hitting(scale=0.3), risk="cvar:0.9", out=tmp_path / "a.h5")
    policy = sd.load(tmp_path / "a.h5").policy
    for goal in 0.1, 0.7, 1.4, 1.9:
        assert sd.simulate(Hitting(goal=goal), policy, paths=1).u.item() == pytest.approx(math.sin(2 * goal), abs=0.04)
    assert "Random(uniform(0, 2))" in result.problem["parameters"]["goal"]
    with pytest.raises(ValueError, match="goal was"):
        sd.train(Hitting(goal=sd.Random(stats.uniform(0, 3)), scale=0.3), out=tmp_path / "a.h5", resume=True)


def test_a_policy_says_when_a_member_is_outside_its_range():
    policy = random_policy(Aim(), sd.MLP((2,)))
    with warnings.catch_warnings(action="error"):
        for goal in 0, 2.0, sd.Random(stats.uniform(0.5, 1.5)):
            sd.evaluate(Aim(goal=goal), policy, paths=4)
    for goal in 2.1, sd.Random(stats.uniform(-1, 2)):
        with pytest.warns(OutOfRangeWarning, match="`goal` .* trained on") as caught:
            sd.evaluate(Aim(goal=goal), policy, paths=4)
        assert caught[0].filename == __file__
    with pytest.warns(OutOfRangeWarning):
        policy.controller().reset(0.0, parameters={"goal": -1})


@dataclass
class Drawing(sd.Problem):
    rate: Any = sd.Random(stats.uniform(1, 9))
    how: Any = None
    horizon, steps = 1.0, 40

    def noise(self, rng, paths):
        return self.how(self.rate, rng, (paths, self.steps))


@pytest.mark.parametrize(
    "how",
    [
        lambda rate, rng, shape: rng.poisson(rate, shape),
        lambda rate, rng, shape: rng.normal(rate, 1.0, shape),
        lambda rate, rng, shape: (rate + rng.normal(size=shape[::-1])).T,
        lambda rate, rng, shape: math.fabs(rate) + rng.normal(size=shape),
    ],
    ids=["poisson", "normal", "transposed", "one by one"],
)
def test_noise_is_drawn_with_each_paths_own_value(how):
    paths = sd.simulate(Drawing(how=how), paths=200)
    assert np.std(paths.noise.mean(axis=(1, 2)) - paths.parameters["rate"]) < 0.45


@pytest.mark.parametrize(
    ("law", "shape", "mean"),
    [
        (stats.norm([1, 2, 3], 0.1), (3,), [1, 2, 3]),
        (stats.multivariate_normal([1, 2], 0.01), (2,), [1, 2]),
        (stats.randint(1, 3), (), 1.5),
        (lambda rng, paths: rng.choice([1, 3], (paths, 2, 2)), (2, 2), 2),
    ],
)
def test_laws(law, shape, mean):
    drawn = sd.simulate(Drawing(sd.Random(law), lambda rate, rng, size: rng.normal(size=size))).parameters["rate"]
    assert drawn.shape == (1024, *shape)
    np.testing.assert_allclose(drawn.mean(axis=0), mean, atol=0.12)


@pytest.mark.parametrize(
    "term",
    [
        lambda x, u, rate: x.memory(rate),
        lambda x, u, rate: np.sin(x).memory(3 * rate - 2, 0.45, "trapezoid") + u.memory(rate),
        lambda x, u, rate: x.integral(lambda s: np.cos(rate * s), 0.35) + u.weighted([rate, 1.0, rate**2]),
    ],
    ids=["endless", "window", "kernel"],
)
def test_a_decay_or_a_kernel_may_vary(term):
    class Remembering(Aim):
        history_length = 1.0

        def history(self, t, rng, paths):
            return np.cos(3 * t)

        def drift(self, t, x, u):
            return term(x, u, self.goal) / 5 - x

    paths = sd.simulate(Remembering(steps=10, goal=sd.Random(stats.uniform(0.4, 1.6))), 1.0, paths=3)
    for i, goal in enumerate(paths.parameters["goal"]):
        alone = sd.simulate(Remembering(steps=10, goal=goal), 1.0, noise=paths.noise[i : i + 1])
        np.testing.assert_allclose(paths.x[i], alone.x[0], atol=1e-8)


def test_a_delay_may_vary():
    class Late(Aim):
        def drift(self, t, x, u):
            return u.lag(self.goal)

    paths = sd.simulate(Late(horizon=4.0, steps=40, scale=0.0), 1.0, paths=20)
    np.testing.assert_allclose(paths.x[:, -1, 0], 4 - paths.parameters["goal"])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("portfolio", {"lam": 0.3, "beta": 0.2, "mu1": 0.1, "mu2": 0.2, "r": 0.05, "sigma": 0.4}),
        ("consumption", {"lam": 0.1, "beta": 0.1, "a": 0.2, "gamma": 0.7, "mu": 0.1, "sigma": 0.5, "eta": 1.0}),
        ("lq", {"lam": 0.1, "A1": 0.5, "A3": 2.0, "B": 1.0, "sigma": 1.0, "Q": 0.1, "R": 0.1, "G": 0.1}),
    ],
)
@pytest.mark.slow
def test_the_built_in_problems_parameters_can_vary(name, changes):
    kind = sd.problems.BUILT_IN[name]
    narrow = {key: sd.Random(stats.uniform(value, 1e-9 * value)) for key, value in changes.items()}
    fixed, varied = (sd.evaluate(kind(**values), 0.1, paths=64).mean for values in (changes, narrow))
    assert varied == pytest.approx(fixed, rel=1e-6)


class Exponential(Aim):
    def running(self, t, x, u):
        return math.exp(-self.goal * t)


class Branching(Aim):
    def running(self, t, x, u):
        return 1.0 if self.goal > 1 else 0.0


class Fading(Aim):
    def running(self, t, x, u):
        return x.memory(1.0, self.goal)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: Model(Exponential()), r"line \d+, in running: a parameter that varies.*Use np.exp"),
        (lambda: Model(Branching()), r"line \d+, in running: .*Use np.where"),
        (lambda: Model(Fading()), r"line \d+, in running: the window .*varies"),
        (lambda: Model(Aim(steps=sd.Random(stats.randint(1, 5)))), "Aim.steps cannot vary"),
        (lambda: Model(Aim(goal=2 * sd.Random(stats.uniform()))), "an attribute of its own"),
        (lambda: sd.Random(stats.norm), "frozen SciPy"),
        (lambda: sd.Random([1, 2]), "frozen SciPy"),
        (lambda: sd.Random(lambda rng, paths: rng.normal()), "one for each path"),
        (lambda: sd.Random(lambda rng, paths: np.full(paths, np.nan)), "holds nan"),
        (lambda: sd.simulate(Aim(goal=sd.Random(lambda rng, paths: rng.random(50)))), "`paths` as the first axis"),
        (lambda: sd.evaluate(Aim(goal=sd.Random(stats.norm(-1, 1))), 0, paths=10**6), "not for goal = -5"),
        (lambda: sd.evaluate(replace(Curved(), start=Curved().gain), random_policy(Curved(), sd.GRU(2))), "hides"),
        (lambda: sd.evaluate(Curved(target=np.ones(5), start=[1, 2]), random_policy(Curved(), sd.GRU(2))), "shape"),
    ],
)
def test_mistakes_are_explained(act, message):
    with pytest.raises((TypeError, ValueError), match=message):
        act()
