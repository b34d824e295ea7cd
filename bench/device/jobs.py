"""What a GPU host runs, and compiling its kernels beforehand, which needs no card."""

from __future__ import annotations

import importlib
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import numpy as np

from bench.harness.cases import PAPER, SMALL, Case
from bench.harness.feature_cases import FeatureCase
from sddenet.engine import ahead
from sddenet.engine.cuda import building, tuning
from sddenet.engine.cuda.blocks import Limits, choose_block
from sddenet.engine.cuda.engine import kernels_of
from sddenet.engine.device import DTYPES, core_count
from sddenet.engine.plan import make_plan
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.policies.policy import Policy

TESTS = Path(__file__).parents[2] / "tests"
CARDS = {"h100": Limits((9, 0), 132, 226 * 1024, 2**36), "a100": Limits((8, 0), 108, 162 * 1024, 2**35)}
NETWORKS = "lstm", "gru", "peephole", "mlp"  # those with kernels of their own
# Each network, and each problem, once: a gradient check and a sanitizer take many launches' time.
DIAGONAL = [f"{problem}-{network}" for problem, network in zip(SMALL, NETWORKS, strict=True)]
RAGGED = (37, 601, 1201)  # batches that an H100 runs at each width of tile, with the last tile part full
FEATURE_RUNS = ("float32", 601), ("float64", 1201)
BATCHES = 128, 16384
MEAN_FIELD, MEMBERS = "large-population", 2**16
TOY = Case("lq-mlp", 2, "float32", "cuda", 1, {"steps": 2, "dim": 1}, {"hidden": (3,)})  # for the simulator


def cuda_cases() -> ModuleType:
    """The tests' own problems, which between them use every feature of the kernels."""
    sys.path.append(str(TESTS))
    return importlib.import_module("cuda_cases")


class MeanField(FeatureCase):
    """The whole batch is one population."""

    def build(self) -> tuple[Model, Policy]:
        model, policy = super().build()
        model.problem.population = self.batch
        return Model(model.problem), policy


def mean_field(device: str) -> Case:
    """A rehearsal has one thread, as JAX would cut the population in two to share it out."""
    return MeanField(MEAN_FIELD, MEMBERS, device=device) if device == "cuda" else MeanField(MEAN_FIELD, 64, threads=1)


def timed_cases(device: str, name: str) -> list[Case]:
    if device == "cpu":
        return [TOY]
    return [mean_field(device)] if name == MEAN_FIELD else [Case(name, batch, device=device) for batch in BATCHES]


def parity_cases(device: str, problem: str, dtype: str) -> list[Case]:
    """Every network with a ragged batch, and in float32 the paper's sizes too."""
    names = [f"{problem}-{network}" for network in NETWORKS]
    batches = np.roll(RAGGED, list(SMALL).index(problem)).tolist()  # so that each network meets each width
    small = [Case(name, batch, dtype, device).small() for name, batch in zip(names, itertools.cycle(batches))]
    paper = [Case(name, batch, device=device) for name in names if name in PAPER for batch in (128, 2048)]
    return [*small, *paper * (dtype == "float32")]


def watched_cases(device: str, name: str) -> list[Case]:
    return [Case(name, batch, device=device).small() for batch in RAGGED]


def kernels(
    model: Model, policy: Policy, dtype: str, paths: int, limits: Limits, tuned: bool = False
) -> Iterator[building.Kernel]:
    """Those of a training step, and if it is to be `tuned`, in every shape."""
    plan = make_plan(model, policy, dtype)
    for shape in tuning.candidates(plan, paths, limits) if tuned else [None]:
        yield from kernels_of(plan, choose_block(plan, paths, True, limits, shape), limits).values()
    for law in Sampler(model, 0, "", dtype, traced=True).laws.values():
        yield building.draws_kernel(law.formulas, limits)


def all_kernels(limits: Limits) -> list[building.Kernel]:
    """But those of whole runs, whose compiling is part of what is measured."""
    timed = [case for name in (*PAPER, MEAN_FIELD) for case in timed_cases("cuda", name)]
    others = [case for problem in SMALL for dtype in DTYPES for case in parity_cases("cuda", problem, dtype)]
    others += [case for name in DIAGONAL for case in watched_cases("cuda", name)]
    found = [kernels(*case.build(), case.dtype, case.batch, limits, case in timed) for case in (*timed, *others)]
    for (problem, network, _), run in itertools.product(cuda_cases().CASES.values(), FEATURE_RUNS):
        found.append(kernels(*cuda_cases().built(problem(), network), *run, limits))
    return list(dict.fromkeys(itertools.chain(*found)))


def compile_ahead(limits: Limits) -> None:
    wanted = all_kernels(limits)
    print(f"Compiling {len(wanted)} kernels on {core_count()} cores.", flush=True)
    ahead.start(building.chores(wanted, limits.capability), core_count())
    ahead.wait()
    for kernel in wanted:
        building.cubin(kernel, limits.capability)
