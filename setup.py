"""Installs `kernels/` and `cli/` as `sddenet.kernels` and `sddenet.cli`."""

import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
FOLDERS = {"sddenet": "sddenet", "sddenet.kernels": "kernels", "sddenet.cli": "cli"}
NUMBA_CUDA = "numba-cuda[{}]>=0.30.4,<0.31"

setup(
    name="sddenet",
    version=re.findall(r'__version__ = "(.+)"', (HERE / "sddenet" / "__init__.py").read_text(encoding="utf-8"))[0],
    description="Neural policies for stochastic control problems with delay, on fused CPU and CUDA kernels",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    package_dir=FOLDERS,
    packages=[*FOLDERS, *(f"{name}.{sub}" for name, folder in FOLDERS.items() for sub in find_packages(folder))],
    package_data={"sddenet": ["py.typed"]},
    install_requires=[
        "click>=8.2",
        "filelock>=3.13",
        "h5py>=3.11",
        "matplotlib>=3.9",
        "numba>=0.68,<0.69",
        "numpy>=2.0",
        "platformdirs>=4",
        "psutil>=5.9",
        "rich>=13.7",
        "scipy>=1.13",
        "threadpoolctl>=3.5",
    ],
    extras_require={
        "cuda12": [NUMBA_CUDA.format("cu12"), "cupy-cuda12x[ctk]>=14"],
        "cuda13": [NUMBA_CUDA.format("cu13"), "cupy-cuda13x[ctk]>=14"],
        "mpi": ["mpi4py>=4"],
        "onnx": ["onnx>=1.16"],
        "bench": ["arch", "jax", "torch"],
        "test": [
            "arch",
            "hypothesis",
            "jax",
            "mpi4py>=4",
            "mpich; sys_platform != 'win32'",
            "onnx>=1.16",
            "onnxruntime>=1.19",
            "pandas",
            "pytest",
            "pytest-xdist",
            NUMBA_CUDA.format("cu13") + "; sys_platform == 'linux'",
        ],
    },
    entry_points={"console_scripts": ["sddenet = sddenet.cli.main:main"]},
)
