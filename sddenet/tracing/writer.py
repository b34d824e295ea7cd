"""Lines of tile source, with the loops and barriers that they need."""

from __future__ import annotations

from typing import NamedTuple


class Place(NamedTuple):
    buffer: str
    start: int
    size: int

    def at(self, size: int) -> str:
        return f"{self.buffer}[{self.start}{' + i' if self.size == size > 1 else ''}]"

    def part(self, start: int, size: int) -> Place:
        return Place(self.buffer, self.start + start, size)

    def overlaps(self, other: Place) -> bool:
        return self.buffer == other.buffer and -other.size < other.start - self.start < self.size

    def __str__(self) -> str:
        return f"{self.buffer}[{self.start}:]"


class Writer:
    """Puts statements of one size in one loop, and a barrier only where threads exchange rows.

    An access is recorded with its owner: in a loop, row `start + i` falls to the thread that has
    i, so two accesses are safe together if they start at the same row, or both have one thread.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.loop = 0
        self.reads: list[tuple[Place, int | None]] = []
        self.writes: list[tuple[Place, int | None]] = []

    def barrier(self) -> None:
        self.lines.append("sync()")
        self.loop, self.reads, self.writes = 0, [], []

    def _access(self, target: Place, sources: list[Place], size: int) -> None:
        def clash(place: Place, earlier: list[tuple[Place, int | None]]) -> bool:
            return any(
                place.overlaps(other) and not (size and its and (size == its == 1 or place.start == other.start))
                for other, its in earlier
            )

        if clash(target, self.reads + self.writes) or any(clash(source, self.writes) for source in sources):
            self.barrier()
        self.writes.append((target, size))
        self.reads += [(source, size) for source in sources]

    def each(self, target: Place, statement: str, sources: list[Place]) -> None:
        self._access(target, sources, target.size)
        if self.loop != target.size:
            self.lines.append(f"for i in features({target.size}):")
            self.loop = target.size
        self.lines.append(f"    {target.at(target.size)} {statement}")

    def call(self, function: str, target: Place, *args: object) -> None:
        sources = [arg for arg in args if isinstance(arg, Place)]
        alone = all(place.size == 1 for place in (target, *sources))  # one thread does it all
        self._access(target, sources, int(alone))
        self.lines.append(f"{function}({', '.join(map(str, (target, *args)))})")
        self.loop = 0
