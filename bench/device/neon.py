"""`python -m bench neon`: the NEON build under qemu, against this machine's.

An aarch64 Python trains under qemu-user. Numba is too slow there, so each kernel is cross-compiled here on request.
"""

from __future__ import annotations

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from bench.harness import parity
from sddenet.engine import cache

from . import neon_guest

TRIPLE, PROCESSOR, FEATURES = "aarch64-unknown-linux-gnu", "cortex-a72", "+neon,+fp-armv8"
TARGET = {"NUMBA_CPU_NAME": PROCESSOR, "NUMBA_CPU_FEATURES": FEATURES}
WHEELS = "numpy", "scipy", "h5py", "numba", "llvmlite", "filelock", "platformdirs", "psutil", "threadpoolctl"
QEMU = "qemu-aarch64"


def _python(root: Path) -> Path:
    return (root / "usr/bin/python3").resolve()


def _install(root: Path) -> None:
    """Unpack Debian's arm64 Python into `root`, with the wheels of the versions that are installed here."""
    with tempfile.TemporaryDirectory() as folder:
        for part in "lists/partial", "archives/partial":
            Path(folder, part).mkdir(parents=True)
        Path(folder, "status").touch()
        settings = {"APT::Architecture": "arm64", "APT::Architectures": "arm64", "Debug::NoLocking": "1"}
        settings |= {"Dir::State": folder, "Dir::State::Status": f"{folder}/status", "Dir::Cache": folder}
        apt = ["apt-get", "-qq", "-y", *(f"-o{name}={value}" for name, value in settings.items())]
        subprocess.run([*apt, "update"], check=True)
        wanted = "--download-only", "--no-install-recommends", "python3", "libstdc++6"
        subprocess.run([*apt, "install", *wanted], check=True)
        root.mkdir(parents=True, exist_ok=True)
        for package in Path(folder, "archives").glob("*.deb"):
            subprocess.run(["dpkg", "--extract", package, root], check=True)
    if not (root / "lib").exists():  # newer Debians keep everything under /usr
        (root / "lib").symlink_to("usr/lib")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:", f"--target={root / 'wheels'}"]
    pip += [f"--python-version={_python(root).name.removeprefix('python')}"]
    pip += [f"--platform=manylinux{tag}_aarch64" for tag in ("2014", "_2_27", "_2_28")]
    subprocess.run([*pip, *map("==".join, zip(WHEELS, cache.versions(*WHEELS), strict=True))], check=True)


def _aim_compiler() -> None:
    """From here on, this process builds kernels for aarch64, and cannot run any."""
    import llvmlite.binding as llvm
    from numba.core.registry import cpu_target

    from sddenet.kernels.targets.cpu import simd

    codegen = cpu_target.target_context.codegen()  # Numba sets itself up for this machine first
    cpu_target.target_context.refresh()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.get_process_triple = lambda: TRIPLE
    simd.host_simd = lambda: simd.describe(PROCESSOR, FEATURES)
    codegen._data_layout = str(simd.target_machine().target_data)
    # Numba would also load its own helpers, such as `min`, into this process. Only their IR is needed.
    codegen._add_module = codegen._library_class._finalize_specific = lambda _: None
    type(cpu_target.target_context).get_executable = lambda *_: [].copy  # any built-in that is new each time


def _guest_outcomes(root: Path) -> Any:
    """Run the guest, and answer its requests for object files."""
    _aim_compiler()
    from sddenet.kernels.compiler.native import cpu_object

    with tempfile.TemporaryDirectory() as kernels:
        path = os.pathsep.join([str(Path(__file__).parents[2]), str(root / "wheels")])
        environment = os.environ | TARGET | {"PYTHONPATH": path, "SDDENET_CACHE": kernels, "OPENBLAS_NUM_THREADS": "1"}
        command = [QEMU, "-cpu", PROCESSOR, "-L", str(root), str(_python(root)), "-s", "-m", neon_guest.__name__]
        with subprocess.Popen(command, stdin=-1, stdout=-1, env=environment, text=True) as guest:
            assert guest.stdin and guest.stdout
            for message in map(json.loads, guest.stdout):
                if "outcomes" in message:
                    return message
                function = cache.load_source(message["source"], message["name"])[message["function"]]
                print(cpu_object(function, *message["arguments"]).hex(), file=guest.stdin, flush=True)
    raise click.ClickException(f"The aarch64 Python ended early. If {root} is damaged, delete it.")


@click.command("neon")
@click.option(
    "--root", type=click.Path(file_okay=False, path_type=Path), default=cache.folder() / "aarch64",
    help="Where the aarch64 Python is kept.",
)  # fmt: skip
def neon_command(root: Path) -> None:
    """Check the NEON kernels under qemu, on Debian with qemu-user."""
    if not shutil.which(QEMU):
        raise click.ClickException(f"{QEMU} is missing. Install Debian's qemu-user.")
    root = root.resolve()
    if not (root / "wheels").is_dir():
        _install(root)
    host = subprocess.run([sys.executable, "-m", neon_guest.__name__, "--native"], stdout=-1, check=True)
    ours, theirs = json.loads(host.stdout), _guest_outcomes(root)
    print(f"{theirs['machine']} under qemu, against {platform.machine()}:")
    for (name, dtype), got, expected in zip(neon_guest.CASES, theirs["outcomes"], ours["outcomes"], strict=True):
        print(f"{name}, {dtype}: error {parity.require_same(name, got, expected, dtype):.1e}")
