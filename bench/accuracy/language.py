"""Default training on problems that need the wider language, against their known answers."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

import sddenet as sd
from bench.accuracy.hard import tuning
from bench.harness import report

PRECISION, MOST_STEPS = 5e-4, 2**26  # of a score, and the steps over all paths that it may take
TITLE = "The wider language, with default settings"
METHOD = (
    "Gaps are percentages behind the answer. Each policy is scored on enough fresh paths for an error of 0.05%, or on "
    "2^26 steps in all. Met counts seeds. Seconds is the median wall time of sd.train, its test included, and "
    "longest the worst; the first seed compiles what the cache lacks."
)


class Store(sd.Problem):
    """A gas store that starts empty. The state is the price and the stock."""

    horizon, steps, state_dim, noise_dim, maximize = 40.0, 40, 2, 1, True

    def history(self, t: Any, rng: Any, paths: int) -> Any:
        return np.array([3.0, 0.0])

    def control_bounds(self, t: float, x: Any, u: Any) -> Any:
        return np.maximum(-0.2, -x[1]), np.minimum(0.2, 1 - x[1])

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return [0.15 * (3 - x[0]), u[0]]

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return [0.3, 0]

    def running(self, t: float, x: Any, u: Any) -> Any:
        return -x[0] * u[0] - 0.05 * abs(u[0])


class Execution(tuning.Execution):
    """Never short, and flat at the end."""

    constraint = penalty = None

    def control_bounds(self, t: float, x: Any, u: Any) -> Any:
        everything = x[0] * self.steps / self.horizon
        return np.where(t > 0.925, everything, 0.0), everything


class Bermudan(sd.Problem):
    """A call on the larger of two independent assets, which may be exercised at nine dates."""

    horizon, steps, state_dim, maximize = 3.0, 9, 2, True
    discount, control_set = 0.05, sd.Choice([0, 1])

    def history(self, t: Any, rng: Any, paths: int) -> Any:
        return 100.0

    def transition(self, t: float, x: Any, u: Any, noise: Any) -> Any:
        return x * np.exp((0.05 - 0.1 - 0.2**2 / 2) * self.horizon / self.steps + 0.2 * noise)

    def stop(self, t: float, x: Any, u: Any) -> Any:
        return u[0] == 1

    def terminal(self, x: Any) -> Any:
        return np.maximum(np.max(x) - 100, 0)


class Ticket(sd.Problem):
    """Track a random walk, with a fixed fee for each trade. The controls are whether to trade, and how much."""

    horizon, steps, control_set = 20.0, 20, (sd.Choice([0, 1]), sd.Interval(-10, 10))

    def transition(self, t: float, x: Any, u: Any, noise: Any) -> Any:
        return x + u[0] * u[1] + noise

    def running(self, t: float, x: Any, u: Any) -> Any:
        return (x[0] + u[0] * u[1]) ** 2 + 4 * u[0]


class Pension(sd.Problem):
    """Draw 4.5% a year for twenty years, with ruin on at most one path in a hundred."""

    horizon, steps, maximize, control_bounds = 20.0, 20, True, (0.0, 1.0)
    drawn, chance = 0.045, 0.01

    def history(self, t: Any, rng: Any, paths: int) -> Any:
        return 1.0

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return x * (0.01 + 0.05 * u) - self.drawn

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return 0.16 * x * u

    def stop(self, t: float, x: Any, u: Any) -> Any:
        return x[0] <= 0

    def constraint(self, t: float, x: Any) -> Any:
        return x

    def terminal(self, x: Any) -> Any:
        return np.log1p(np.maximum(x[0], 0))


class LeastRuin(Pension):
    drawn, maximize, chance, constraint = 0.06, False, None, None

    def terminal(self, x: Any) -> Any:
        return x[0] <= 0


class SensedStick(tuning.Stick):
    sensor_noise = 0.005

    def observe(self, t: float, x: Any, u: Any) -> Any:
        return x[0]


class EndlessStick(tuning.Stick):
    stationary = True


class LostSales(sd.Problem):
    """Poisson demand, of which what is not in stock is lost. An order can be sold two periods later."""

    horizon, steps, stationary, control_bounds = 60.0, 60, True, (0.0, np.inf)

    def noise(self, rng: Any, paths: int) -> Any:
        return rng.poisson(5.0, (paths, self.steps, 1))

    def transition(self, t: float, x: Any, u: Any, noise: Any) -> Any:
        """The state is what the last period left, or if it is negative, what it lost."""
        return np.maximum(x, 0) + u.lag(2) - noise

    def running(self, t: float, x: Any, u: Any) -> Any:
        return np.maximum(x, -9 * x)


class Century(sd.Problem):
    """Merton's consumption, for ever. The state is log wealth, and the controls the risky and the consumed share."""

    horizon, steps, control_dim, maximize, control_bounds = 100.0, 100, 2, True, ([0, 1e-3], [2, 1])
    stationary, discount = True, 0.1

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return 0.02 + 0.04 * u[0] - u[1] - 0.02 * u[0] ** 2

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return 0.2 * u[0]

    def running(self, t: float, x: Any, u: Any) -> Any:
        return -np.exp(-x[0]) / u[1]


def _century() -> float:
    """On the grid, a risky share of 0.5 is best, and the value of consuming a share c is a geometric series."""
    consumed = np.linspace(0.05, 0.08, 3001)
    return float(np.max(1 / (consumed * np.expm1(consumed - 0.13))))


class Answer(NamedTuple):
    best: float
    target: float  # the worst value that counts as met


def _within(best: float, share: float, maximize: bool = False) -> Answer:
    return Answer(best, best + share * abs(best) * (-1 if maximize else 1))


ANSWERS: dict[Callable[[], sd.Problem], Answer] = {
    Store: _within(0.7501, 0.01, True),
    Execution: _within(0.154828, 0.01),
    Bermudan: _within(13.902, 0.003, True),
    Ticket: _within(25.136, 0.02),
    Pension: Answer(0.657, 0.645),
    LeastRuin: Answer(0.071, 0.075),
    SensedStick: _within(0.029497, 0.01),
    EndlessStick: _within(0.0014002, 0.01),
    LostSales: _within(6.0936, 0.01),
    Century: _within(_century(), 0.01, True),
}
PROBLEMS = {problem.__name__: problem for problem in ANSWERS}


def score(problem: sd.Problem, result: sd.Result, seed: int) -> Any:
    test = result.test
    assert test is not None
    needed = test.paths * (test.stderr / PRECISION / test.mean) ** 2
    most = MOST_STEPS // (len(result.samples["t"]) - 1)
    paths = 2 * math.ceil((needed if needed < most else most) / 2)
    return test if paths <= test.paths else sd.evaluate(problem, result.policy, paths=paths, seed=seed, antithetic=True)


def _gap(problem: sd.Problem, value: float) -> float:
    best = ANSWERS[type(problem)].best
    return 100 * (value - best) / abs(best) * (-1 if problem.maximize else 1)


def _run(name: str, seed: int) -> report.Row:
    problem, began = PROBLEMS[name](), time.process_time()
    result = sd.train(problem, seed=seed, device="cpu", progress=False)
    used, test = time.process_time() - began, score(problem, result, seed)
    gap, met = _gap(problem, test.mean), True
    if chance := getattr(problem, "chance", None):  # within three standard errors of the run's own test
        met = test.violations <= chance + 3 * math.sqrt(chance / result.test.paths)
    run = {"problem": name, "seed": seed, "value": test.mean, "gap": gap, "violations": test.violations}
    met = met and gap <= _gap(problem, ANSWERS[type(problem)].target)
    report.progress(", ".join(f"{key} {item:.6g}" for key, item in run.items() if key != "problem") + f": {name}")
    return run | {"met": met, "seconds": result.seconds, "processor": used}


def _row(name: str, runs: Sequence[report.Row]) -> report.Row:
    problem, answer = PROBLEMS[name](), ANSWERS[PROBLEMS[name]]
    values, gaps, seconds = (np.array([run[key] for run in runs]) for key in ("value", "gap", "seconds"))
    return {
        "problem": name, "answer": f"{answer.best:.5g}", "value": f"{np.median(values):.5g}",
        "target": _gap(problem, answer.target), "gap": float(np.median(gaps)), "worst_gap": gaps.max(),
        "violations": max(run["violations"] for run in runs), "met": sum(run["met"] for run in runs),
        "seconds": float(np.median(seconds)), "longest": seconds.max(),
    }  # fmt: skip


@click.command("language")
@click.option("--problem", "names", multiple=True, type=click.Choice(list(PROBLEMS)), default=list(PROBLEMS))
@click.option("--seeds", type=click.IntRange(1), default=3)
@click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), default="bench-language.h5", help="The results file."
)
def language_command(names: Sequence[str], seeds: int, out: Path) -> None:
    """Train on ten problems with moving bounds, choices, stops, chances, sensors and no end."""
    runs, rows = [], []
    for name in names:
        own = [_run(name, seed) for seed in range(seeds)]
        runs += own
        rows.append(_row(name, own))
        report.save(out, {"problems": rows, "runs": runs}, title=TITLE, method=METHOD)
    report.show(TITLE, rows, method=METHOD)
