"""Reading a trajectory between its points, where each path has an age of its own.

`places` holds the trajectory's first row, and the greatest age, which is at least one. `point` is its latest point.
Component i always falls to the same thread, as in `rollout.delays`, so the adjoints do not race.
"""

from .primitives import Real, Rows, Word, add_to_row, features, inline, like, rint, row_of_each, to_word, where


@inline
def _between(age: Real, places: Rows, count: int) -> tuple[Word, Real]:
    """The older of the two points, in rows after the oldest that may be read, and its share. NaN stays NaN."""
    last = like(age, places[1] - 1)
    whole = where(rint(age) > age, rint(age) - 1.0, rint(age))
    whole = where(whole > 0.0, where(whole < last, whole, last), 0.0)
    return to_word(last - whole) * count, age - whole


@inline
def lookup_forward(out: Rows, age: Rows, past: Rows, point: int, places: Rows, count: int) -> None:
    oldest = places[0] + (point - places[1]) * count
    for i in features(count):
        row, share = _between(age[i], places, count)
        older, newer = row_of_each(past[oldest + i :], row), row_of_each(past[oldest + count + i :], row)
        out[i] = newer + share * (older - newer)


@inline
def lookup_adjoint(adj_past: Rows, adj_out: Rows, age: Rows, point: int, places: Rows, count: int) -> None:
    oldest = places[0] + (point - places[1]) * count
    for i in features(count):
        row, share = _between(age[i], places, count)
        to_older = where(adj_out[i] == 0.0, 0.0, share * adj_out[i])
        add_to_row(adj_past[oldest + i :], row, to_older)
        add_to_row(adj_past[oldest + count + i :], row, adj_out[i] - to_older)


@inline
def lookup_age_adjoint(
    adj_age: Rows, adj_out: Rows, age: Rows, past: Rows, point: int, places: Rows, count: int
) -> None:
    oldest = places[0] + (point - places[1]) * count
    for i in features(count):
        row = _between(age[i], places, count)[0]
        slope = row_of_each(past[oldest + i :], row) - row_of_each(past[oldest + count + i :], row)
        adj_age[i] += where(adj_out[i] == 0.0, 0.0, adj_out[i] * slope)
