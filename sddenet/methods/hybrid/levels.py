"""Mending the critics' levels by simulation. Actors find a critic's errors, so those add up to an optimistic value."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sddenet.evaluation.scoring import trajectories
from sddenet.methods.fitting import Fitter
from sddenet.model.sampling import Sampler
from sddenet.model.step import Rule
from sddenet.policies.critic import Critic, Quadratic
from sddenet.policies.policy import Policy
from sddenet.policies.staged import StagedPolicy

from .simulator import WindowSimulator
from .states import path_count


def levelled(staged: StagedPolicy, policy: Policy | Rule, simulator: WindowSimulator, fitter: Fitter) -> StagedPolicy:
    """Each critic moves by a constant, so that its mean on the policy's paths is their mean objective from there on."""
    assert staged.quadratics is not None
    model, window, paths = simulator.model, simulator.window, path_count(simulator, fitter)
    sampler = Sampler(model, fitter.seed, "levels", "float64", paired=True)
    run, rows = trajectories(model, policy, sampler, paths, fitter.device), simulator.start(sampler, paths)
    quadratics = [Quadratic.from_flat(flat, window.size + 1) for flat in staged.quadratics]
    values, costs = np.zeros((2, model.steps, paths))
    for k, quadratic in enumerate(quadratics):
        fitter.poll()
        critic = Critic(staged.critic.with_weights(staged.critic_weights[k]), quadratic)
        values[k] = critic.value(simulator.for_critic(rows))
        rows, cost, penalty = simulator.step(rows, run.u[:, k], run.noise[:, k], k)
        costs[k] = model.sign * (cost + penalty)
    to_come, shift = simulator.at_horizon(rows), 0.0
    for k in reversed(range(model.steps)):
        to_come = costs[k] + window.fade * to_come
        errors = to_come - values[k]
        shift = float(errors[np.isfinite(errors)].mean())
        quadratics[k] = quadratics[k]._replace(constant=quadratics[k].constant + shift)
    flat = np.stack([quadratic.flat() for quadratic in quadratics])
    return replace(staged, quadratics=flat, start_value=staged.start_value + shift)
