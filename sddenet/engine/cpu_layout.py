"""How a plan maps onto the CPU: the sums of the weights' gradient, and how much of the tape is kept."""

from __future__ import annotations

import math
from typing import NamedTuple

from sddenet.kernels.layout import GRADIENT_FRAMES, RESULT_ROWS, LayerStorage

from .plan import Plan

# The costs of a gradient's parts, where one row of a panel costs 1.
TRANSPOSING = 8  # a panel
LOOSE_ROW = 2.5  # of a loose column, times the tile's width
LIVE_SHARE = 0.7  # of a ReLU's units, that are on for some path of a tile
# A thread's longest tape. A longer one is computed again in segments, which takes a third more work. A narrow network
# does so little with each row that fetching it from beyond the caches costs more than that.
TAPE_BYTES, NARROW_TAPE_BYTES = 2**29, 2**25
NARROW = 25  # weights for each row of a frame
LOCKSTEP, LOCKSTEP_TILES = 1.25, 2  # what going in lockstep costs a share: a factor, and as much as some further tiles
ONE_SEGMENT = 31  # as a `shift`: no plan has 2**31 frames


def _columns(rows: int, cols: int, rectified: int, width: int) -> tuple[float, int]:
    """The least cost of a gradient that is stored in this shape, and how many of its columns are then loose."""
    live, (panels, rest) = rows * (LIVE_SHARE if rectified else 1.0), divmod(cols, width)
    last_panel, loose = (live + TRANSPOSING) * (rest > 0), rest * live * LOOSE_ROW / width
    return panels * (live + TRANSPOSING) + min(last_panel, loose), rest if loose < last_panel else 0


def gradient_storage(plan: Plan, width: int) -> tuple[list[LayerStorage], int]:
    """Each layer's, and the rows that they take together; see `kernels.targets.cpu.gradients`."""
    storage, size = [], 0
    for layer in plan.layers:
        shapes = (layer.rows, layer.cols, layer.rectified), (layer.cols, layer.rows, layer.rectified_source)
        costs = [_columns(*shape, width) for shape in shapes]
        flipped = costs[1][0] < costs[0][0]
        (rows, cols, _), loose = shapes[flipped], costs[flipped][1]
        storage.append(LayerStorage(gradient=size, flipped=flipped, loose=loose))
        size += (math.ceil((cols - loose) / width) + loose) * rows
    return storage, size


def scratch_rows(plan: Plan, width: int) -> int:
    """The plan's own, a panel, lists of a layer's rows and columns at four bytes each, and a tail's results."""
    listed = max((layer.rows + layer.cols for layer in plan.layers), default=0)
    return plan.rows.ring + GRADIENT_FRAMES * width + math.ceil(listed / width) + 1 + RESULT_ROWS


class TapeLayout(NamedTuple):
    """See `kernels.targets.cpu.tiles.Tape`. The two sizes are in rows."""

    frames_size: int
    mask: int
    saved_size: int
    saved_rows: int
    shift: int


def tape_layout(plan: Plan, width: int, backward: bool, recording: bool) -> TapeLayout:
    frame, frames = plan.frame, plan.sizes.warm + plan.sizes.steps + 1
    if not backward:
        rows = frame.inputs + plan.sizes.observed if recording else 0
        return TapeLayout(2 * frame.frame_size, 1, frames * rows, rows, 0)
    overrun = width  # the gradient's last panel may read so many rows past the tape
    most = NARROW_TAPE_BYTES if plan.sizes.weight_count <= NARROW * frame.frame_size else TAPE_BYTES
    if plan.in_phases or frames * frame.frame_size * width * plan.dtype.itemsize <= most:
        return TapeLayout(frames * frame.frame_size + overrun, -1, 0, 0, ONE_SEGMENT)
    # The ring and the saved frames together are least when they are about equal.
    shift = math.ceil(math.log2(max(math.sqrt(frames * frame.adjoints / (2 * frame.frame_size)), GRADIENT_FRAMES)))
    ring, saved = 2 << shift, (frames >> shift) + 1
    return TapeLayout(ring * frame.frame_size + overrun, ring - 1, saved * frame.adjoints, frame.adjoints, shift)


def gangs(paths: int, members: int, width: int, policies: int, shares: int) -> tuple[int, bool]:
    """The tiles in a gang, and whether the shares go in lockstep; see `kernels.entries.cpu`."""
    tiles = math.ceil(paths / width)
    gang = min(math.lcm(members, width) // width, tiles)
    longest = math.ceil(math.ceil(tiles / gang) / shares) * gang  # of the shares' work, in tiles
    if policies > 1 or longest <= LOCKSTEP * math.ceil(tiles / shares) + LOCKSTEP_TILES:
        return gang, False
    return math.ceil(tiles / shares), True
