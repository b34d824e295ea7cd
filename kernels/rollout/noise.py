"""The random inputs of a tile: histories from the host, and counter-based Brownian increments."""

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
from sddenet.kernels.layout import NOISE_SCALE, Job, Tile

SINE_SINGLE, SINE_DOUBLE = (
    tuple((-1) ** n * (math.pi / 2) ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(terms))
    for terms in (7, 12)
)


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
def load_noise(tile: Tile, job: Job, given: Rows, path: Word) -> None:
    """Fill in the increments of every step. `path` counts from the launch's first."""
    plan = tile.plan
    out, count = tile.paths[plan.noise_path :], plan.steps * plan.noises
    if job.given_noise:
        for i in features(count):
            out[i] = gather(given[i:], path * count)
        return
    path = path + job.first
    scale = tile.reals[plan.numbers + NOISE_SCALE]
    scale = where((path & job.paired) == 0, scale, -scale)
    for i in features((count + 1) // 2):
        a, b = threefry(like(path, job.key0), like(path, job.key1), path >> job.paired, like(path, i))
        out[2 * i], out[2 * i + 1] = normal_pair(scale, a, b)


@inline
def load_history(tile: Tile, job: Job, history: Rows, path: Word) -> None:
    """Fill in the trajectories up to time 0. X is constant before its history starts."""
    plan = tile.plan
    start, earlier = (path >> job.paired) * job.history_stride, plan.origin + 1 - plan.history_points
    for j in features(plan.origin + 1):
        for i in range(plan.n):
            tile.paths[plan.x_path + j * plan.n + i] = gather(history[max(j - earlier, 0) * plan.n + i :], start)
    for i in features((plan.origin + 1) * plan.m):
        tile.paths[plan.u_path + i] = tile.reals[plan.past_controls + i]
