"""The Numba types of a kernel's arguments, from the words that the engine describes them with."""

from __future__ import annotations

from typing import Any

import numba
from numba.core import types

from sddenet.kernels.layout import PLAN, Tile

from . import intrinsics, matrix  # noqa: F401  (they register the primitives)
from .lanes import RecordPointer, RowsType
from .linked import LinkedType


def argument_types(signature: str, element: str, lanes: int, width: int) -> tuple[Any, ...]:
    """For tiles of `width` paths, of which a thread holds `lanes`."""
    rows, shared, ints = RowsType(element, lanes, width), RowsType(element, lanes, 1), RowsType("int32", 1, 1)
    plan = RecordPointer(numba.from_dtype(PLAN))
    words = {
        "rows": rows,
        "shared": shared,
        "ints": ints,
        "plan": ints,
        "board": RowsType("int64", 1, 1),
        "int": types.int64,
        "bool": types.boolean,
        "tile": types.NamedTuple((plan, ints, shared, shared, rows, rows, rows), Tile),
        **{name: LinkedType(name) for name in ("observe", "cell", "step", "terminal")},
    }
    return tuple(words[word] for word in signature.split())
