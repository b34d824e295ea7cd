import importlib.util
import os
import tempfile

import pytest

# Kernels go to a cache of the tests' own, which parallel workers and child processes share.
if "SDDENET_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="sddenet-tests-")
    os.environ["SDDENET_CACHE"] = _cache.name

# Numba reads this once, on import. With CuPy installed, device="cuda" is left to mean a real GPU.
if importlib.util.find_spec("cupy") is None:
    os.environ.setdefault("NUMBA_ENABLE_CUDASIM", "1")


@pytest.fixture
def simulator():
    if os.environ.get("NUMBA_ENABLE_CUDASIM") != "1":
        pytest.skip("needs the CUDA simulator: set NUMBA_ENABLE_CUDASIM=1")


@pytest.fixture
def gpu():
    from sddenet.engine.device import choose_device

    device = choose_device("auto")
    if device.kind != "cuda":
        pytest.skip("needs a GPU and the cuda12 or cuda13 extra")
    return device
