"""The noise of a tile: increments from the host or counter-based Brownian ones, and the sensors' own."""

import math

from sddenet.kernels.language.elementary import log
from sddenet.kernels.language.primitives import (
    Real,
    Rows,
    Word,
    features,
    gather,
    horner,
    inline,
    is_single,
    like,
    sqrt,
    to_real,
    where,
)
from sddenet.kernels.layout import GIVEN, NOISE_SCALE, Job, Tile

SINE_SINGLE, SINE_DOUBLE = (
    tuple((-1) ** n * (math.pi / 2) ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(terms))
    for terms in (7, 12)
)
SENSOR_COUNTER = 5 * 2**29  # of step 0. A plan has under 2**31 rows, so the increments' counters stay below 2**30.


@inline
def _four_rounds(a: Word, b: Word, turns: tuple[int, int, int, int]) -> tuple[Word, Word]:
    for turn in turns:
        a = a + b
        b = ((b << turn) | (b >> (32 - turn))) ^ a
    return a, b


@inline
def threefry(key0: Word, key1: Word, a: Word, b: Word) -> tuple[Word, Word]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), on the counter (a, b)."""
    key2 = key0 ^ key1 ^ 0x1BD11BDA
    turns, next_turns = (13, 15, 26, 6), (17, 29, 16, 24)
    a, b = a + key0, b + key1
    for group in range(1, 6):
        a, b = _four_rounds(a, b, turns)
        key0, key1, key2 = key1, key2, key0
        turns, next_turns = next_turns, turns
        a, b = a + key0, b + key1 + group
    return a, b


@inline
def _quarter_sine(x: Real) -> Real:
    """sin(πx/2) on [-1, 1]."""
    return x * (horner(x * x, SINE_SINGLE) if is_single(x) else horner(x * x, SINE_DOUBLE))


@inline
def normal_pair(scale: Real, a: Word, b: Word) -> tuple[Real, Real]:
    """Two independent N(0, scale²) values from two random words, by Box and Muller's method."""
    radius = scale * sqrt(-2.0 * log((to_real(scale, a >> 1) + 0.5) * 0.5**31))
    angle = (to_real(scale, b >> 1) + 0.5) * 0.5**30 - 1.0  # a half turn; b's last bit picks the side
    return radius * _quarter_sine(angle), where((b & 1) == 0, radius, -radius) * _quarter_sine(1.0 - abs(angle))


@inline
def path_normals(job: Job, path: Word, scale: Real, counter: int) -> tuple[Real, Real]:
    """`path` counts from the launch's first. The second path of a pair gets the opposite of the first's."""
    path = path + job.first
    a, b = threefry(like(path, job.key0), like(path, job.key1), path >> job.paired, like(path, counter))
    return normal_pair(where((path & job.paired) == 0, scale, -scale), a, b)


@inline
def load_noise(tile: Tile, job: Job, given: Rows, path: Word) -> None:
    """Fill in the increments of every step. `path` counts from the launch's first."""
    plan = tile.plan
    out, count = tile.paths[plan.noise_path :], plan.steps * plan.noises
    if job.source == GIVEN:
        for i in features(count):
            out[i] = gather(given[i:], path * count)
        return
    scale = tile.reals[plan.numbers + NOISE_SCALE]
    for i in features((count + 1) // 2):
        out[2 * i], out[2 * i + 1] = path_normals(job, path, scale, i)


@inline
def step_noise(tile: Tile, job: Job, frame: Rows, path: Word, k: int) -> None:
    """Put in the frame the increment of step k, which is zero outside the horizon, and the sensors' normals."""
    plan, one = tile.plan, like(tile.reals[0], 1.0)
    for i in features(plan.noises):
        inside = 0 <= k < plan.steps
        frame[plan.noise + i] = tile.paths[plan.noise_path + k * plan.noises + i] if inside else like(one, 0.0)
    pairs = (plan.sensors + 1) // 2
    for i in features(pairs):
        first, second = path_normals(job, path, one, SENSOR_COUNTER + k * pairs + i)
        frame[plan.sensor + 2 * i] = first
        if 2 * i + 1 < plan.sensors:
            frame[plan.sensor + 2 * i + 1] = second


@inline
def noise_adjoint(tile: Tile, adj: Rows, k: int) -> None:
    """If it is wanted, the adjoint of step k's increment takes the increment's place."""
    plan = tile.plan
    for i in features(plan.noises if plan.earliest <= 0 else 0):
        tile.paths[plan.noise_path + k * plan.noises + i], adj[plan.noise + i] = adj[plan.noise + i], 0.0
