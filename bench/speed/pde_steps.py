"""A training step of Deep BSDE and of DBDP1 on the HJB equation, beside the same work in JAX."""

from __future__ import annotations

from pathlib import Path

from bench.harness.pde_cases import PdeCase

from .steps import beside_jax

CASES = {"deep-bsde 100": 128, "dbdp1 10": 256, "dbdp1 50": 256}  # the method and dimension, and the batch


def run(turns: int, out: Path) -> None:
    beside_jax("A step on the HJB equation", [PdeCase(name, batch) for name, batch in CASES.items()], turns, out)
