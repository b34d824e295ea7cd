"""`gradcheck`: the gradient that training would follow, against central differences."""

from __future__ import annotations

from typing import Any

import numpy as np

from sddenet.engine.device import choose_device
from sddenet.evaluation.gradients import GradientCheck, check_gradient
from sddenet.evaluation.scoring import cover
from sddenet.kernels.rollout import controls
from sddenet.model.problem import Problem
from sddenet.model.risk import Risk, as_risk
from sddenet.model.sampling import generator, has_random_history
from sddenet.model.traced import Model
from sddenet.policies.networks import LSTM, Network
from sddenet.policies.policy import Policy, new_policy
from sddenet.support import checks

from .calibration import initialise_scaling
from .constant import best_constant
from .direct.smoothing import Smoother
from .pilot import Pilot


def _untrained(model: Model, network: Network, seed: int, risk: Risk | None, rng: np.random.Generator) -> Policy:
    """A policy near the one that training starts from."""
    policy = new_policy(model, network, has_random_history(model), rng)
    if network.plain:  # on raw inputs, full-size weights can saturate gates, kill a ReLU output or blow paths up
        policy = policy.with_weights(0.1 * policy.flat_weights())
        policy = policy.with_outputs(shift=1.0 * (policy.outputs.maps == controls.RELU))
    else:
        pilot = Pilot(model, seed, risk)
        policy = initialise_scaling(pilot, policy, *best_constant(pilot))
    # An output layer of zeros would hide the layers before it, and zero biases put ReLUs on their kinks.
    return policy.with_weights(policy.flat_weights() + 0.02 * rng.standard_normal(policy.parameter_count))


def gradcheck(
    problem: Problem, policy: Any = None, *, paths: int | None = None, seed: int = 0,
    risk: Risk | str | None = None, device: str = "auto", threads: int | None = None,
) -> GradientCheck:  # fmt: skip
    """Compare the adjoint with central differences in float64, for each weight matrix."""
    model, chosen, risk = Model(problem), choose_device(device, threads), as_risk(risk)
    Smoother(model).require_control()
    paths = checks.whole("paths", 32 if paths is None else paths, 1, 2**20)
    seed = checks.whole("seed", seed, 0)
    rng = generator(seed, "gradcheck")
    policy = LSTM() if policy is None else getattr(policy, "policy", policy)
    if isinstance(policy, Network):
        cover(model, policy)
        policy = _untrained(model, policy, seed, risk, rng)
    elif not isinstance(policy, Policy):
        raise TypeError(f"gradcheck needs a network, such as sd.LSTM(), or a trained policy, not {policy!r}.")
    return check_gradient(model, policy, paths, seed, risk, chosen, rng)
