"""How a plan maps onto a GPU: the shape of a block, what stays on chip, and the kernel's source."""

from __future__ import annotations

from typing import NamedTuple

from ..kernels.layout import Job
from ..kernels.primitives import GROUP
from ..tracing.emit import IMPORTS
from .base import cell_source
from .plan import Plan

THREADS = 256
WIDEST = 32
_POINTERS = "ints, reals, weights, history, noise, frames, paths, scratch, results"
_TAPE = "row_stride, frame_stride, path_stride, kept"
SIGNATURE = "ints" + " shared" * 5 + " rows" * 3 + " int" * (4 + len(Job._fields))


class Limits(NamedTuple):
    capability: tuple[int, int]
    processors: int
    shared: int  # bytes that one block may have
    memory: int  # bytes free on the device
    threads: int = THREADS


class Block(NamedTuple):
    width: int  # paths
    height: int  # threads for each
    scratch_on_chip: bool
    weights_on_chip: bool
    shared: int  # elements of shared memory


def choose_block(plan: Plan, paths: int, limits: Limits) -> Block:
    """The widest tile that still gives nearly every processor a block, and fits in shared memory."""
    f, room = plan.fields, limits.shared // plan.dtype.itemsize
    f["scratch_size"] = scratch = f["ring"] + 2 * f["frame_size"]
    width = 1
    while width < min(WIDEST, limits.threads) and paths >= 2 * width * 0.9 * limits.processors:
        width *= 2
    weights_on_chip = 0 < f["weight_count"] <= room - scratch * min(width, GROUP)
    if f["weight_count"] and not weights_on_chip:  # each block streams all the weights, so share them more
        width = max(width, min(GROUP, limits.threads))
    weights = f["weight_count"] * weights_on_chip
    scratch_on_chip = scratch <= room
    while scratch_on_chip and scratch * width + weights > room:
        width //= 2
    for layer in plan.layers:  # the forward product reads the transposed copy, whose loads coalesce
        layer.update(forward=layer["weights"] + f["weight_count"] - weights, row_stride=1, col_stride=layer["rows"])
    return Block(
        width, limits.threads // width, scratch_on_chip, weights_on_chip, scratch * width * scratch_on_chip + weights
    )


def kernel_source(plan: Plan, block: Block) -> str:
    job = ", ".join(Job._fields)
    functions = "\n".join(function.function(name) for name, function in plan.functions.items())
    cell = cell_source(plan.cell) if plan.cell else "from sddenet.kernels.gpu_entry import no_cell as cell\n"
    return f"""\
{IMPORTS}from sddenet.kernels.gpu_entry import run_block
from sddenet.kernels.layout import Job
{cell}
{functions}
def kernel({_POINTERS}, {_TAPE}, {job}):
    job = Job({job})
    run_block(
        {_POINTERS}, {_TAPE}, job,
        {block.scratch_on_chip}, {block.weights_on_chip}, observe, cell, step, terminal,
    )
"""
