"""Small problems that between them use every kernel feature, for comparing a CUDA build with the CPU's."""

from dataclasses import dataclass

import numpy as np
from composed_cases import Crowd, Curved, Woven
from operator_cases import Market
from scipy.special import erf

import sddenet as sd
from sddenet.engine import new_engine
from sddenet.engine.device import Device
from sddenet.methods.direct.smoothing import Smoother, Softness
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.model.variants import variant
from sddenet.policies.networks import Convex, DeepONet, DeepSet, FourierOperator, SlopedMLP
from sddenet.policies.policy import new_policy
from sddenet.tracing.graph import Graph, Node
from sddenet.tracing.outputs import EXTRA, StepOutputs, sensor_noise
from sddenet.tracing.slopes import as_traced
from sddenet.tracing.terms import STATE

CPU = Device("cpu", "cpu", 1)
SIMULATED = Device("cuda", "simulated", 1, simulated=True)
MIX = np.array([[0.3, -0.2, 0.1], [0.2, 0.1, -0.4], [-0.1, 0.3, 0.2]])


@dataclass
class Everything(sd.Problem):
    history_length = 0.2
    horizon: float = 0.3
    steps: int = 3
    state_dim = 3
    control_dim = 2
    noise_dim = 2
    control_bounds = ((0.0, -1.0), (np.inf, 1.0))
    penalty = 3.0

    def history(self, t, rng, paths):
        return rng.normal(size=(paths, len(t), 3))

    def control_history(self, t):
        return [0.5 - t, t]

    def drift(self, t, x, u):
        past = x.lag(0.2) + x.memory(0.5, 0.2) - x.memory(2.0) + x.integral(np.cos, 0.2) + x.weighted([MIX, t * MIX.T])
        return MIX @ x + 0.3 * past + np.append(u + u.lag(0.1) + u.memory(1.0, 0.2), u[0] * u[1])

    def diffusion(self, t, x, u):
        return 0.3 * np.outer(np.tanh(x), u) + 0.1

    def running(self, t, x, u):
        return np.sum(x[1:] * x[:-1]) + np.max(x) * erf(u[1]) + np.interp(x[0], [-1, 0, 2], [1, 0, 3]) + u[0] ** 1.5

    def terminal(self, x):
        return x @ x + np.sin(np.sum(np.outer(x, x.lag(0.1)) @ x))

    def constraint(self, t, x):
        return x[:2]


class OwnNoise(Everything):
    def noise(self, rng, paths):
        return 0.1 * rng.poisson(1.0, (paths, self.steps, 2))

    def observe(self, t, x, u):
        return [x[0] * x[1], u.lag(0.1)]


class Sloped(OwnNoise):
    """Its two controls are a network's output and that output's slope in the one observation."""

    def observe(self, t, x, u):
        return x[0] * x[1]


class SlopedPair(sd.Problem):
    """Likewise, with two observations that may change places."""

    horizon, steps, state_dim, control_dim = 0.2, 2, 2, 3

    def history(self, t, rng, paths):
        return rng.normal(size=(paths, 1, 2))

    def drift(self, t, x, u):
        return u[1:]

    def diffusion(self, t, x, u):
        return 0.3

    def running(self, t, x, u):
        return (u[0] - x @ x) ** 2


class Jumpy(OwnNoise):
    def running(self, t, x, u):
        return np.where((x[0] > u[0]) | (x[1] < 0), x[2], 2.0) + np.floor(x[1]) + np.sign(u[1])


class Moving(Everything):
    def drift(self, t, x, u):
        lags = x.lag(0.13) + x.lag(x[0] ** 2, 0.2) + np.sin(x).lag(0.1 + 0.1 * u[1], 0.2) + u.lag(0.7 * t)[0]
        return lags + np.tanh(x).memory(2.0) + (x * u[0]).memory(0.5, 0.15) + np.cos(x).weighted([MIX, t * MIX])

    def terminal(self, x):
        return x @ np.exp(x).lag(x[1] ** 2, 0.3)


class Resampled(Everything):
    """Its draws take every kind of instruction."""

    def history(self, t, rng, paths):
        return np.cumprod(MIX[rng.integers(3, size=(paths, len(t)))] + 1, axis=1) @ MIX

    def noise(self, rng, paths):
        shape = paths, self.steps, 2
        return 0.1 * rng.choice([-1, 0.5, 2], shape, p=[0.5, 0.3, 0.2]) * np.exp(rng.normal(size=shape))


class Called(Everything):
    """NumPy has to draw for it."""

    def history(self, t, rng, paths):
        return rng.gamma(2.0, 0.3, (paths, len(t), 3))

    def noise(self, rng, paths):
        return rng.gamma(2.0, 0.1, (paths, self.steps, 2))


class Applying(Everything):
    """`outcome` gives its step every optional output, and lets only one step's weights learn."""


def with_step_outputs(model):
    """The control that is applied and the cost depend on two extra rows, and the state is seen through noise."""
    x, z = as_traced(Node("term", model.n, (), STATE)), as_traced(Node("term", 2, (), EXTRA))
    applied = as_traced(Node("input", model.m, (), "u")) * np.tanh(x[0]) + z[1]
    outputs, extra = StepOutputs.of(model.step), np.stack([z[0] * np.cos(applied[0]), x[0] * z[1]])
    step = outputs._replace(cost=(as_traced(outputs.cost) * z[0]).node, applied=applied.node, extra=extra.node)
    observe = Graph([(x + 0.1 * as_traced(sensor_noise(model.n))).node, z.node])
    changed = variant(model, observe=observe, extra_start=np.array([1.0, 0.5]))
    changed.step = step.graph()
    return changed


CASES = {
    "family": (Curved, sd.GRU(2), sd.Entropic(0.1)),
    "operator": (Curved, Woven(), None),
    "population": (Crowd, sd.LSTM(2), None),
    "pooled": (Crowd, Woven(pools=True), None),
    "deeponet": (Market, DeepONet((3,), channels=2, basis=3, branch=2), None),
    "fourier": (Market, FourierOperator((3,), channels=2, modes=3), None),
    "convex": (Sloped, Convex(2).sloped(), None),
    "deepset": (Crowd, DeepSet((3, 2), features=2), None),
    "symmetric value": (SlopedPair, DeepSet((3, 2), features=2, parts=[0, 1]).sloped(), None),
    "resampled": (Resampled, sd.GRU(2), None),
    "called": (Called, sd.GRU(2), None),
    "applied": (Applying, sd.GRU(3), None),
    "moving": (Moving, sd.GRU(2), None),
    "jumps": (Jumpy, sd.LSTM(3), None),
    "lstm": (Everything, sd.LSTM(3), None),
    "plain lstm": (Everything, sd.LSTM(5, inputs="state", plain=True, output="relu"), sd.CVaR(0.5)),
    "gru": (OwnNoise, sd.GRU(3), sd.Entropic(0.1)),
    "peephole": (Everything, sd.PeepholeLSTM(3, inputs="noise"), None),
    "groupsort": (Everything, sd.MLP((4, 2), activation="groupsort"), None),
    "sloped": (Sloped, SlopedMLP((5, 3), 0.0, "tanh"), None),
    "mlp": (Everything, sd.MLP((9, 3), window=0.2, activation="tanh"), sd.MeanVariance(0.1)),
}


def built(problem, network):
    """The model, and a policy with random weights."""
    model, rng = Model(problem), np.random.default_rng(1)
    if isinstance(problem, Applying):
        model = with_step_outputs(model)
        model.learned = range(1, 2)
    if (smoother := Smoother(model)).jumps:
        ones = np.ones(sum(node.size for node in smoother.jumps))
        model = smoother.smoothed(model, Softness(ones, ones, ones, np.array([0.5, 2.0]), feedback=False))
    policy = new_policy(model, network, True, rng)
    if not policy.network.plain:
        policy = policy.with_weights(
            policy.flat_weights() + 0.5 * rng.normal(size=policy.parameter_count) / policy.parameter_count**0.5
        )
    return model, policy


def outcome(problem, network, risk, device, paths, dtype="float64"):
    """The gradient, and the sums of the paths' objectives and penalties."""
    model, policy = built(problem, network)
    engine = new_engine(model, policy, device, dtype, paths, training=True)
    if risk:
        level = engine.set_risk(risk.kind, risk.slope, 1.0)
        level[1:] = 0.1
    gradient, totals = engine.gradient(Sampler(model, 0, "parity", dtype, paired=True, traced=True), range(paths))
    return engine.to_host(gradient), engine.to_host(totals)


def mismatch(problem, network, risk, device, paths, dtype="float64"):
    """The worst relative difference from the CPU; NaN counts as infinite."""
    ours, theirs = (outcome(problem, network, risk, where, paths, dtype) for where in (device, CPU))
    assert np.linalg.norm(theirs[0]) > 0
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(ours, theirs, strict=True)]
    return float(np.max(np.nan_to_num(errors, nan=np.inf)))


def many_mismatch(case, device, paths):
    """The same for the scores of several candidates in one launch."""
    problem, network, _ = CASES[case]
    model, policy = built(problem(), network)
    weights = policy.flat_weights() * np.array([[1.0], [0.5], [-0.7]])
    sampler = Sampler(model, 0, "parity", "float64", paired=True)
    ours = new_engine(model, policy, device, "float64", 3 * paths).scores_of_many(weights, sampler, paths, 0).objective
    each = (new_engine(model, policy.with_weights(row), CPU, "float64", paths) for row in weights)
    theirs = np.array([engine.scores(sampler, range(ours.shape[1])).objective for engine in each])
    return float(np.nan_to_num(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs), nan=np.inf))


def product_mismatch(device):
    """The same for the optimiser's products, with each factor transposed in turn."""
    engine = new_engine(*built(Everything(), sd.GRU(2)), device, "float64", 2, training=True)
    a, b = (engine.xp.asarray(np.random.default_rng(0).normal(size=shape)) for shape in ((3, 5), (5, 4)))
    wanted = engine.to_host(a) @ engine.to_host(b)
    found = [engine.product(*pair) for pair in ((a, b), (a.T.copy().T, b), (a, b.T.copy().T))]
    return float(np.nan_to_num(np.max([abs(engine.to_host(one) - wanted) for one in found]), nan=np.inf))


def sensitivity_mismatch(device, paths):
    """The same for the adjoints of a problem's parameters."""
    problem = sd.problems.Consumption(horizon=0.3, steps=3, delay=0.1)
    ours, theirs = (
        sd.sensitivities(problem, 1.0, "sigma", paths=paths, device=where)["sigma"].mean for where in (device, "cpu")
    )
    return float(np.nan_to_num(abs(ours / theirs - 1), nan=np.inf))
