"""A solve, as the runner drives it."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from sddenet.engine.device import Device, dtype_name
from sddenet.methods.fitting import Fit, Fitter
from sddenet.methods.method import Context, Method, Progress, restored, with_saved
from sddenet.model.pde import PDE, Equation
from sddenet.optimisers.base import Optimiser
from sddenet.policies.feedforward import Feedforward
from sddenet.policies.networks import MLP, DeepSet, Network, as_network, network_from
from sddenet.policies.policy import Policy
from sddenet.results import provenance
from sddenet.results.solution import Solution
from sddenet.support import checks, limits

from .audit import Audit, Verdict
from .backward import Backward
from .choosing import chosen_method
from .curvature import curvature_sign
from .deep_bsde import DeepBsde
from .networks import default_network, resolved_network
from .paths import pilot_paths, training_paths, with_rare_paths
from .precision import resolving_dtype
from .scheme import Scheme, SolveState

QUADRATURES = ("trapezoid", "euler")
ASKED = ("method", "rule", "iterations", "batch_size", "learning_rate", "seed", "dtype")
SHOOTING_DEFAULTS = {"iterations": 3000, "batch_size": 128, "learning_rate": 0.01, "seed": 0}
BACKWARD_DEFAULTS = SHOOTING_DEFAULTS | {"iterations": 100, "batch_size": 256}
SHOOTING_PATHS, BACKWARD_PATHS = 1024, 2**14  # of the diffusion: for scaling alone, and to draw points from
FEW_PARTS, FEWEST_ITERATIONS = 4, 20
STRIDE = 100  # iterations between two points of the curve
NOT_FINITE = (
    "the equation is not finite on some fresh paths. "
    "Keep logs, roots and divisions in range with np.maximum, or use more steps."
)


def _checked_quadrature(equation: Equation, method: str, rule: str | None) -> str:
    explicit = method == "deep-bsde" or equation.pde.hamiltonian is not None
    rule = checks.choice("rule", ("euler" if explicit else "trapezoid") if rule is None else rule, QUADRATURES)
    if explicit and rule != "euler":
        raise ValueError("The trapezoid rule is for a backward scheme on a PDE without a `hamiltonian`. Use euler.")
    return rule


def _iterations_for(parts: int) -> int:
    """A point teaches a DeepSet something of each of its parts, so with many it needs fewer."""
    return max(round(BACKWARD_DEFAULTS["iterations"] * min(math.sqrt(FEW_PARTS / parts), 1)), FEWEST_ITERATIONS)


def _saved_network(saved: Solution) -> Network:
    """Format 1 had only the MLP, and left it out of the settings."""
    stored = saved.settings.get("network")
    return network_from(stored) if stored else MLP(**saved.networks[0].network.chosen())


def _raised(policy: Policy, change: float) -> Policy:
    """With `change` added to u, through its bias."""
    weights = policy.flat_weights()
    policy.layout.output_column(weights, policy.layout.one)[0] += change / policy.outputs.scale[0]
    return policy.with_weights(weights)


class Solve(Method[Solution]):
    problem: PDE

    def __init__(self, pde: PDE, network: Any, asked: dict[str, Any], saved: Solution | None = None) -> None:
        """`asked` has each of `ASKED`, with None for the default."""
        self.problem, self.equation, asked = pde, Equation(pde), with_saved(asked, saved)
        kept = saved and _saved_network(saved)
        method = chosen_method(self.equation, asked["method"], isinstance(as_network(network, kept or MLP()), DeepSet))
        self.small = method != "deep-bsde"
        defaults = BACKWARD_DEFAULTS if self.small else SHOOTING_DEFAULTS
        plain = resolved_network(self.equation, as_network(network, kept or default_network(method)))
        if self.small and isinstance(plain, DeepSet):
            defaults = defaults | {"iterations": _iterations_for(len(plain.parts))}
        asked |= {name: value for name, value in defaults.items() if asked[name] is None}
        self.network = plain.sloped() if method == "dbdp2" or plain.family == "composed" else plain
        self.settings = {
            "method": method,
            "iterations": checks.whole("iterations", asked["iterations"], 1, limits.ITERATIONS),
            "batch_size": checks.whole("batch_size", asked["batch_size"], 1, limits.PATHS),
            "learning_rate": checks.number("learning_rate", asked["learning_rate"], 0, strict=True),
            "seed": checks.whole("seed", asked["seed"], 0),
            "rule": _checked_quadrature(self.equation, method, asked["rule"]),
            "dtype": None if asked["dtype"] is None else dtype_name(asked["dtype"]),  # `describe` settles it
            "network": plain.settings(),
        }

    def describe(self, device: Device) -> dict[str, Any]:
        described = provenance.describe_pde(self.equation)
        self.equation.verify()
        self.settings["dtype"] = resolving_dtype(self.equation, self.settings["dtype"], device)
        # A concave value is a convex one on a negative scale.
        ends = pilot_paths(self.equation, device).x[::2, -1] if self.network.convex else None
        self.sign = 1.0 if ends is None else curvature_sign(self.equation, ends)
        return described

    def _new_scheme(self) -> Scheme:
        equation, settings, fitter = self.equation, self.settings, self.fitter
        if settings["method"] == "deep-bsde":
            return DeepBsde(equation, fitter, training_paths(equation, SHOOTING_PATHS, fitter), settings["iterations"])
        paths = training_paths(equation, BACKWARD_PATHS, fitter)
        if settings["method"] != "multistep":  # which follows each path onwards, and so needs them as they come
            paths = with_rare_paths(equation, paths, fitter)
        if equation.widening is not None:
            settings["widening"] = equation.widening.tolist()
        return Backward(equation, settings["method"], settings["rule"], fitter, paths, settings["iterations"])

    def start(self, context: Context, saved: Solution | None) -> None:
        settings, checkpoint, self.clock = self.settings, saved and saved.checkpoint, context.clock
        self.fitter = Fitter(context.device, settings["dtype"], settings["batch_size"], settings["seed"], context.poll)
        self.scheme = self._new_scheme()
        self.starts, first = [0, *itertools.accumulate(self.scheme.lengths)], self.scheme.first_network(self.network)
        self.first = first.with_outputs(scale=self.sign * first.outputs.scale)
        self.current = restored(SolveState, checkpoint) if checkpoint else SolveState(carried=self.scheme.carried)
        self.fit = self._next_fit(self.current, None)
        self.last: tuple[SolveState, Verdict | str] | None = None
        if checkpoint:
            self.fit.stepper.restore(checkpoint["stepper"])
            self.fit.done = checkpoint["done"]

    def _later(self, state: SolveState) -> Policy:
        return self.first.with_weights(state.weights[-1]) if len(state.losses) else self.first

    def _next_fit(self, state: SolveState, earlier: Optimiser | None) -> Fit:
        self.fitter.iteration = self.starts[len(state.losses)]
        return self.scheme.fit(state, self._later(state), self.settings["learning_rate"], earlier)

    def advance(self) -> Progress | None:
        fit, state = self.fit, self.current
        if fit.done < fit.iterations:
            fit.advance(STRIDE - fit.done % STRIDE)
            policy = fit.stepper.policy
            value = float(Feedforward(policy).value(self.equation.start))
            return Progress(*self.status()[:2], self.clock(), value, 0.0, policy)
        policy, loss = fit.finish()
        carried = self.scheme.carried_on(state, policy, self._later(state))
        ended = SolveState((*state.weights, policy.flat_weights()), (*state.losses, loss), carried)
        if len(ended.losses) < len(self.scheme.lengths):
            self.current, self.fit = ended, self._next_fit(ended, fit.stepper.optimiser)
        else:  # a checkpoint keeps the state before this, so an audit that is cut short starts again
            fit.what = "the error estimate"
            self.last = ended, self._audited(ended)
        return None

    def _networks(self, state: SolveState) -> list[Policy]:
        """In order of time."""
        return [self.fit.stepper.policy.with_weights(weights) for weights in state.weights[::-1]]

    def _audited(self, state: SolveState) -> Verdict | str:
        """The verdict, or the reason why there is none."""
        mismatch = math.sqrt(state.losses[0]) if self.settings["method"] == "deep-bsde" else None
        audit = Audit(self.equation, self._networks(state), mismatch, self.fitter)
        try:
            verdict = audit.precise_verdict() if self.settings["method"] == "corrected" else audit.verdict()
        except (ValueError, TypeError) as error:
            if not hasattr(error, "blamed"):
                raise
            return f"the equation must hold between the times of the grid too. {error}"
        return verdict if np.isfinite(verdict).all() else NOT_FINITE

    @property
    def done(self) -> bool:
        return self.last is not None

    def status(self) -> tuple[int, int, str]:
        return self.fit.first + self.fit.done, self.starts[-1], self.fit.what

    def state(self) -> dict[str, Any]:
        return vars(self.current) | {"done": self.fit.done, "stepper": self.fit.stepper.state()}

    def result(self, problem: dict[str, Any]) -> Solution:
        versions, networks = provenance.library_versions(), [self.fit.stepper.policy]
        return Solution(math.nan, networks, np.zeros(0), problem, self.settings, versions, 0.0, self.problem, False)

    def finish(self, outcome: Solution) -> None:
        """The networks go in order of time, without that of the terminal condition."""
        if self.last is None:
            return
        (state, verdict), obstacle = self.last, self.problem.obstacle
        steps, start = self.equation.steps, self.equation.start
        outcome.networks, outcome.residuals = self._networks(state)[:steps], np.sqrt(state.losses[::-1][:steps])
        outcome.value = float(Feedforward(outcome.networks[0]).value(start))
        if isinstance(verdict, str):
            outcome.notes.append(f"The value is unchecked, and has no error estimate: {verdict}")
        else:
            if self.settings["method"] == "corrected":
                first = outcome.networks[0] = _raised(
                    outcome.networks[0], verdict.corrected(outcome.value) - outcome.value
                )
                outcome.value = float(Feedforward(first).value(start))
            outcome.error_estimate = verdict.error_of(outcome.value)
        if obstacle is not None:
            outcome.value = max(outcome.value, float(np.sum(obstacle(0.0, start))))
