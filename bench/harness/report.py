"""Results as tables: on the terminal, and in HDF5 with a group per table and a dataset per column."""

from __future__ import annotations

import importlib.metadata
import math
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import threadpoolctl
from rich import box
from rich.console import Console
from rich.table import Table

import sddenet
from sddenet.engine.device import core_count
from sddenet.kernels.targets.cpu.simd import host_simd

Row = dict[str, Any]
PACKAGES = ("numpy", "numba", "llvmlite", "jax", "torch", "cupy", "cuda", "nvidia")
HEADINGS = {
    "iqr_ms": "IQR",
    "times_ours": "× ours",
    "paths_per_s": "paths/s",
    "share_percent": "share %",
    "matrix_gflops": "matrix GFLOP/s",
    "peak_mb": "peak MB",
}


def blas() -> str:
    """NumPy's library and the kernels that it chose, which may use narrower vectors than the processor has."""
    found = (pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")
    return "; ".join(f"{pool['internal_api']} {pool['version']}, {pool.get('architecture')} kernels" for pool in found)


def environment() -> dict[str, str]:
    processors = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    found = {
        d.name.lower(): d.version for d in importlib.metadata.distributions() if d.name.lower().startswith(PACKAGES)
    }
    machine = {"processor": processors[0], "cores": str(core_count()), "system": platform.platform(), "blas": blas()}
    machine["vector_bits"] = str(8 * host_simd().register)
    return {
        **machine,
        "python": platform.python_version(),
        "sddenet": sddenet.__version__,
        **dict(sorted(found.items())),
    }


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _cell(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return "" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def show(title: str, rows: Sequence[Row], columns: Sequence[str] = (), method: str = "") -> None:
    """Print `columns`, or all of them. A change in the first one starts a section."""
    columns, table = (
        columns or list(rows[0]),
        Table(title=title, caption=method, box=box.SIMPLE_HEAD, caption_justify="left"),
    )
    for name in columns:
        heading = HEADINGS.get(name, name.replace("_percent", " %").replace("_", " "))
        table.add_column(heading, justify="left" if isinstance(rows[0][name], str) else "right")
    grouped = len({row[columns[0]] for row in rows}) < len(rows)
    for row, following in zip(rows, [*rows[1:], rows[-1]], strict=True):
        table.add_row(
            *(_cell(row[name]) for name in columns), end_section=grouped and row[columns[0]] != following[columns[0]]
        )
    Console(width=170, markup=False).print(table)


def save(path: Path, tables: dict[str, Sequence[Row]], **notes: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update({**environment(), **notes})
        for title, rows in tables.items():
            group = file.create_group(title, track_order=True)
            for name in rows[0]:
                values = [row[name] for row in rows]
                group[name] = np.array(values, h5py.string_dtype() if isinstance(values[0], str) else None)
