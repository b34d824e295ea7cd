"""The other instruction sets, run where this processor can."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from cuda_cases import CPU, outcome
from processes import TESTS

import sddenet as sd
from sddenet.kernels.targets.cpu.simd import describe, host_simd

SCRIPT = """
import json, sddenet as sd
from cuda_cases import CPU, outcome
print(json.dumps(outcome(sd.problems.LinearQuadratic(dim=3), sd.LSTM(19), None, CPU, 37, "float32")[0].tolist()))
"""


@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx,+avx2,+fma"), ("x86-64", "+sse2")])
@pytest.mark.slow
def test_narrower_vectors_give_the_same_gradient(name, features):
    if not set(features.split(",")) <= set(host_simd().features.split(",")):
        pytest.skip(f"this processor cannot run {name} code")
    settings = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "PYTHONPATH": str(TESTS)}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = outcome(sd.problems.LinearQuadratic(dim=3), sd.LSTM(19), None, CPU, 37)[0]
    assert np.linalg.norm(json.loads(done.stdout) - expected) < 2e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("features", "tile", "rows"), [("+avx512f,+avx", 128, 8), ("+avx,+sse2", 64, 6), ("+sse2", 32, 6), ("+neon", 64, 6)]
)
def test_a_block_fits_the_registers(features, tile, rows):
    simd = describe("any", features)
    assert (simd.tile, simd.block_rows(simd.tile)) == (tile, rows)
    assert (rows + 1) * tile // simd.register + 1 <= simd.registers  # the sums, a row of inputs and a weight
