"""`fit`: a problem's parameters from observed paths, by maximum likelihood."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sddenet.engine.cpu import single_threaded_blas
from sddenet.model.problem import Problem
from sddenet.model.traced import Model
from sddenet.results.fit import Fit, Profile
from sddenet.support import checks
from sddenet.support.checks import Array
from sddenet.support.text import listed
from sddenet.tracing.parameters import parameters_in

from . import findings, profiling
from .density import applied
from .dynamics import reads_input, terms_of
from .likelihood import Likelihood
from .profiling import Grid
from .records import observed_transitions
from .scoring import Maximum
from .unknowns import Unknowns

NO_CONTROLS = "No `controls` were given, so the control was taken to be zero."
UNSETTLED = "The search ended short of a maximum. Start from other values, or bound those that run away."


def _by_name(name: str, given: Any, example: str) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"{name} must be a dictionary, such as {example}, not {repr(given)[:60]}.")
    return given or {}


def _require_known_law(model: Model) -> None:
    if model.problem.noise is not None:
        raise ValueError(
            f"{model.name} has its own `noise`, whose law a fit cannot know. To fit it as if that were Brownian, "
            "use a subclass with `noise = None`. To learn the noise itself, see sd.fit_generator."
        )
    if model.common and model.population > 1:
        raise ValueError(
            f"The members of {model.name} share a common noise, so their steps are not independent, as a fit needs. "
            "Fit a version without it to the members' distances from their mean."
        )
    if any(parameters_in(model.motion.values())):
        raise ValueError(
            f"The dynamics of {model.name} read an sd.Random, and a fit needs one value for all paths. "
            "Give that parameter a number."
        )


def _given_grids(unknowns: Unknowns, profile: Mapping[str, Any]) -> list[Grid]:
    grids = []
    for name, given in profile.items():
        values, part = np.unique(checks.real_array(f"The profile of {name}", given)), unknowns.part(name)
        if part.entries.size != 1 or not len(values):
            raise ValueError(
                f"A profile needs a parameter that is one number, and values to try. Check that of {name}."
            )
        grids.append(Grid(part.place.start, values, between=False))
    return grids


def _require_clock(likelihood: Likelihood) -> None:
    """Data that begin at time 0 would put every step of a time-varying problem at the wrong time."""
    model, path = likelihood.model, likelihood.transitions.path
    if likelihood.reads_time and path.start and (rows := path.states.shape[1]) == model.steps + 1:
        raise ValueError(
            f"data has {rows} rows, as if it began at time 0, but {model.name} depends on t and takes the first "
            f"{path.start} for the history before then. Put those in front; or if they are there, drop the last row."
        )


def _require_effects(likelihood: Likelihood, found: Maximum, held: list[int], notes: list[str]) -> None:
    name = likelihood.model.name
    for part in likelihood.unknowns.parts:
        if found.information.diagonal()[part.place].any() or part.place.start in held:
            continue
        if (
            likelihood.moves_other_components(found.point, part.place)
            and len(likelihood.components) < likelihood.model.n
        ):
            raise ValueError(
                f"{part.name} acts only on components of {name} that have no noise of their own, so it has no "
                "likelihood. Give them some, with a deviation that is fitted too."
            )
        remedy = "Pass the `controls` that were applied, or leave it out." if NO_CONTROLS in notes else "Leave it out."
        raise ValueError(
            f"Near {part.name} = {found.point[part.place].squeeze()}, it has no effect on the dynamics of {name} along "
            f"these paths, so it cannot be fitted. {remedy} If it is a threshold, or acts only elsewhere, try values "
            f"with profile={{{part.name!r}: [...]}} or start from another."
        )


def _remarks(likelihood: Likelihood, controls: Any) -> list[str]:
    model, graph, notes = likelihood.model, likelihood.graph(likelihood.unknowns.start), []
    if controls is None and (reads_input(graph, "u") or any(term.signal == "u" for term in terms_of(graph))):
        notes.append(NO_CONTROLS)
    if left := [name for i, name in enumerate(model.state_names) if i not in likelihood.components]:
        notes.append(f"The likelihood leaves out {listed(left)}, for want of noise beside the other components'.")
    if likelihood.noiseless:
        notes.append(f"The likelihood leaves out {likelihood.noiseless:,} transitions at which the noise vanishes.")
    if model.members.sensor_noise is not None:
        notes.append("The data were taken for the true states. Readings with `sensor_noise` would bias the values.")
    return notes


def _reported(
    likelihood: Likelihood, found: Maximum, profiles: dict[int, Profile], bounds: tuple[Array, Array], notes: list[str]
) -> Fit:
    unknowns, point, labels = likelihood.unknowns, found.point, likelihood.unknowns.labels
    covariance, groups = findings.covariance_of(found.information)
    doubts = [] if found.converged else [UNSETTLED]
    for place, profile in profiles.items():
        if not (between := bool(found.information[place, place])):  # it stayed on its grid
            covariance[place], covariance[:, place], groups = 0.0, 0.0, [own for own in groups if place not in own]
        covariance[place, place] += profiling.variance(profile, point[place], between)
        if np.ptp(profile.log_likelihood) == 0 and len(profile.values) > 1:
            covariance[place, place], groups = np.inf, [*groups, np.array([place])]
        elif peaks := profiling.peaks_alike(profile):
            values = listed([f"{peak:g}" for peak in peaks])
            doubts.append(f"For {labels[place]}, {values} fit about as well. Give it `bounds`, or use richer data.")
        elif point[place] >= profile.values[-1] > profile.values[0] and point[place] < bounds[1][place]:
            doubts.append(f"{labels[place]} is the largest that was tried. Try larger values, with `profile`.")
    if pressed := [label for label, *own in zip(labels, point, *bounds, strict=True) if own[0] in own[1:]]:
        notes.append(f"The estimate of {listed(pressed)} is on a bound, where a standard error is only a guide.")
    unidentified = [[labels[place] for place in group] for group in groups]
    doubts += findings.undetermined(unidentified)
    for doubt in doubts:
        warnings.warn(doubt, RuntimeWarning, stacklevel=3)
    residuals = applied(found.gaussian.whitener(), found.gaussian.residuals)
    notes += findings.entangled(covariance, labels)
    notes += findings.misfit(residuals, [likelihood.model.state_names[i] for i in likelihood.components])
    return Fit(
        unknowns.by_name(point), unknowns.by_name(np.sqrt(covariance.diagonal())), found.log_likelihood,
        unknowns.problem_at(point), labels, covariance, residuals, unidentified,
        {labels[place]: profile for place, profile in profiles.items()}, doubts + notes,
    )  # fmt: skip


def fit(
    problem: Problem, data: Any, names: str | Iterable[str], controls: Any = None, *,
    bounds: Mapping[str, Any] | None = None, profile: Mapping[str, Any] | None = None,
) -> Fit:  # fmt: skip
    """The parameters under which the problem's own steps make the observed paths most likely. See docs/data.md.

    data      The states, one row for each step of the grid, history first: (times, n), (paths, times, n), a
              DataFrame, or a list of paths. They may be longer or shorter than the horizon.
    names     The parameters to fit, or entries such as "A[0, 1]". Their values in `problem` are the first guess.
              One that sets the length of a delay is profiled.
    controls  Those that were applied: one for each row, or for each step from time 0 on, or a constant. Default: zero.
    bounds    (low, high) by name.
    profile   By name, the only values to try. The other parameters are fitted at each.
    """
    model, profile = Model(problem), _by_name("profile", profile, "{'delay': [0.1, 0.2, 0.3]}")
    _require_known_law(model)
    asked = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    unknowns = Unknowns(problem, [*asked, *(name for name in profile if name not in asked)])
    limits = unknowns.limits(_by_name("bounds", bounds, "{'sigma': (0, None)}"))
    start, grids = np.clip(unknowns.start, *limits), _given_grids(unknowns, profile)
    transitions = observed_transitions(model, data, controls)
    if transitions.count * model.n <= len(start):
        raise ValueError(
            f"After {model.history_steps + 1} of history, data has too few rows to fit {len(start)} numbers: "
            f"{transitions.count} are left."
        )
    with single_threaded_blas(), np.errstate(all="ignore"):
        likelihood = Likelihood(unknowns, transitions, start)
        start = np.clip(likelihood.start, *limits)
        _require_clock(likelihood)
        likelihood.require_density(start, likelihood.transitions)
        for place in set(range(len(start))) - {grid.place for grid in grids}:
            if grid := profiling.delay_grid(likelihood, start, place, limits[0][place], limits[1][place]):
                grids.append(grid)
        start, profiles = profiling.profiled(likelihood, start, limits, grids) if grids else (start, {})
        found, scored = profiling.refined(likelihood, start, limits, grids)
        if found is None:
            raise ValueError(
                f"The data are impossible under the first guess of {listed(unknowns.labels)}. Try another."
            )
        likelihood.require_density(found.point, scored, at_maximum=True)
        notes = _remarks(likelihood, controls)
        _require_effects(likelihood, found, list(profiles), notes)
        return _reported(likelihood, found, profiles, limits, notes)
