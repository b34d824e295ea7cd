"""Shapes of block that may beat the usual one, and those that have, as `python -m bench gpu` measures them.

A winner holds for one kind of card, one plan's sizes, batches within a factor of two and one version of the kernels.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from sddenet.engine import cache
from sddenet.engine.plan import Plan
from sddenet.support.files import replacing

from .blocks import Limits, Shape, choose_block

WIDEST = 32  # with 64 paths, a warp's sums no longer fit in its registers
LARGEST_CLUSTER = 8  # that every card with clusters allows
_tried: ContextVar[Shape | None] = ContextVar("tried", default=None)


def is_possible(plan: Plan, paths: int, limits: Limits, shape: Shape) -> bool:
    """Blocks exchange rows through shared memory, and keep weights there, only within one launch."""
    width, threads, cluster = shape[:3]
    if not (0 < width <= min(threads, WIDEST) and threads <= limits.threads and 0 < cluster <= LARGEST_CLUSTER):
        return False
    if width & (width - 1) or threads % width or threads % limits.warp:
        return False
    block = choose_block(plan, paths, True, limits, shape)
    if (cluster > 1 or shape.held) and block.places.scratch_at < 0:
        return False
    if shape.held and all(layer.held < 0 for layer in block.storage):
        return False
    return cluster == 1 or (limits.capability >= (9, 0) and not plan.sizes.opening_count)


def candidates(plan: Plan, paths: int, limits: Limits) -> list[Shape]:
    """For training. The usual one comes first."""
    usual = choose_block(plan, paths, True, limits).shape
    other_threads = usual.threads * 2 if usual.threads < limits.threads else usual.threads // 2
    shapes = [usual, usual._replace(threads=other_threads), usual._replace(held=True)]
    shapes += [usual._replace(trims=True)] * bool(plan.sizes.window)
    if paths > usual.width * limits.processors:  # wider tiles read the weights for more paths at once
        shapes += [Shape(2 * usual.width, threads) for threads in (usual.threads, other_threads)]
    else:  # the idle processors can take a share of the weights
        shapes.append(usual._replace(width=2 * usual.width))
        for width in usual.width, 2 * usual.width:
            cluster = min(2 ** ((limits.processors // -(-paths // width)).bit_length() - 1), LARGEST_CLUSTER)
            threads = min(usual.threads, 256) if width >= 8 else usual.threads  # wide sums need the registers
            shapes += [Shape(width, threads, cluster, held) for held in (False, True) if cluster > 1]
    return [shape for shape in dict.fromkeys(shapes) if is_possible(plan, paths, limits, shape)]


def _path(plan: Plan, paths: int, limits: Limits) -> Path:
    card = limits.capability, limits.processors, limits.shared
    sizes = plan.sizes, plan.frame, plan.rows, plan.layers, plan.dtype.name
    return cache.folder() / f"{cache.key(card, sizes, (paths - 1).bit_length())}.tuned"


def keep(plan: Plan, paths: int, limits: Limits, shape: Shape) -> None:
    path = _path(plan, paths, limits)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(shape._asdict()))


@contextmanager
def trying(shape: Shape) -> Iterator[None]:
    """For the training engines that are made meanwhile."""
    token = _tried.set(shape)
    try:
        yield
    finally:
        _tried.reset(token)


def winner(plan: Plan, paths: int, limits: Limits) -> Shape | None:
    """A damaged file counts as none."""
    if tried := _tried.get():
        return tried
    try:
        shape = Shape(**json.loads(_path(plan, paths, limits).read_text()))
        return shape if is_possible(plan, paths, limits, shape) else None
    except (OSError, ValueError, TypeError):
        return None
