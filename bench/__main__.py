"""The benchmark's commands."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from sddenet.engine.device import DTYPES, core_count
from sddenet.kernels.targets.cpu.simd import host_simd

from .accuracy import data, families, hybrid, language, networks, operators, pdes, populations
from .accuracy import training as accuracy
from .accuracy.hard.picture import wall_command
from .accuracy.hard.table import hard_command
from .device import gpu, neon
from .harness.cases import PAPER, Case
from .harness.feature_cases import BATCHES, FEATURES, FeatureCase
from .harness.settings import OURS_ON_AVX2
from .rivals import FRAMEWORKS
from .speed import pde_steps, scaling, steps, waiting

COUNT = click.IntRange(1)
device_option = click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")


def _out(name: str) -> Any:
    return click.option(
        "--out", type=click.Path(dir_okay=False, path_type=Path), default=f"bench-{name}.h5", help="The results file."
    )


def _several(flag: str, name: str, choices: Sequence[str], default: Sequence[str] = ()) -> Any:
    return click.option(
        flag, name, type=click.Choice(choices), multiple=True, default=default or choices, help="May be repeated."
    )


def _hold_to_avx2(context: click.Context, option: click.Parameter, wanted: bool) -> None:
    if wanted:
        os.environ.update(OURS_ON_AVX2)
        host_simd.cache_clear()


avx2_option = click.option(
    "--avx2", is_flag=True, expose_value=False, callback=_hold_to_avx2, help="Hold every rival to AVX2."
)
turns_option = click.option("--turns", type=COUNT, default=7, help="Timed turns of each rival.")
rival_option = _several("--rival", "frameworks", FRAMEWORKS, ["jax", "torch"])


@click.group(context_settings={"show_default": True})
def main() -> None:
    """Measure sddenet. With no command, `steps` runs, and takes the options."""


@main.command("steps")
@device_option
@_several("--case", "names", PAPER)
@rival_option
@click.option("--batch", "batches", type=COUNT, multiple=True, default=[128], help="May be repeated.")
@click.option("--dtype", type=click.Choice(DTYPES), default="float32")
@click.option("--threads", type=click.IntRange(1, core_count()), default=core_count())
@avx2_option
@turns_option
@click.option("--memory/--no-memory", default=True, help="Measure peak memory.")
@_out("steps")
def steps_command(
    names: Sequence[str], batches: Sequence[int], frameworks: Sequence[str], turns: int, memory: bool, out: Path,
    **sizes: Any,
) -> None:  # fmt: skip
    """Time a training step beside JAX and PyTorch.

    The rival torch-compile is left out by default, as it compiles slowly.
    """
    cases = [Case(name, batch, **sizes) for name in dict.fromkeys(names) for batch in batches]
    steps.run(cases, list(dict.fromkeys(frameworks)), turns, memory, out)


@main.command("scaling")
@device_option
@_several("--sweep", "names", list(scaling.SWEEPS))
@avx2_option
@_out("scaling")
def scaling_command(**options: Any) -> None:
    """Time a step as each size changes."""
    scaling.run(**options)


@main.command("accuracy")
@device_option
@_several("--problem", "problems", list(accuracy.JOBS))
@click.option("--seeds", type=COUNT, default=5)
@click.option("--preset", type=click.Choice(["paper"]), help="Time the paper's recipe in place of the default one.")
@click.option(
    "--against",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="A checkout of another release, to time in turn with this one.",
)
@_out("accuracy")
def accuracy_command(**options: Any) -> None:
    """Time the whole training command, and measure its gap."""
    accuracy.run(**options)


@main.command("waiting")
@device_option
@_out("waiting")
def waiting_command(**options: Any) -> None:
    """Time start-up, compiling and all that is not training."""
    waiting.run(**options)


@main.command("pdes")
@_several("--case", "names", list(pdes.CASES))
@click.option("--seeds", type=COUNT, default=5)
@_out("pdes")
def pdes_command(**options: Any) -> None:
    """Solve the PDEs with known values, by each method that applies."""
    pdes.run(**options)


main.add_command(hybrid.hybrid_command)
main.add_command(hard_command)
main.add_command(language.language_command)
main.add_command(families.families_command)
main.add_command(populations.populations_command)
main.add_command(data.data_command)
main.add_command(operators.operators_command)
main.add_command(operators.operator_steps_command)
main.add_command(networks.networks_command)
main.add_command(wall_command)
main.add_command(neon.neon_command)
main.add_command(gpu.kernels_command)


@main.command("pde-steps")
@avx2_option
@turns_option
@_out("pde-steps")
def pde_steps_command(**options: Any) -> None:
    """Time a step of Deep BSDE and of DBDP1 beside JAX."""
    pde_steps.run(**options)


@main.command("features")
@_several("--feature", "names", list(FEATURES))
@avx2_option
@turns_option
@_out("features")
def features_command(names: Sequence[str], turns: int, out: Path) -> None:
    """Time a step with each feature of the problem language beside JAX."""
    cases = [FeatureCase(name, BATCHES.get(name, Case.batch)) for name in dict.fromkeys(names)]
    steps.beside_jax("A training step of an LSTM of 16 units, on 50 time steps", cases, turns, out)


@main.command("gpu")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cuda", help="cpu is a rehearsal.")
@rival_option
@click.option("--sanitizer", default="compute-sanitizer", help="The program, if it is not on the PATH.")
@_out("gpu")
def gpu_command(**options: Any) -> None:
    """Check and time a GPU, within eight minutes."""
    sys.exit(0 if gpu.run(**options) else 1)


if __name__ == "__main__":
    given = sys.argv[1:]
    main(given if given and (given[0] == "--help" or not given[0].startswith("-")) else ["steps", *given])
