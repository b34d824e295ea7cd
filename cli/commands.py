"""train, evaluate, gradcheck, solve and problems."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import click

from . import options
from .options import COUNT

NETWORK_OPTIONS = ("policy", "hidden", "window", "inputs", "activation")


def _free_name(stem: str) -> str:
    names = (f"{stem}.h5" if i == 1 else f"{stem}-{i}.h5" for i in itertools.count(1))
    return next(name for name in names if not Path(name).exists() and not Path(f".{name}.lock").exists())


def _strict(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they become the words that --set reads."""
    if isinstance(value, dict):
        return {name: _strict(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _report(as_json: bool, summary: dict[str, Any], text: str) -> None:
    click.echo(json.dumps(_strict(summary)) if as_json else text)


def _aside() -> contextlib.AbstractContextManager[Any]:
    """Standard output is for the report, so whatever a problem's own code prints goes to standard error."""
    return contextlib.redirect_stdout(sys.stderr)


@click.command()
@options.problem_options()
@click.option("--method", default="global", metavar="NAME", help="global (default), or hybrid for Hybrid-Now.")
@click.option(
    "--guide", metavar="NAME", help="Whose paths Hybrid-Now starts on: global (default), constant or FILE.h5."
)
@options.network_options
@options.training_options
@click.option("--seed", type=COUNT, help="Default: 0.")
@options.device_options
@click.option("--out", metavar="FILE.h5", help="The results file. Default: a new one, named after the problem.")
@options.force_option
@click.option("--resume", is_flag=True, help="Continue the run in --out.")
@click.option("--checkpoint-every", type=float, default=30.0, metavar="SECONDS", help="Default: 30.")
@click.option("--half-step", is_flag=True, help="Solve again with half the time step, to show the grid's bias.")
@options.mpi_option
@options.json_option
def train(
    spec: str, assignments: tuple[str, ...], out: str | None, mpi: bool | None, as_json: bool, **settings: Any
) -> None:
    """Train a policy, test it on fresh paths and save the run."""
    from .. import training
    from ..evaluation import table
    from ..problems import BUILT_IN
    from ..progress import announcing
    from ..ranks import Ranks
    from ..storage import load_run
    from . import loading

    ranks = Ranks(loading.wants_mpi(mpi))
    with ranks.together(), announcing(), _aside():
        values = loading.parse_assignments(assignments)
        problem = loading.build_problem(loading.find_problem(spec), values)
        default = "mlp" if settings["method"] == "hybrid" else "lstm"
        network = loading.build_network(
            values, default=default, **{name: settings.pop(name) for name in NETWORK_OPTIONS}
        )
        if (guide := settings["guide"]) and (guide.endswith(".h5") or Path(guide).is_file()):
            settings["guide"] = load_run(guide).policy
        if out is None and not settings["resume"]:
            name = spec.strip().lower()
            out = _free_name(name if name in BUILT_IN else type(problem).__name__.lower())
        result = training.train(problem, network, out=out, mpi=bool(mpi), **settings)
    if not result.finished:
        raise SystemExit(130)
    if ranks.rank == 0:
        _report(as_json, result.summary() | {"file": out}, table([*result.rows(), ("saved to", str(out))]))


@click.command()
@click.argument("file", required=False)
@options.problem_options(required=False)
@click.option("--paths", type=COUNT, help="Default: as in the run's own test, or 65536.")
@click.option("--seed", type=COUNT, help="Default: the run's own, which repeats its test.")
@click.option("--against", metavar="FILE.h5", help="Compare with this run's policy, on the same paths.")
@click.option("--antithetic", is_flag=True, help="Draw Brownian paths in opposite pairs.")
@options.risk_option
@click.option("--dtype", default="float64", metavar="TYPE", help="float64 (default) or float32.")
@options.device_options
@options.mpi_option
@options.json_option
def evaluate(
    file: str | None,
    spec: str | None,
    assignments: tuple[str, ...],
    seed: int | None,
    against: str | None,
    risk: str | None,
    mpi: bool | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Score the policy in FILE on fresh paths, or without FILE, the problem's known solution."""
    from .. import evaluation
    from ..progress import announcing
    from ..ranks import Ranks
    from ..storage import load_run
    from . import loading

    began, ranks = time.perf_counter(), Ranks(loading.wants_mpi(mpi))
    with ranks.together(), announcing(), _aside():
        saved = None if file is None else load_run(file)
        problem = loading.problem_of(saved, spec, loading.parse_assignments(assignments))
        if saved:
            policy, risk = saved.policy, risk or saved.settings["risk"]
            seed = saved.settings["seed"] if seed is None else seed
            if settings["paths"] is None:
                settings["paths"] = saved.settings["test_paths"]
            if not assignments and (changes := loading.changes_since(saved, problem)):
                warnings.warn(f"This is not the problem that {file} was trained on: {changes}.", stacklevel=1)
        elif (policy := problem.solution) is None:
            raise ValueError(
                f"{type(problem).__name__} has no known solution with these parameters. Give a results file."
            )
        reference = load_run(against).policy if against else "solution" if saved else None
        estimate = evaluation.evaluate(
            problem, policy, seed=seed or 0, reference=reference, risk=risk, mpi=bool(mpi), **settings
        )
    if ranks.rank == 0:
        _report(as_json, estimate.summary() | {"seconds": time.perf_counter() - began}, str(estimate))


@click.command()
@options.problem_options()
@options.network_options
@click.option("--preset", type=click.Choice(["paper"]), help="Check the paper's network.")
@click.option("--paths", type=COUNT, help="Default: 32.")
@click.option("--seed", type=COUNT, default=0)
@options.risk_option
@options.device_options
@options.json_option
def gradcheck(spec: str, assignments: tuple[str, ...], preset: str | None, as_json: bool, **settings: Any) -> None:
    """Check the adjoint against central differences. Exits with 1 if they disagree."""
    from .. import gradients, presets
    from ..progress import announcing
    from . import loading

    values = loading.parse_assignments(assignments)
    with announcing(), _aside():
        problem = loading.build_problem(loading.find_problem(spec), values)
        network = loading.build_network(values, **{name: settings.pop(name) for name in NETWORK_OPTIONS})
        check = gradients.gradcheck(
            problem, presets.paper_network(problem, network or "lstm") if preset else network, **settings
        )
    _report(as_json, {"error": check.error, "passed": check.passed, "errors": check.errors}, str(check))
    if not check.passed:
        raise SystemExit(1)


@click.command()
@options.problem_options(built_in="hjb, allen-cahn, merton")
@click.option("--method", metavar="NAME", help="deep-bsde, dbdp1, dbdp2, pwg or multistep. Default: the first to fit.")
@click.option("--hidden", metavar="SIZES", help="The network's widths, such as 32,32.")
@click.option("--activation", metavar="NAME", help="relu, tanh, sigmoid or groupsort.")
@click.option("--rule", metavar="NAME", help="trapezoid or euler. Default: trapezoid where it applies.")
@click.option("--iterations", type=COUNT, help="In all for deep-bsde (3000), else for each time step (100).")
@click.option("--batch-size", type=COUNT, help="Default: 128 for deep-bsde, else 256.")
@click.option("--learning-rate", type=float, default=0.01, help="Adam's peak rate. Default: 0.01.")
@click.option("--dtype", default="float32", metavar="TYPE", help="float32 (default) or float64.")
@click.option("--seed", type=COUNT, default=0)
@options.device_options
@click.option("--out", metavar="FILE.h5", help="The results file. Default: a new one, named after the PDE.")
@options.force_option
@options.json_option
def solve(
    spec: str, assignments: tuple[str, ...], hidden: str | None, activation: str | None,
    out: str | None, overwrite: bool, as_json: bool, **settings: Any,
) -> None:  # fmt: skip
    """Solve a parabolic PDE, and save the solution."""
    from ..evaluation import table
    from ..files import claimed, destination
    from ..local import solving
    from ..progress import announcing
    from . import loading

    with announcing(), _aside():
        values = loading.parse_assignments(assignments)
        pde: Any = loading.build_problem(loading.find_problem(spec), values)
        activation = activation or solving.default_activation(pde, settings["method"])
        network: Any = loading.build_network(values, "mlp", hidden=hidden, activation=activation)
        out = out or _free_name(type(pde).__name__.lower())
        with claimed(destination(out, overwrite)):
            solution = solving.solve(pde, network=network, **settings)
            solution.save(out, overwrite=overwrite)
    _report(as_json, solution.summary() | {"file": out}, table([*solution.rows(), ("saved to", out)]))


@click.command()
@options.problem_options(required=False)
@options.json_option
def problems(spec: str | None, assignments: tuple[str, ...], as_json: bool) -> None:
    """List the built-in problems, or the one named, with the parameters that --set can change."""
    import inspect
    import textwrap

    from ..provenance import plain_parameters
    from . import loading

    listing: dict[str, dict[str, Any]] = {}
    values = loading.parse_assignments(assignments)
    if values and not spec:
        raise ValueError("Say with --problem whose parameters --set changes.")
    for name in [spec] if spec else loading.NAMED:
        with _aside():
            problem = loading.build_problem(loading.find_problem(name), values)
        listing[name] = {
            "about": inspect.cleandoc(type(problem).__doc__ or ""),
            "parameters": plain_parameters(problem),
        }
    blocks = []
    for name, entry in listing.items():
        settings = textwrap.fill(
            "  ".join(f"{k}={str(v).replace(' ', '')[:40]}" for k, v in entry["parameters"].items()), 100
        )
        blocks.append(f"{name}\n" + textwrap.indent(f"{entry['about']}\n\n{settings}", "    "))
    _report(as_json, listing, "\n\n".join(blocks))
