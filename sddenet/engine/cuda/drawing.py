"""Running a traced law on a card."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from sddenet.tracing.draws.program import Program

from .building import draws_kernel
from .simulator import Simulator

if TYPE_CHECKING:
    from .card import Card

RESIDENT = 4  # blocks for each processor
WORK_VALUES = 2**24
_sent: WeakKeyDictionary[Program, dict[int, tuple[Any, Any]]] = WeakKeyDictionary()  # its numbers and integers, by card


@dataclass(frozen=True)
class OnCard:
    """A drawer's `run`. Those of one card are equal, so its engines share a sampler's blocks."""

    index: int
    card: Card | Simulator = field(compare=False)

    def __call__(self, law: Program, key: tuple[int, int], paths: range) -> Any:
        card, xp, sent = self.card, self.card.xp, _sent.setdefault(law, {})
        if self.index not in sent:
            sent[self.index] = xp.asarray(law.numbers), xp.asarray(law.ints)
        kernel = draws_kernel(law.formulas, card.limits)
        width = kernel.tiling.width
        tiles, rows = -(-len(paths) // width), max(law.rows, 1)
        blocks = max(min(tiles, RESIDENT * card.limits.processors, WORK_VALUES // (rows * width)), 1)
        work, out = xp.empty(blocks * rows * width), xp.empty((tiles * width, law.size))
        card.reuse(work, False)
        card.load(kernel)(blocks, work, out, *sent[self.index], *key, paths.start, tiles, law.size, rows, blocks)
        return out[: len(paths)]
