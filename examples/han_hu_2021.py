"""The three problems of Han & Hu (2021), under the conventions behind their published numbers.

    python examples/han_hu_2021.py --closed-form    the closed forms on the paper's 100 paths
    python examples/han_hu_2021.py                  train the six networks and print the table

docs/paper.md says how these conventions differ from the paper's equations.
"""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

import sddenet as sd

Array = NDArray[np.float64]
Runs = dict[tuple[str, str], list[sd.Result]]  # by problem and network, one for each seed


class LinearQuadratic(sd.problems.LinearQuadratic):
    """The memory is weighted by exp(-lam s), with the trapezoid rule."""

    def memory(self, x: Any) -> Any:
        return x.memory(-self.lam, self.delay, rule="trapezoid")

    def memory_weights(self, lags: int) -> Array:
        """The same memory, for `euler_optimum`."""
        h = self.horizon / self.steps
        return np.asarray(np.exp(self.lam * h * np.arange(lags + 1)) * np.convolve(np.full(lags, h), [0.5, 0.5]))

    @property
    def solution(self) -> Any:
        """The paper's yardstick, which is not the optimum here."""
        return self.closed_form


class Consumption(sd.problems.Consumption):
    """The memory as above, and a closed form whose source term runs backwards in time."""

    def memory(self, x: Any) -> Any:
        return x.memory(-self.lam, self.delay, rule="trapezoid")

    def p_rate(self, t: float, p: Array) -> Array:
        return super().p_rate(t, p) + self.impatience(t) - self.impatience(self.horizon - t)


class Portfolio(sd.problems.Portfolio):
    """Y(0) weights the history by exp(-lam s), and each step takes Y to exp(-lam h) Y + h X."""

    def memory_at(self, t: float, x: Any) -> Any:
        h, k = self.horizon / self.steps, self.step_of(t)
        lags, decay = round(self.history_length / h), math.exp(-self.lam * h)
        start = np.append(decay ** -np.arange(lags), math.exp(-self.lam * self.horizon) / (1 - decay))
        return x.weighted(h * np.concatenate([decay ** np.arange(k), decay**k * start, np.zeros(self.steps - k)]))

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return ((self.mu1 - self.r) * u[1] - u[0] + self.r) * x + self.mu2 * self.memory_at(t, x)

    def terminal(self, x: Any) -> Any:
        wealth = np.maximum(x + self.eta * self.memory_at(self.horizon, x), 1e-12)
        return math.exp(-self.beta * self.horizon) / self.beta * np.log(wealth)

    def closed_form(self, t: float, x: Any, u: Any) -> Any:
        return (1 + self.eta * self.memory_at(t, x) / x) * np.array([self.beta, (self.mu1 - self.r) / self.sigma**2])


PROBLEMS: dict[str, Any] = {"portfolio": Portfolio(), "consumption": Consumption(), "lq": LinearQuadratic()}
WINDOWS = {"portfolio": 4.0, "consumption": 0.8, "lq": 1.0}
NETWORKS = ("lstm", "mlp")
PRINTED = {  # in the paper's section 5
    "portfolio": {"closed form": 14.5316, "lstm": 14.5326, "mlp": 14.4979},
    "consumption": {"closed form": 10.7142, "lstm": 10.7202, "mlp": 10.7100},
    "lq": {"closed form": 2.8723, "lstm": 2.8740, "mlp": 2.8812},
}
QUICK = {"iterations": 2, "batch_size": 16, "test_paths": 32}


def paper_paths(name: str) -> dict[str, Any]:
    """The paper's 100 test paths. The order of the draws is that of the authors' code."""
    problem, rng, paths = PROBLEMS[name], np.random.RandomState(123), 100
    h, n = problem.horizon / problem.steps, problem.state_dim
    t = np.arange(-round(WINDOWS[name] / h), 1) * h
    noise = math.sqrt(h) * rng.standard_normal((paths, n, problem.steps)).swapaxes(1, 2)
    if name != "lq":
        return {"noise": noise, "history": problem.history(t, rng, paths)}
    white = math.sqrt(h) * rng.standard_normal((paths, n, len(t))).swapaxes(1, 2)
    return {"noise": noise, "history": white - np.outer(t - t[0], np.arange(1, n + 1) / n)}


def on_paper_paths(name: str, policy: Any) -> float:
    return sd.evaluate(PROBLEMS[name], policy, reference=None, **paper_paths(name)).mean


def network(name: str, kind: str) -> sd.LSTM | sd.MLP:
    """The preset fills in the sizes."""
    return sd.LSTM() if kind == "lstm" else sd.MLP(window=WINDOWS[name])


def train_networks(folder: Path, names: Iterable[str], kinds: Iterable[str], seeds: int, **settings: Any) -> Runs:
    """Each run has a file in `folder`, so a second call goes on from where the first stopped."""
    folder.mkdir(parents=True, exist_ok=True)
    runs: Runs = {(name, kind): [] for name in names for kind in kinds}
    for seed in range(seeds):
        for (name, kind), results in runs.items():
            out = folder / f"{name}-{kind}-{seed}.h5"
            click.echo(out, err=True)
            problem, policy = PROBLEMS[name], network(name, kind)
            results.append(
                sd.train(problem, policy, preset="paper", seed=seed, out=out, resume=out.exists(), **settings)
            )
            if not results[-1].finished:
                raise SystemExit(130)
    return runs


def over_seeds(values: Any) -> str:
    return f"{np.mean(values):.4f}" + (f" ± {np.std(values, ddof=1):.4f}" if len(values) > 1 else "")


def print_table(title: str, rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    click.echo("\n".join([title, *lines, ""]))


def print_tables(runs: Runs) -> None:
    published = [["problem", "policy", "paper", "ours", "each seed"]]
    for name in dict.fromkeys(name for name, _ in runs):
        closed_form = on_paper_paths(name, PROBLEMS[name].closed_form)
        published.append([name, "closed form", f"{PRINTED[name]['closed form']:.4f}", f"{closed_form:.4f}", ""])
        for kind in (kind for owner, kind in runs if owner == name):
            means = [on_paper_paths(name, result.policy) for result in runs[name, kind]]
            each = " ".join(f"{mean:.4f}" for mean in means)
            published.append([name, kind, f"{PRINTED[name][kind]:.4f}", over_seeds(means), each])
    print_table("On the paper's 100 paths: mean ± standard deviation over seeds", published)

    fresh = [["problem", "policy", "seed", "iterations", "paths", "objective", "closed form", "shortfall"]]
    for (name, kind), results in runs.items():
        for seed, result in enumerate(results):
            assert result.test is not None and result.test.reference is not None
            test, other = result.test, result.test.reference
            sizes = [str(seed), f"{result.iterations:,}", f"{test.paths:,}"]
            shortfall = f"{other.difference:+.4f} ± {other.difference_stderr:.4f}"
            fresh.append([name, kind, *sizes, f"{test.mean:.4f} ± {test.stderr:.4f}", f"{other.mean:.4f}", shortfall])
    print_table("On fresh paths: mean ± standard error. The shortfall is paired, and positive is worse", fresh)


def run_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--threads", type=click.IntRange(1), help="CPU threads. Default: all cores."),
        click.option("--quick", is_flag=True, help="A token amount of training, to check that everything runs."),
        click.option("--seeds", type=click.IntRange(1), default=3, show_default=True, help="Runs of each network."),
        click.option("--policy", "kinds", type=click.Choice(NETWORKS), multiple=True, default=NETWORKS),
        click.option("--problem", "names", type=click.Choice(list(PROBLEMS)), multiple=True, default=list(PROBLEMS)),
        click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Default: han-hu-2021[-quick]."),
    ):
        command = option(command)
    return command


def folder_for(out: Path | None, quick: bool) -> Path:
    return out or Path("han-hu-2021-quick" if quick else "han-hu-2021")


@click.command()
@click.option("--closed-form", is_flag=True, help="Only score the closed-form policies.")
@run_options
def main(
    closed_form: bool, out: Path | None, names: tuple[str, ...], kinds: tuple[str, ...], seeds: int, quick: bool,
    threads: int | None,
) -> None:  # fmt: skip
    """Train the paper's networks and print our table beside its own. Run it again to continue."""
    if closed_form:
        for name in names:
            click.echo(f"{name:<12} {on_paper_paths(name, PROBLEMS[name].closed_form):.4f}")
        return
    try:
        runs = train_networks(folder_for(out, quick), names, kinds, seeds, threads=threads, **(QUICK if quick else {}))
    except (ValueError, OSError) as error:
        raise click.ClickException(str(error)) from error
    print_tables(runs)


if __name__ == "__main__":
    main()
