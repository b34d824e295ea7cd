"""Where everything lies in memory. Sizes are data, so changing one recompiles nothing.

A *frame* holds one time step of a tile: control, noise, state, delay terms and the network's
inputs and activations. The frames of all steps form the *tape* that the adjoint walks back over.
The *paths* buffer holds whole trajectories, for lags and windows to read.
"""

from typing import Any, NamedTuple

import numpy as np

from .language.primitives import Rows, inline, struct_at


class Sizes(NamedTuple):
    n: int  # states
    m: int  # controls
    levels: int  # outputs of the policy
    applies: int  # whether the step turns those into the control, which otherwise they are
    noises: int
    sensors: int
    steps: int
    warm: int  # frames before time 0
    first_frame: int  # the adjoint ends here, as no weight has a part in earlier ones
    earliest: int  # the first step whose state has an adjoint: 1, unless the history's is wanted too
    learned_end: int  # from this step on, the adjoint passes through the weights but gives them no gradient
    origin: int  # points of a trajectory before time 0
    history_points: int
    control_points: int  # up to time 0, that are read
    term_count: int
    track_count: int
    next_state: int  # its first row among a step's outputs
    observed: int
    window: int  # rows of the carry that hold past observations
    windowed: int  # observed values that enter the window
    units: int  # of the cell
    activation: int
    seeded: int  # units that start from the oldest state
    has_cell: int
    layer_count: int  # of a network whose kernels are written out, the output layer last
    product_count: int  # layers with their mirror images, or those of a traced cell
    opening_count: int  # further layers, of a traced network's opening, whose rows are in the paths buffer
    weight_count: int
    parameters: int  # rows at the start of the paths buffer, which end each path's history
    parameters_at: int  # in a history
    tilts: int  # the last of those, on which a risk's level depends
    population: int
    common: int  # the last noises, which its members share


class FrameRows(NamedTuple):
    """Where each part of a frame starts. The adjoint frame has the same layout."""

    u: int
    noise: int
    sensor: int
    x: int  # followed by the other delay terms
    open_loop: int  # the inputs of an open-loop policy, or 0
    carry: int  # passes from step to step
    inputs: int
    hidden: int
    memory: int
    adjoints: int
    raw: int  # the network's outputs
    mirror: int  # how far on the mirror image of a sloped network's rows lies, or 0
    frame_size: int


class BufferRows(NamedTuple):
    """Where each part of the paths buffer starts, and then each part of the scratch buffer."""

    x_path: int
    u_path: int
    noise_path: int
    adj_paths: int  # an adjoint lies this many rows after its value
    adj: int
    out: int
    work: int
    ring: int  # the target's own rows


class Offsets(NamedTuple):
    """Into the integers up to `terminal`, and into the reals from there."""

    terms: int
    tracks: int
    maps: int
    observe: int
    step: int
    cell: int
    opening: int
    terminal: int
    numbers: int
    times: int
    centre: int
    inverse_scale: int
    bounds: int
    past_controls: int


class TargetSizes(NamedTuple):
    """What a target adds: the rows of a tile's buffers, and where in the integers its own records lie."""

    paths_size: int
    scratch_size: int
    layers: int
    block: int


class GraphPlaces(NamedTuple):
    """One traced function's constants, those that change with the step and those that don't, and index tables."""

    table: int
    table_stride: int
    first: int  # the step of the table's first row, which also serves those before it
    fixed: int
    indices: int
    work: int  # its first row of `work`
    kept: int  # whether its values are still there when its adjoint needs them
    last: int  # of its stages, between which a population's means are taken


class TermPlaces(NamedTuple):
    """A delay term: `size` rows of the frame at `target`, from the trajectory at `path`."""

    path: int
    components: int
    target: int
    size: int
    kind: int
    lag: int
    weights: int = 0
    weights_stride: int = 0
    first: int = 0  # the step of the weights' first row
    last_row: int = 0
    recursion: int = 0
    start: int = 0  # a memory is a weighted sum up to this step, and follows its recursion from there


class TrackPlaces(NamedTuple):
    """A further trajectory, at `path`, whose next point is a step's outputs from row `output` on."""

    path: int
    components: int
    output: int
    points: int  # up to time 0, that are read
    past: int  # where they lie
    drawn: int  # whether that is in each path's history, or among the reals


class Layer(NamedTuple):
    """frame[target:] = W @ frame[source:], for the frames from `first` on."""

    rows: int
    cols: int
    source: int
    target: int
    first: int
    weights: int
    rectified: int = 0  # whether its output goes through a ReLU
    rectified_source: int = 0  # whether its input has come through one
    repeats: int = 1  # inputs that it is applied to, which lie end to end, as do its outputs


class LayerStorage(NamedTuple):
    """The CPU sets the first three, and a GPU the rest."""

    gradient: int = 0
    flipped: int = 0  # whether the gradient is stored transposed
    loose: int = 0  # of its columns, as stored, that are in no panel
    packed: int = 0
    bands: int = 0  # that a warp takes at once
    packed_back: int = 0  # the same for the transpose
    bands_back: int = 0
    held: int = -1  # where in shared memory a block keeps its share, after four numbers that say which it is


class BlockPlaces(NamedTuple):
    """On a GPU. The last three say where in shared memory a buffer lies, or are -1 if it stays in device memory."""

    frame: int  # a row of scratch, as is `results`
    results: int
    first: int  # frame on the tape
    kept: int  # rows of a frame on the tape
    training: int
    reals_count: int
    packed_size: int  # of one policy's weights
    cluster: int
    holds: int  # whether any weights lie in shared memory
    trims: int  # whether a product leaves out the adjoints that are of no use
    scratch_at: int
    reals_at: int
    paths_at: int


class Phase(NamedTuple):
    """What every tile of a population does between two exchanges: the legs from `first` to `last` of its program."""

    first: int
    last: int
    taken: int  # rows of means that it starts from
    given: int  # rows that it leaves to be averaged


class Leg(NamedTuple):
    """One part of a frame's work. The frame is -1 for the start, and the one at the horizon for the end."""

    backward: int
    frame: int
    part: int


def _struct(*parts: Any) -> Any:
    """How a kernel reads the integers of these records, laid end to end."""
    return np.dtype([(name, np.int32) for part in parts for name in part._fields], align=True)


PLAN, LAYER = _struct(Sizes, FrameRows, BufferRows, Offsets, TargetSizes), _struct(Layer, LayerStorage)
GRAPH, TERM, TRACK, BLOCK = map(_struct, (GraphPlaces, TermPlaces, TrackPlaces, BlockPlaces))
PHASE, LEG = _struct(Phase), _struct(Leg)
LAYER_SIZE, TERM_SIZE, TRACK_SIZE = len(LAYER.names), len(TERM.names), len(TRACK.names)
PHASE_SIZE, LEG_SIZE = len(PHASE.names), len(LEG.names)

LAG, MEMORY, WEIGHTED, MATRIX = range(4)  # kinds of term
INDEPENDENT, GIVEN, EVEN = range(3)  # sources of the increments
STEP_SIZE, NOISE_SCALE, SIGN, PENALTY, RISK_SLOPE, RISK_LEVEL = range(6)  # reals at `plan.numbers`; then the tilts'
COST, SHORTFALL, APPLIED = range(3)  # rows of a step's outputs
OBJECTIVE, VIOLATION, WEIGHT, RESULT_ROWS = range(4)  # what a tile reports for each path
OPENING = -(2**30)  # as a step, for what a network computes once for each path
GRADIENT_FRAMES = 4  # a power of two: frames that the CPU adds to the gradient at once, while they are in cache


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
    first: int  # index in that stream of the launch's first path, or population
    count: int  # type: ignore[assignment]
    paired: int  # 1 if paths 2i and 2i + 1, or such populations, share a history and have opposite noise
    history_stride: int  # 0 if all paths share one history
    source: int  # of the increments
    risk: int
    backward: int
    recording: int  # whether every tile keeps its own trajectories and frames


@inline
def layer_at(tile: Tile, index: int) -> Any:
    return struct_at(tile.ints[tile.plan.layers + index * LAYER_SIZE :], LAYER)
