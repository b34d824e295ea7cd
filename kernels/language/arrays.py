"""Kernels behind traced indexing, broadcasting, sums, products, extrema and interpolation."""

from .primitives import Real, Rows, anywhere, features, inline, like, to_index, where


@inline
def sum_groups(out: Rows, source: Rows, table: Rows, count: int, keep: bool) -> None:
    """out[i] (+)= Σ source[table[j]] for table[i] <= j < table[i + 1]. Its adjoint is itself."""
    for i in features(count):
        total = out[i] if keep else like(out[i], 0.0)
        for j in range(table[i], table[i + 1]):
            total += source[table[j]]
        out[i] = total


@inline
def pick_forward(out: Rows, source: Rows, index: Rows, count: int) -> None:
    """out = source[index], for an index that may change from step to step."""
    for i in features(count):
        out[i] = source[to_index(index[i])]


@inline
def pick_adjoint(adj_source: Rows, adj_out: Rows, index: Rows, count: int) -> None:
    """One thread does it all, as an index may repeat."""
    for _ in features(1):
        for i in range(count):
            adj_source[to_index(index[i])] += adj_out[i]


@inline
def contract(
    out: Rows, a: Rows, a_row: int, a_col: int, b: Rows, b_row: int, b_col: int,
    rows: int, depth: int, cols: int, seed: int,
) -> None:  # fmt: skip
    """out = a @ b, where each path may have matrices of its own.

    If `seed` is 1 or 2, then a or b is an adjoint: the product is added to `out`, and the
    adjoint's zeros contribute nothing, even against NaN.
    """
    for cell in features(rows * cols):
        i = cell // cols
        left, right = a[i * a_row :], b[(cell - i * cols) * b_col :]
        total = out[cell] if seed else like(left[0], 0.0)
        for k in range(depth):
            p, q = left[k * a_col], right[k * b_row]
            total += where((p if seed == 1 else q) == 0.0, 0.0, p * q) if seed else p * q
        out[cell] = total


@inline
def shared_product(
    out: Rows, out_row: int, out_col: int, a: Rows, a_row: int, a_col: int, b: Rows, b_row: int, b_col: int,
    rows: int, depth: int, cols: int, keep: bool,
) -> None:  # fmt: skip
    """out (+)= a @ b, where all paths share a. Four rows go at once, whose sums do not wait for each other."""
    blocks = (rows + 3) // 4
    for cell in features(blocks * cols):
        j = cell // blocks
        i, right, target = 4 * (cell - j * blocks), b[j * b_col :], out[j * out_col :]
        a0, a1 = a[i * a_row :], a[min(i + 1, rows - 1) * a_row :]
        a2, a3 = a[min(i + 2, rows - 1) * a_row :], a[min(i + 3, rows - 1) * a_row :]
        s0 = s1 = s2 = s3 = like(right[0], 0.0)
        for k in range(depth):
            value, at = right[k * b_row], k * a_col
            s0, s1, s2, s3 = s0 + a0[at] * value, s1 + a1[at] * value, s2 + a2[at] * value, s3 + a3[at] * value
        for row in range(i, min(i + 4, rows)):
            target[row * out_row] = target[row * out_row] + s0 if keep else s0
            s0, s1, s2 = s1, s2, s3


@inline
def largest_forward(out: Rows, source: Rows, count: int, length: int) -> None:
    """The largest of each run of `length` rows."""
    for i in features(count):
        best = source[i * length]
        for j in range(1, length):
            value = source[i * length + j]
            best = where((value > best) | (value != value), value, best)
        out[i] = best


@inline
def largest_adjoint(adj_source: Rows, adj_out: Rows, out: Rows, source: Rows, count: int, length: int) -> None:
    """Of equal values, the first takes the whole adjoint."""
    for i in features(count):
        left = adj_out[i]
        for j in range(i * length, (i + 1) * length):
            adj_source[j] += where(source[j] == out[i], left, 0.0)
            left = where(source[j] == out[i], 0.0, left)


@inline
def interpolate(x: Real, knots: Rows, values: Rows, count: int) -> tuple[Real, Real]:
    """np.interp and its slope."""
    value, slope = where(x != x, x, values[0]), like(x, 0.0)
    for j in range(1, count):
        rise = (values[j] - values[j - 1]) / (knots[j] - knots[j - 1])
        inside, beyond = x >= knots[j - 1], x >= knots[j]
        line = values[j - 1] + rise * (x - knots[j - 1])
        if anywhere(line != line):  # an infinite knot or value: NumPy goes from the other end, or takes a level piece
            line = where(line == line, line, values[j] + rise * (x - knots[j]))
            line = where((x == knots[j - 1]) | (values[j] == values[j - 1]), values[j - 1], line)
        value = where(beyond, values[j], where(inside, line, value))
        slope = where(beyond, 0.0, where(inside, rise, slope))
    return value, slope
