"""Barriers go where two threads could touch one row, and nowhere else."""

import numpy as np

from sddenet.tracing.writer import Accesses, Place


def owners(place, loop):
    """Each row's thread, or None where it is not known."""
    return {(place.buffer, place.start + i): i if loop else None for i in range(place.size)}


def test_a_clash_is_a_row_that_two_threads_touch():
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(300):
        accesses, earlier = Accesses(), []
        for _ in range(12):
            place = Place("ab"[rng.integers(2)], int(rng.integers(24)), int(rng.integers(1, 6)))
            loop = place.size * int(rng.random() < 0.8)
            mine = owners(place, loop)
            shared = [(mine[row], rows[row]) for rows in earlier for row in rows.keys() & mine.keys()]
            expected = any(a is None or a != b for a, b in shared)
            assert accesses.clash(place, loop) == accesses.copy().clash(place, loop) == expected
            outcomes.add((bool(shared), expected))
            accesses.add(place, loop)
            earlier.append(mine)
    assert len(outcomes) == 3
