"""Where everything lies in memory. Sizes are data, so changing one recompiles nothing.

A *frame* holds one time step of a tile: control, noise, state, delay terms and the network's
inputs and activations. The frames of all steps form the *tape* that the adjoint walks back over.
The *paths* buffer holds whole trajectories, for lags and windows to read.
"""

from typing import Any, NamedTuple

import numpy as np

from .primitives import Rows, inline, record


def _fields(names: str) -> Any:
    return np.dtype([(name, np.int32) for name in names.split()], align=True)


PLAN = _fields(
    # Sizes. `warm` frames come before time 0; `origin` points of a trajectory lie before it.
    "n m noises steps warm origin history_points "
    # Rows of a frame. The adjoint frame has the same layout. `carry` passes from step to step.
    "frame_size u noise x driver carry inputs hidden memory raw adjoints mirror "
    # The adjoint ends at this frame, as no weight has a part in earlier ones.
    "first_frame "
    # The network: observed values, those of them that enter the window, and the cell's width.
    "observed windowed width activation seeded has_cell layer_count product_count weight_count "
    # Rows of the paths buffer. An adjoint lies `adj_paths` rows after its value.
    "paths_size x_path u_path noise_path adj_paths "
    # Rows of the scratch buffer.
    "scratch_size adj out work ring "
    # Offsets into the integers.
    "term_count terms layers maps observe step terminal block "
    # Offsets into the reals.
    "numbers times centre spread bounds past_controls"
)

# One traced function: constants that change with the step, those that don't, index tables, and
# its first row of `work`. If `kept`, its values are still there when its adjoint needs them.
GRAPH = _fields("table table_stride fixed indices work kept")

# A delay term: `size` rows of the frame at `target`, from a trajectory with `width` components.
# A memory is a weighted sum up to step `start` and follows its recursion from there.
TERM = _fields("kind path width target size lag weights weights_stride last_row recursion start")
LAG, MEMORY, WEIGHTED, MATRIX = range(4)

# On a GPU: the rows of scratch where the frame and the results lie, and the rows of a frame on the
# tape. Then where in shared memory each buffer lies, or -1 if it stays in device memory.
BLOCK = _fields("frame results kept training reals_count scratch_at paths_at reals_at")

# frame[target:] = W @ frame[source:], for the frames from `first` on.
LAYER = _fields(
    "rows cols source target first weights "
    # On the CPU: the gradient, which is stored transposed if `flipped`.
    "gradient flipped "
    # On a GPU: the packed W and its transpose, and how many of their bands a warp takes at once.
    "packed packed_back bands bands_back"
)
LAYER_SIZE, TERM_SIZE = len(LAYER.names), len(TERM.names)

STEP_SIZE, NOISE_SCALE, SIGN, PENALTY, RISK_SLOPE, RISK_LEVEL = range(6)  # reals at `plan.numbers`
OBJECTIVE, VIOLATION, WEIGHT, RESULT_ROWS = range(4)  # what a tile reports for each path
GRADIENT_FRAMES = 4  # frames per update of the weights' gradient on the CPU, taken while they are in cache


class Tile(NamedTuple):
    """The memory of one tile."""

    plan: Any
    ints: Rows
    reals: Rows
    weights: Rows
    paths: Rows
    scratch: Rows
    results: Rows


class Job(NamedTuple):
    """What changes from launch to launch."""

    key0: int  # the noise stream
    key1: int
    first: int  # index in that stream of the launch's first path
    count: int  # type: ignore[assignment]
    paired: int  # 1 if paths 2i and 2i + 1 share a history and have opposite noise
    history_stride: int  # 0 if all paths share one history
    given_noise: int
    risk: int
    backward: int
    record: int  # whether every tile keeps its own trajectories and frames


@inline
def layer_at(tile: Tile, index: int) -> Any:
    return record(tile.ints[tile.plan.layers + index * LAYER_SIZE :], LAYER)
