import os
import tempfile

# Kernels go to a cache of the tests' own, which parallel workers and child processes share.
if "SDDENET_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="sddenet-tests-")
    os.environ["SDDENET_CACHE"] = _cache.name
