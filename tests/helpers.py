"""Small problems and policies, and comparisons with the NumPy reference."""

import numpy as np
from numpy.testing import assert_allclose

import sddenet as sd
from sddenet.engine import new_engine
from sddenet.engine.device import choose_device
from sddenet.model import reference
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.policies.policy import new_policy
from sddenet.policies.scaling import Standardiser


def make(base=sd.Problem, **members):
    """A problem with these members, whose functions take no `self`. By default it has 4 steps to time 1."""
    grid = {"horizon": 1.0, "steps": 4} if base is sd.Problem else {}
    methods = {name: staticmethod(value) for name, value in members.items() if callable(value)}
    return type("Example", (base,), grid | members | methods)()


class Mixed(sd.Problem):
    """Three states, two controls and four noises, with delays of both and bounds of each kind."""

    horizon, steps = 1.0, 8
    state_dim, control_dim, noise_dim = 3, 2, 4
    control_bounds = ((-0.7, 0.1), (0.3, np.inf))
    penalty = 2.0
    mixing = np.arange(6.0).reshape(3, 2) / 6 - 0.4
    loading = np.cos(np.arange(12.0)).reshape(3, 4) / 4

    def history(self, t, rng, paths):
        return 0.5 * rng.standard_normal((paths, len(t), 3)) + t[:, None]

    def control_history(self, t):
        return [t, 0.2]

    def drift(self, t, x, u):
        return np.tanh(x.lag(0.375)) - x.memory(1.5) + self.mixing @ (u + u.lag(0.25))

    def diffusion(self, t, x, u):
        return self.loading * (1 + t * u[0])

    def running(self, t, x, u):
        return x @ x + u @ u.memory(0.5, 0.25)

    def terminal(self, x):
        return np.sum(x * x.lag(0.125))

    def constraint(self, t, x):
        return x[:2] + t


def random_policy(problem, network, seed=0):
    """An untrained policy in which every weight and every scale matters."""
    rng = np.random.default_rng(seed)
    policy = new_policy(Model(problem), network, True, rng)
    policy.inputs = Standardiser(rng.uniform(-0.2, 0.2, len(policy.inputs)), rng.uniform(0.5, 1, len(policy.inputs)))
    gain, shift = rng.uniform(0.5, 1, (2, policy.control_dim))
    policy = policy.with_outputs(gain=gain, shift=shift)
    return policy.with_weights(policy.flat_weights() + 0.1 * rng.standard_normal(policy.parameter_count))


def loss_gradient(problem, policy, paths, dtype="float64", threads=None, chunk=None):
    """The gradient of the loss, summed over paths, as one flat vector."""
    model = Model(problem)
    engine = new_engine(model, policy, choose_device("cpu", threads), dtype, paths, training=True)
    engine.chunk = chunk or engine.chunk
    return engine.gradient(Sampler(model, 0, "test", dtype), range(paths)).gradient.astype(float)


def as_rule(policy, history, noise):
    """A network's NumPy controller, as a rule for one path of the reference."""
    controller = policy.controller()
    controller.reset(history)
    return lambda t, x, u: controller.step(np.array(x), noise=noise[controller.k - 1])


def assert_matches_reference(problem, policy, paths=3, tolerance=1e-11):
    """The kernel's paths against NumPy's on the same inputs, for a rule or a network."""
    run, model = sd.simulate(problem, policy, paths=paths, device="cpu"), Model(problem)
    for path in sorted({0, paths // 2, paths - 1}):
        history, noise = run.history[path], run.noise[path]
        rule = as_rule(policy, history, noise) if isinstance(policy, sd.Policy) else policy
        expected = reference.rollout(model, rule, history, noise)
        for name, value in zip(("x", "u", "objective", "penalty"), expected, strict=True):
            actual = getattr(run, name)[path]
            assert_allclose(actual, value, rtol=tolerance, atol=tolerance, equal_nan=False, err_msg=name)
    return run
