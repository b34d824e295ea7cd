"""The source of a network's `cell`, which the rollout calls for its hidden part and for that part's adjoint."""

from __future__ import annotations

import functools
import importlib
import inspect

from sddenet.tracing.emit import IMPORTS, Emitted

from . import cache

SIGNATURE = "tile rows rows int bool int"


@functools.cache
def written_cell(module: str) -> str:
    """It holds a hash of the module, which may lie outside `kernels/`, so that an edit there is compiled."""
    return f"""\
from {module} import adjoint, forward  # {cache.key(inspect.getsource(importlib.import_module(module)))}
from sddenet.kernels.language.primitives import inline

@inline
def cell(tile, frame, other, k, backward, stage):
    if backward:
        adjoint(tile, frame, other, k)
    else:
        forward(tile, frame, other, k)
"""


def traced_cell(each_step: Emitted, opening: Emitted | None) -> str:
    return f"""\
{IMPORTS}from sddenet.kernels.layout import OPENING
from sddenet.kernels.networks.traced import run_cell, run_opening

{each_step.function("each_step", "tile")}
{(opening or Emitted("    pass")).function("opening", "tile")}

@inline
def cell(tile, frame, other, k, backward, stage):
    if k == OPENING:
        run_opening(opening, tile, frame, backward)
    elif k >= 0:
        run_cell(each_step, tile, frame, k, backward, stage)
"""
