"""What a maximum says: standard errors, parameters that the data cannot tell apart, and signs of a wrong model."""

from __future__ import annotations

import math

import numpy as np
from scipy.sparse.csgraph import connected_components

from sddenet.support.checks import Array
from sddenet.support.text import listed

UNDETERMINED = 1e-10  # an eigenvalue of the scaled information, below which only rounding keeps it from zero
INVOLVED = 1e-6  # the square of a parameter's part in such a direction
ENTANGLED = 0.999  # a correlation of two estimates
EVIDENCE = 5.0  # standard errors
SIZES, MEMORY, KURTOSIS = (0.8, 1.25), 0.1, 4.5  # of the residuals, beyond which the standard errors are clearly off


def covariance_of(information: Array) -> tuple[Array, list[Array]]:
    """The information's inverse, with infinite variances in each group that it cannot tell apart; and those groups."""
    scales = np.sqrt(np.where(information.diagonal() > 0, information.diagonal(), 1.0))
    sizes, axes = np.linalg.eigh(information / np.outer(scales, scales))
    known, flat = axes[:, sizes >= UNDETERMINED], axes[:, sizes < UNDETERMINED]
    covariance = known / sizes[sizes >= UNDETERMINED] @ known.T / np.outer(scales, scales)
    shared = abs(flat @ flat.T)
    lost, groups = np.flatnonzero(shared.diagonal() > INVOLVED), connected_components(shared > INVOLVED)[1]
    covariance[lost], covariance[:, lost] = np.nan, np.nan
    covariance[lost, lost] = np.inf
    return covariance, [lost[groups[lost] == group] for group in np.unique(groups[lost])]


def undetermined(groups: list[list[str]]) -> list[str]:
    notes = [
        f"The data cannot tell {listed(group)} apart: other values of them fit just as well. "
        "Fix one, or use data in which they act differently."
        for group in groups
        if len(group) > 1
    ]
    idle = [group[0] for group in groups if len(group) == 1]
    return [*notes, f"The data say nothing of {listed(idle)}, which kept the first guess."] if idle else notes


def entangled(covariance: Array, labels: list[str]) -> list[str]:
    deviations = np.sqrt(covariance.diagonal())
    correlations = np.nan_to_num(np.triu(covariance / np.outer(deviations, deviations), 1))
    i, j = np.unravel_index(abs(correlations).argmax(), correlations.shape)
    if abs(correlations[i, j]) < ENTANGLED:
        return []
    return [
        f"The data can hardly tell {labels[i]} from {labels[j]}: "
        f"their errors have a correlation of {correlations[i, j]:.4f}."
    ]


def misfit(residuals: Array, names: list[str]) -> list[str]:
    """Of standardised residuals, (transitions, components)."""
    error = EVIDENCE / math.sqrt(len(residuals))
    for name, values in zip(names, residuals.T, strict=True):
        size = math.sqrt(np.mean(values**2))
        memory, kurtosis = np.mean(values[1:] * values[:-1]) / size**2, np.mean(values**4) / size**4
        if not SIZES[0] < size < SIZES[1] and abs(size - 1) > error / math.sqrt(2):
            flaw = (
                f"are {size:.3g} times the size of its noise. Fit the diffusion too, and check the units and the step"
            )
        elif abs(memory) > max(MEMORY, error):
            flaw = f"have an autocorrelation of {memory:.2f}. The drift may lack a term, or the readings be noisy"
        elif kurtosis > max(KURTOSIS, 3 + math.sqrt(24) * error):
            flaw = f"have a kurtosis of {kurtosis:.3g}, against a normal law's 3. The noise has heavier tails"
        else:
            continue
        return [f"The model does not fit, so its standard errors are in doubt: the residuals of {name} {flaw}."]
    return []
