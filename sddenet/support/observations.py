"""Observed series as users hold them: arrays, lists and tables. pandas is known by its interface, and not imported."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from .checks import Array


class Observations(NamedTuple):
    paths: list[Array]  # each (times, components), in float64
    names: list[str] | None  # of the components, if a table gave them
    single: bool  # whether the data had no axis of paths


def _columns(data: Any) -> list[tuple[str, Any]] | None:
    """Of a DataFrame, a dictionary or a structured array."""
    if hasattr(data, "items") and (isinstance(data, Mapping) or hasattr(data, "columns")):
        return [(str(name), column) for name, column in data.items()]
    names = getattr(getattr(data, "dtype", None), "names", None)
    return [(name, data[name]) for name in names] if names else None


def _index(data: Any) -> Any:
    return data.index if hasattr(data, "iloc") else None


def _numbers(name: str, values: Any, remedy: str = "") -> Array:
    """As float64, with NaN for whatever is missing."""
    with suppress(TypeError, ValueError):
        if values is not None and np.asarray(values).dtype.kind in "biufO":
            if hasattr(values, "iloc"):
                return np.asarray(values.astype("Float64").to_numpy(dtype=float, na_value=np.nan))
            return np.asarray(np.ma.filled(np.ma.asarray(values, float), np.nan))
    held = f"of type {values.dtype}" if hasattr(values, "dtype") else repr(values)[:60]
    raise TypeError(f"{name} must be real numbers, in an array or a table, and is {held}.{remedy}")


def _chosen(name: str, columns: list[tuple[str, Any]], wanted: Sequence[str]) -> list[tuple[str, Any]]:
    """By name if all are there, and otherwise in their order, unless a name contradicts that."""
    have, want = ([text.strip().lower() for text in texts] for texts in ([label for label, _ in columns], wanted))
    if len(set(want)) < len(want):  # only their case tells them apart
        have, want = [label for label, _ in columns], list(wanted)
    if all(have.count(label) == 1 for label in want) and len(set(want)) == len(want):
        return [columns[have.index(label)] for label in want]
    if len(have) == len(want) and all(own == label or own not in want for own, label in zip(have, want, strict=True)):
        return columns
    shown = ", ".join(label for label, _ in columns[:8]) + ", …" * (len(columns) > 8)
    raise ValueError(
        f"{name} has the columns {shown}, and needs {', '.join(wanted)}, with a row for each time. "
        "Rename them, or select as many columns in that order."
    )


def _require_oldest_first(name: str, index: Any) -> None:
    labels = np.asarray(index)
    if labels.dtype.kind == "O":  # dates that were left as text, periods, or times with a zone
        labels = np.array([str(label)[:19] for label in labels])
        if not all(label[:4].isdigit() and label[4:5] == "-" for label in labels):
            return
        if getattr(index, "tz", None) is not None:  # whose clocks go back in autumn
            labels = np.asarray(index.tz_convert(None))
    elif labels.dtype.kind not in "Mm":
        return
    if len(late := np.flatnonzero(labels[1:] < labels[:-1])):
        raise ValueError(
            f"The rows of {name} are not in order of time: {index[late[0] + 1]} follows {index[late[0]]}. "
            "Put the oldest first, with .sort_index(), before taking any differences."
        )


def _require_finite(name: str, values: Array, index: Any, names: list[str] | None) -> None:
    if not len(bad := np.argwhere(~np.isfinite(values))):
        return
    row, column = bad[0]
    place = f"row {row}" + ("" if index is None else f" ({index[row]})")
    place += f" of column {names[column] if names else column}" if values.shape[1] > 1 else ""
    remedy = "Fill them in, or cut the series at the gaps."
    if not bad[:, 0].any():
        remedy = "Differences leave the first row empty: drop it, as with .dropna()."
    count = f"{len(bad):,} missing or infinite value{'s' * (len(bad) > 1)}"
    raise ValueError(f"{name} has {count}, first in {place}. {remedy}")


def _require_orientation(name: str, shape: tuple[int, ...], size: int | None, several: bool) -> None:
    times, components = shape
    if components == size or (size is None and (components <= times or not times)):
        return
    if size in (None, times):
        remedy = "Swap its last two axes, as with .swapaxes(1, 2)." if several else "Transpose it, as with .T."
    else:
        remedy = "Select the columns that belong to it."
    if size in (None, 1) and not several:
        remedy += " For several paths of one component, give the shape (paths, times, 1)."
    subject = f"Each path of {name}" if several else name
    raise ValueError(
        f"{subject} has shape {shape}, and must have a row for each time and a column for each component: "
        f"(times, {size or 'components'}). {remedy}"
    )


def _parts(name: str, data: Any) -> list[Any] | None:
    """The paths, if there is an axis or a level of an index for them."""
    if getattr(_index(data), "nlevels", 1) == 2:
        level = int(data.index.levels[0].dtype.kind == "M" and data.index.levels[1].dtype.kind != "M")
        return [part.droplevel(level) for _, part in data.groupby(level=level, sort=False)]
    if isinstance(data, list | tuple) and len(data) and all(hasattr(part, "__len__") for part in data):
        ragged = len({len(part) for part in data}) > 1
        return list(data) if ragged or _columns(data[0]) or np.ndim(data[0]) == 2 else None
    return list(_numbers(name, data)) if getattr(data, "ndim", 0) == 3 else None


def _path(name: str, data: Any, wanted: Sequence[str] | None) -> tuple[Array, list[str] | None]:
    if (columns := _columns(data)) is None:
        label = getattr(data, "name", None)  # of a Series
        values, names = _numbers(name, data), [label] if isinstance(label, str) else None
    else:
        columns = columns if wanted is None else _chosen(name, columns, wanted)
        remedy = " Leave it out, or if it holds the times, make it the index."
        parts = [_numbers(f"The column {label} of {name}", column, remedy) for label, column in columns]
        if len({part.shape for part in parts}) != 1 or parts[0].ndim != 1:
            raise ValueError(f"{name} must have one or more columns of the same length.")
        values, names = np.column_stack(parts), [label for label, _ in columns]
    if values.ndim not in (1, 2):
        raise ValueError(
            f"{name} has shape {values.shape}, and must be (times,), (times, components) or (paths, times, components)."
        )
    return values[:, None] if values.ndim == 1 else values, names


def read_observations(name: str, data: Any, wanted: Sequence[str] | None = None) -> Observations:
    """One path or several, oldest first, with nothing missing. A table's columns are matched to the `wanted` names."""
    parts, paths, names = _parts(name, data), list[Array](), None
    for number, part in enumerate([data] if parts is None else parts):
        own = name if parts is None else f"path {number} of {name}"
        values, found = _path(own, part, wanted or names)
        size = len(wanted) if wanted else paths[0].shape[1] if paths else None
        _require_orientation(name, values.shape, size, parts is not None)
        if (index := _index(part)) is not None:
            _require_oldest_first(own, index)
        _require_finite(own, values, index, found)
        paths.append(values)
        names = names or found
    if not paths or not min(map(len, paths)):
        raise ValueError(f"{name} has no rows.")
    return Observations(paths, names, parts is None)
