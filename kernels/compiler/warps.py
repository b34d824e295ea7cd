"""Machine code for `kernels.warps`, written for one tiling of block.

Thread (g, t) of a warp is its lane 4 g + t. Of a band's strip it holds (g, t), (g + 8, t), (g, t + 4)
and (g + 8, t + 4). Of a right side's 8 × 8 square it holds (t, g) and (t + 4, g), and of their product
(g, 2 t), (g, 2 t + 1), (g + 8, 2 t) and (g + 8, 2 t + 1). That is the layout of PTX's mma.m16n8k8.

Tensor cores read 11 bits of a float32. Each factor is therefore split into a high and a low part, and
three of the four products are kept. Their sums are rounded toward zero, so
they add up only two strips at a time. Without them, threads exchange their factors by shuffles.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from sddenet.kernels.targets.cuda.warps import BAND, PATCH_COLS, STRIP, WARP, Tiling

from .lanes import ELEMENTS, FUSE, INT32, INT64, call

FLOAT = ir.FloatType()
FOUR = ir.LiteralStructType([FLOAT] * 4)
HIGH_BITS = -(2**13)
Numbers = list[Any]


class Warp:
    """Writes the body of one function."""

    def __init__(self, builder: Any, tiling: Tiling) -> None:
        self.builder, self.tiling, self.width = builder, tiling, tiling.width
        self.real, self.size = ELEMENTS[tiling.element]
        self.zero, self.lane = self.real(0.0), builder.urem(call(builder, "thread_index", INT64), INT64(WARP))
        self.g, self.t = builder.udiv(self.lane, INT64(4)), builder.urem(self.lane, INT64(4))

    def index(self, *terms: Any) -> Any:
        """The sum of terms, each a number or a tuple of factors."""
        products = (term if isinstance(term, tuple) else (term,) for term in terms)
        factors = ([INT64(x) if isinstance(x, int) else x for x in product] for product in products)
        return functools.reduce(self.builder.add, (functools.reduce(self.builder.mul, part) for part in factors))

    def below(self, a: Any, b: Any) -> Any:
        return self.builder.icmp_signed("<", self.index(a), b)

    def _vector(self, base: Any, at: Any, count: int) -> Any:
        return self.builder.bitcast(self.builder.gep(base, [at]), ir.VectorType(self.real, count).as_pointer())

    def load(self, base: Any, at: Any, count: int, *, constant: bool = False) -> Numbers:
        vector = self.builder.load(self._vector(base, at, count), align=min(16, count * self.size))
        if constant:
            vector.set_metadata("invariant.load", self.builder.module.add_metadata([]))
        return [self.builder.extract_element(vector, INT32(i)) for i in range(count)]

    def load_if(self, valid: Any, base: Any, at: Any, count: int) -> Numbers:
        """Zeros in place of what lies past the end, which may be NaN."""
        numbers = self.load(base, self.builder.select(valid, at, INT64(0)), count)
        return [self.builder.select(valid, number, self.zero) for number in numbers]

    def store(self, base: Any, at: Any, numbers: Numbers, keep: Any = cgutils.false_bit) -> None:
        builder, slots = self.builder, self.slots(numbers)
        with builder.if_then(keep):
            self.add(slots, self.load(base, at, len(numbers)))
        vector = ir.Constant(ir.VectorType(self.real, len(numbers)), ir.Undefined)
        for i, number in enumerate(self.read(slots)):
            vector = builder.insert_element(vector, number, INT32(i))
        builder.store(vector, self._vector(base, at, len(numbers)), align=min(16, len(numbers) * self.size))

    def slots(self, numbers: Numbers) -> list[Any]:
        return [cgutils.alloca_once_value(self.builder, number) for number in numbers]

    def read(self, slots: list[Any]) -> Numbers:
        return [self.builder.load(slot) for slot in slots]

    def add(self, slots: list[Any], numbers: Numbers) -> None:
        for slot, number in zip(slots, numbers, strict=True):
            self.builder.store(self.builder.fadd(self.builder.load(slot), number, flags=FUSE), slot)

    def add_outer(self, slots: list[Any], left: Numbers, right: Numbers) -> None:
        self.add(slots, [self.builder.fmul(a, b, flags=FUSE) for a in left for b in right])

    def shuffle(self, number: Any, lane: Any) -> Any:
        """`number` as that lane has it."""
        builder, words = self.builder, ir.VectorType(INT32, self.size // 4)
        bits = builder.bitcast(number, words)
        for i in map(INT32, range(words.count)):
            word = call(builder, "shuffle", INT32, builder.extract_element(bits, i), builder.trunc(lane, INT32))
            bits = builder.insert_element(bits, word, i)
        return builder.bitcast(bits, self.real)

    def _split(self, numbers: Numbers, rounded: bool) -> tuple[Numbers, Numbers]:
        builder = self.builder
        bits = (builder.add(builder.bitcast(number, INT32), INT32(rounded * 2**12)) for number in numbers)
        high = [builder.bitcast(builder.and_(word, INT32(HIGH_BITS)), FLOAT) for word in bits]
        return high, [builder.fsub(number, part) for number, part in zip(numbers, high, strict=True)]

    def accumulate(
        self, sums: list[list[Any]], left: list[list[Numbers]], right: list[list[Numbers]], packed: bool
    ) -> None:
        """sums[band][square] += Σ left[strip][band] @ right[strip][square].

        Rounding one side's high parts leaves the dropped product without a bias. The other side's
        are used as they were loaded, so that is the side whose registers are in order: the left, if `packed`.
        """
        cells = list(itertools.product(range(len(sums)), range(len(sums[0]))))
        if not self.tiling.tensor_cores:
            for (bands, squares), half, t in itertools.product(zip(left, right, strict=True), range(2), range(4)):
                a = [[self.shuffle(x, self.index((self.g, 4), t)) for x in band[2 * half :][:2]] for band in bands]
                b = [[self.shuffle(square[half], self.index((self.t, 8), t + i)) for i in (0, 4)] for square in squares]
                for m, n in cells:
                    self.add_outer(sums[m][n], a[m], b[n])
            return
        highs_and_lows = [
            ([self._split(band, not packed) for band in bands], [self._split(square, packed) for square in squares])
            for bands, squares in zip(left, right, strict=True)
        ]
        for m, n in cells:
            total = [self.zero] * 4
            for (i, j), (lefts, rights) in itertools.product(((1, 0), (0, 1), (0, 0)), highs_and_lows):
                result = call(self.builder, "mma", FOUR, *lefts[m][i], *rights[n][j], *total)
                total = [self.builder.extract_value(result, place) for place in range(4)]
            self.add(sums[m][n], total)

    def cases(self, bands: Any) -> Iterator[int]:
        """A branch for each number of bands, so that every sum has a register. A constant leaves only its own."""
        done = self.builder.append_basic_block("done")
        switch = self.builder.switch(bands, done)
        for count in range(1, self.tiling.most_bands + 1):
            case = self.builder.append_basic_block(f"bands{count}")
            switch.add_case(INT64(count), case)
            self.builder.position_at_end(case)
            yield count
            self.builder.branch(done)
        self.builder.position_at_end(done)


def _stream(
    warp: Warp, packed: Any, b: Any, depth: Any, bands: int, paths: tuple[Any, int], use: Callable[..., None]
) -> None:
    """Hand `use` the strips, two at a time, with the thread's `paths` (first, count) of their rows of b.

    Strips are fetched some way ahead of their use, as they may come from far away.
    """
    builder, group = warp.builder, max(warp.tiling.ahead // bands // 2 * 2, 4)
    strips = builder.udiv(warp.index(depth, STRIP - 1), INT64(STRIP))

    def fetch(strip: Any, band: int) -> Numbers:
        place = warp.index((band, strips), strip)
        return warp.load(packed, warp.index((place, BAND * STRIP), (warp.lane, 4)), 4, constant=not warp.tiling.held)

    def work(first: Any, chosen: range, guarded: bool) -> None:
        def row(strip: int, half: int) -> Numbers:
            k = warp.index((first, STRIP), strip * STRIP + 4 * half, warp.t)
            at = warp.index((k, warp.width), paths[0])
            return warp.load_if(warp.below(k, depth), b, at, paths[1]) if guarded else warp.load(b, at, paths[1])

        left = [[warp.read(slots) for slots in held[strip]] for strip in chosen]
        use(left, [[row(strip, 0), row(strip, 1)] for strip in chosen])

    held = [[warp.slots(fetch(strip, band)) for band in range(bands)] for strip in range(group)]
    whole = builder.udiv(depth, INT64(group * STRIP))
    with cgutils.for_range(builder, whole) as turn:
        first = warp.index((turn.index, group))
        for pair in (range(strip, strip + 2) for strip in range(0, group, 2)):
            work(first, pair, False)
            for strip, band in itertools.product(pair, range(bands)):
                for slot, number in zip(held[strip][band], fetch(warp.index(first, group + strip), band), strict=True):
                    builder.store(number, slot)
    first = warp.index((whole, group))
    for strip in range(group):
        with builder.if_then(warp.below(warp.index(first, strip), strips)):
            work(first, range(strip, strip + 1), True)


def _multiply_wide(warp: Warp, bands: int, packed: Any, b: Any, depth: Any) -> tuple[Any, list[Numbers]]:
    """Column g of square n is path g * squares + n, so that a thread's paths are adjacent."""
    squares = warp.width // 8
    sums = [[warp.slots([warp.zero] * 4) for _ in range(squares)] for _ in range(bands)]

    def use(left: Any, rows: Any) -> None:
        warp.accumulate(sums, left, [[list(square) for square in zip(*pair, strict=True)] for pair in rows], True)

    _stream(warp, packed, b, depth, bands, (warp.index((warp.g, squares)), squares), use)
    rows = [[square[2 * half + i] for i in range(2) for square in band] for band in sums for half in range(2)]
    return warp.index((warp.t, 2 * squares)), [warp.read(row) for row in rows]


def _multiply_narrow(warp: Warp, bands: int, packed: Any, b: Any, depth: Any) -> tuple[Any, list[Numbers]]:
    """Too few paths for the tensor cores: four threads each take a quarter of a row's sum."""
    builder, width = warp.builder, warp.width
    sums = [warp.slots([warp.zero] * 2 * width) for _ in range(bands)]

    def use(left: Any, rows: Any) -> None:
        for (strip, pair), half in itertools.product(zip(left, rows, strict=True), range(2)):
            for slots, band in zip(sums, strip, strict=True):
                warp.add_outer(slots, band[2 * half :][:2], pair[half])

    _stream(warp, packed, b, depth, bands, (0, width), use)
    for distance, slots in itertools.product((1, 2), sums):
        warp.add(slots, [warp.shuffle(x, builder.xor(warp.lane, INT64(distance))) for x in warp.read(slots)])
    return warp.index((warp.t, width)), [warp.read(slots[half * width :][:width]) for slots in sums for half in (0, 1)]


def warp_multiply(warp: Warp, out: Any, packed: Any, b: Any, rows: Any, depth: Any, bands: Any, keep: Any) -> None:
    builder, multiply = warp.builder, _multiply_wide if warp.width >= 8 else _multiply_narrow
    for count in warp.cases(bands):
        path, results = multiply(warp, count, packed, b, depth)
        for index, numbers in enumerate(results):
            row = warp.index(8 * index, warp.g)
            with builder.if_then(builder.and_(warp.below(row, rows), warp.below(path, INT64(warp.width)))):
                warp.store(out, warp.index((row, warp.width), path), numbers, cgutils.is_true(builder, keep))


def _patch(
    warp: Warp, bands: int, left: Any, rows: Any, right: Any, cols: Any, jump: Any, start: Any, stop: Any
) -> Any:
    """A turn takes 16 paths as two strips. A thread's four adjacent paths stand for its four places in them."""
    builder, width, run = warp.builder, warp.width, min(warp.width, 4)
    sums = [[warp.slots([warp.zero] * 4) for _ in range(PATCH_COLS // 8)] for _ in range(bands)]

    def four_paths(base: Any, count: Any, eighth: int, first: Any) -> Numbers:
        row = warp.index(8 * eighth, warp.g)
        row, numbers = builder.select(warp.below(row, count), row, INT64(0)), []
        for offset in range(0, 4, run):
            path = warp.index(first, (warp.t, 4), offset)
            at = warp.index((builder.udiv(path, INT64(width)), jump), builder.urem(path, INT64(width)), (row, width))
            whole = width % 16 == 0
            numbers += warp.load(base, at, run) if whole else warp.load_if(warp.below(path, stop), base, at, run)
        return numbers

    with cgutils.for_range_slice(builder, start, stop, INT64(16)) as (first, _):
        a = [four_paths(left, rows, eighth, first) for eighth in range(2 * bands)]
        b = [four_paths(right, cols, eighth, first) for eighth in range(PATCH_COLS // 8)]
        warp.accumulate(
            sums,
            [[[a[2 * m + half][k + i] for i in (0, 1) for half in (0, 1)] for m in range(bands)] for k in (0, 2)],
            [[square[k : k + 2] for square in b] for k in (0, 2)],
            False,
        )
    return sums


def outer_products(
    warp: Warp, out: Any, out_row: Any, left: Any, rows: Any, right: Any, cols: Any, *paths: Any
) -> None:
    builder = warp.builder
    for bands in warp.cases(builder.udiv(warp.index(rows, BAND - 1), INT64(BAND))):
        sums = _patch(warp, bands, left, rows, right, cols, *paths)
        for m, n, place in itertools.product(range(bands), range(PATCH_COLS // 8), range(4)):
            i, j = warp.index(BAND * m + place // 2 * 8, warp.g), warp.index(8 * n + place % 2, (warp.t, 2))
            with builder.if_then(builder.and_(warp.below(i, rows), warp.below(j, cols))):
                builder.store(builder.load(sums[m][n][place]), builder.gep(out, [warp.index((i, out_row), j)]))
