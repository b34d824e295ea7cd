"""Drawing histories, noise and parameters for a tile, in float64, by the instructions of a traced method.

One kernel serves every method with the same formulas. An instruction applies one operation to *items* of four
integers, a target and three more. They come in runs, which threads share out, and within a run each may read the last.

    NORMAL    rows target and target + 1, from the counter a
    UNIFORM   likewise, one row
    STORED    numbers[b + operand a], where that operand is below c
    SEARCH    how many of the c numbers from b on are at most operand a
    GIVE      number `target` of the path's draw is operand a
    FORMULA   and the codes after it: one of the kernel's formulas, of the operands a, b and c

A path's numbers depend only on the key and its own number.
"""

from collections.abc import Callable

import numpy as np

from .language.elementary import exp
from .language.primitives import (
    Real,
    Rows,
    Word,
    anywhere,
    features,
    gather,
    inline,
    like,
    path_in_tile,
    scatter,
    struct_at,
    sync,
    to_real,
    to_word,
    where,
)
from .rollout.noise import normal_pair, threefry

NORMAL, UNIFORM, STORED, SEARCH, GIVE, FORMULA = range(6)
INSTRUCTION = np.dtype([(name, np.int32) for name in ("code", "runs", "length", "start")], align=True)
INSTRUCTION_SIZE = INSTRUCTION.itemsize // 4
NEGLIGIBLE = 1e-18  # a chance that ends a count, as rounding may keep the sum of all of them below a uniform number


@inline
def poisson(chance: Real, rate: Real) -> Real:
    """The least count whose cumulative chance reaches `chance`."""
    term, count, k = exp(-rate), like(rate, 0.0), 1
    left = chance - term
    going = left > 0.0
    while anywhere(going):
        count, term, k = where(going, count + 1.0, count), term * rate * (1.0 / k), k + 1
        left = left - term
        going = (left > 0.0) & ((term > NEGLIGIBLE) | (count < rate))
    return count


@inline
def _search(table: Rows, count: int, value: Real) -> Real:
    found, stride = like(value, 0.0), 1
    while 2 * stride <= count:
        stride *= 2
    while 0 < stride <= count:
        further = where(found + stride > count, count, found + stride)
        found, stride = where(gather(table, to_word(further - 1.0)) <= value, further, found), stride // 2
    return found


@inline
def _operand(work: Rows, numbers: Rows, place: int) -> Real:
    return work[place] if place >= 0 else numbers[-1 - place]


@inline
def draw_tile(
    formula: Callable[..., Real], work: Rows, out: Rows, numbers: Rows, program: Rows,
    key0: int, key1: int, first: int, size: int,
) -> None:  # fmt: skip
    """For the paths from number `first` on. `out` takes `size` numbers for each."""
    own: Word = path_in_tile(work)
    one = like(numbers[0], 1.0)
    for index in range(program[0]):
        instruction = struct_at(program[1 + index * INSTRUCTION_SIZE :], INSTRUCTION)
        code, length, items = instruction.code, instruction.length, program[instruction.start :]
        for run in features(instruction.runs):
            for j in range(length):
                item = items[4 * (run * length + j) :]
                if code <= UNIFORM:
                    high, low = threefry(like(own, key0), like(own, key1), own + first, like(own, item[1]))
                    if code == NORMAL:
                        work[item[0]], work[item[0] + 1] = normal_pair(one, high, low)
                    else:
                        work[item[0]] = (to_real(one, high >> 1) + (to_real(one, low >> 11) + 0.5) * 0.5**21) * 0.5**31
                    continue
                a = _operand(work, numbers, item[1])
                if code >= FORMULA:
                    b, c = _operand(work, numbers, item[2]), _operand(work, numbers, item[3])
                    work[item[0]] = formula(code - FORMULA, a, b, c)
                elif code == GIVE:
                    scatter(out[item[0] :], own * size, a)
                elif code == STORED:  # only NaN can be out of range
                    work[item[0]] = gather(numbers[item[2] :], to_word(where((a >= 0.0) & (a < item[3]), a, 0.0)))
                else:
                    work[item[0]] = _search(numbers[item[2] :], item[3], a)
        sync()
