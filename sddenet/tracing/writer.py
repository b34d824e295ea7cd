"""Lines of tile source, with the loops and barriers that they need."""

from __future__ import annotations

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

NEAR = 64  # rows


class Place(NamedTuple):
    buffer: str
    start: int
    size: int

    def at(self, size: int) -> str:
        return f"{self.buffer}[{self.start}{' + i' if self.size == size > 1 else ''}]"

    def part(self, start: int, size: int) -> Place:
        return Place(self.buffer, self.start + start, size)

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + self.size)

    def __str__(self) -> str:
        return f"{self.buffer}[{self.start}:]"


class Accesses:
    """Reads or writes since the last barrier, kept in order of their rows so that a search meets only overlaps."""

    def __init__(self) -> None:
        self.buffers: dict[str, dict[int, list[tuple[int, int]]]] = {}  # by size, each access's start and loop

    def add(self, place: Place, loop: int) -> None:
        entries, entry = self.buffers.setdefault(place.buffer, {}).setdefault(place.size, []), (place.start, loop)
        index = bisect_left(entries, entry)
        if entries[index : index + 1] != [entry]:
            entries.insert(index, entry)

    def clash(self, place: Place, loop: int) -> bool:
        """Whether another thread may have touched one of its rows. Loop 0 shares the rows in an unknown way."""
        for size, entries in self.buffers.get(place.buffer, {}).items():
            first, end = (bisect_left(entries, (row,)) for row in (place.start - size + 1, place.start + place.size))
            for start, its in entries[first:end]:
                if not (loop and its and (loop == its == 1 or start == place.start)):
                    return True
        return False

    def copy(self) -> Accesses:
        other = Accesses()
        for buffer, sizes in self.buffers.items():
            other.buffers[buffer] = {size: entries.copy() for size, entries in sizes.items()}
        return other


class Writer:
    """Puts statements of one size in one loop, and a barrier only where threads exchange rows.

    An access is recorded with its owner: in a loop, row `start + i` falls to the thread that has
    i, so two accesses are safe together if they start at the same row, or both have one thread.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.loop = 0
        self.reads, self.writes = Accesses(), Accesses()

    def continued(self) -> Writer:
        """For further lines, which may follow these without a barrier."""
        other = Writer()
        other.reads, other.writes = self.reads.copy(), self.writes.copy()
        return other

    def barrier(self) -> None:
        self.lines.append("sync()")
        self.loop, self.reads, self.writes = 0, Accesses(), Accesses()

    def _access(self, target: Place, sources: list[Place], size: int) -> None:
        if self.reads.clash(target, size) or any(self.writes.clash(place, size) for place in (target, *sources)):
            self.barrier()
        self.writes.add(target, size)
        for source in sources:
            self.reads.add(source, size)

    def each(self, target: Place, statement: str, sources: list[Place]) -> None:
        self._access(target, sources, target.size)
        if self.loop != target.size:
            self.lines.append(f"for i in features({target.size}):")
            self.loop = target.size
        self.lines.append(f"    {target.at(target.size)} {statement}")

    def call(self, function: str, target: Place, *args: object, across: bool = False) -> None:
        """A function that works `across` the paths shares even one row among threads."""
        sources = [arg for arg in args if isinstance(arg, Place)]
        alone = not across and all(place.size == 1 for place in (target, *sources))  # one thread does it all
        self._access(target, sources, int(alone))
        self.lines.append(f"{function}({', '.join(map(str, (target, *args)))})")
        self.loop = 0


class Sums:
    """Rows in which adjoints are summed. The first term is assigned, so few of them have to be cleared beforehand."""

    def __init__(self, regions: list[Place]) -> None:
        ends = {region.buffer: region.start + region.size for region in regions}
        self.blank = {buffer: np.ones(end, bool) for buffer, end in ends.items()}
        self.cleared = {buffer: np.zeros(end, bool) for buffer, end in ends.items()}

    def is_blank(self, place: Place) -> bool:
        return place.buffer in self.blank and bool(self.blank[place.buffer][place.rows].all())

    def ready(self, place: Place) -> Place:
        """To be read or added to."""
        if place.buffer in self.blank:
            self.cleared[place.buffer][place.rows] |= self.blank[place.buffer][place.rows]
            self.blank[place.buffer][place.rows] = False
        return place

    def adds(self, place: Place) -> bool:
        """Whether a term for all these rows must be added to them, as it is not their first."""
        if self.is_blank(place):
            self.blank[place.buffer][place.rows] = False
            return False
        self.ready(place)
        return True

    def to_clear(self) -> list[Place]:
        """Before any term. Runs that lie close together are joined, as each is a loop to compile."""
        places = []
        for buffer, cleared in self.cleared.items():
            rows = np.flatnonzero(cleared)
            for run in np.split(rows, np.flatnonzero(np.diff(rows) > NEAR) + 1) if len(rows) else ():
                places.append(Place(buffer, int(run[0]), int(run[-1] - run[0]) + 1))
        return places
