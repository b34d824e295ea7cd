"""Brownian increments that cover their distribution more evenly than independent ones do.

Each path alone is a Brownian motion. It is built from coarse to fine: first its end, then its middle given both ends,
and so on. The first normals, which decide most of its shape, come from a Korobov lattice, in an order that makes every
aligned run of 2^k draws a whole lattice (Hickernell, Hong, L'Ecuyer and Lemieux, 2000). Each 512 draws get a random
shift of their own: a longer lattice misses some product of two normals altogether, and biases a whole round.
"""

from sddenet.kernels.language.primitives import Real, Rows, Word, features, inline, like, sqrt, sync, where
from sddenet.kernels.layout import NOISE_SCALE, Job, Tile

from .noise import normal_pair, threefry

EVEN_PAIRS = 32  # of normals that come from the lattice; the rest are independent
LATTICE_BITS = 9
MULTIPLIER = 179  # the best of all for the normals' second and fourth moments
SHIFTS = 2**31  # no draw has a number from here on, so their random words can shift the lattices


@inline
def _reversed_bits(word: Word) -> Word:
    word = ((word & 0x55555555) << 1) | ((word >> 1) & 0x55555555)
    word = ((word & 0x33333333) << 2) | ((word >> 2) & 0x33333333)
    word = ((word & 0x0F0F0F0F) << 4) | ((word >> 4) & 0x0F0F0F0F)
    word = ((word & 0x00FF00FF) << 8) | ((word >> 8) & 0x00FF00FF)
    return (word << 16) | (word >> 16)


@inline
def _normals(job: Job, draw: Word, scale: Real, index: int) -> tuple[Real, Real]:
    """A draw's pair number `index`."""
    key0, key1, counter = like(draw, job.key0), like(draw, job.key1), like(draw, index)
    a, b = threefry(key0, key1, (draw >> LATTICE_BITS) + SHIFTS if index < EVEN_PAIRS else draw, counter)
    if index < EVEN_PAIRS:
        point = _reversed_bits(draw)
        for _ in range(index):
            point = point * (MULTIPLIER * MULTIPLIER)
        a, b = a + point, b + point * MULTIPLIER
        b = where((b >> 31) == 0, b << 1, (b << 1) ^ 0xFFFFFFFF)  # so that the angle goes once round as b grows
    return normal_pair(scale, a, b)


@inline
def _split(tile: Tile, out: Rows, stride: int, item: int, normal: Real) -> None:
    """Share a stretch's increment between its first `stride` steps and the rest. Each lies at its first step."""
    plan = tile.plan
    start = item // plan.noises * 2 * stride
    left, right = like(normal, stride), like(normal, min(stride, plan.steps - start - stride))
    first = start * plan.noises + item % plan.noises
    whole = out[first]
    part = whole * left / (left + right) + sqrt(left * right / (left + right)) * normal
    out[first], out[first + stride * plan.noises] = part, whole - part


@inline
def load_even_noise(tile: Tile, job: Job, path: Word) -> None:
    """Fill in the increments of every step. `path` counts from the launch's first."""
    plan, out = tile.plan, tile.paths[tile.plan.noise_path :]
    path = path + job.first
    scale = tile.reals[plan.numbers + NOISE_SCALE]
    draw, scale = path >> job.paired, where((path & job.paired) == 0, scale, -scale)
    used = (plan.noises + 1) // 2
    for i in features(used):
        out[2 * i], out[2 * i + 1] = _normals(job, draw, scale * sqrt(like(scale, plan.steps)), i)
    sync()
    stride = 1
    while 2 * stride < plan.steps:
        stride *= 2
    while stride > 0:
        items = (plan.steps + stride - 1) // (2 * stride) * plan.noises
        for i in features((items + 1) // 2):
            first, second = _normals(job, draw, scale, used + i)
            _split(tile, out, stride, 2 * i, first)
            if 2 * i + 1 < items:
                _split(tile, out, stride, 2 * i + 1, second)
        sync()
        used += (items + 1) // 2
        stride //= 2
