"""Containers, file systems without locks, Windows and several GPUs, each as a mock."""

import errno
import fcntl
import importlib.machinery
import os
import sys
import threading
import time
import types
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
from processes import SDDENET, run

from sddenet.engine import cache
from sddenet.engine.device import Device, choose_device
from sddenet.support import cgroups, files, limits, locks
from sddenet.sweeps import workers

GB = 10**9
CONTAINERS = {  # /proc/self/cgroup, the mounts as (root, folder, type, options), and the files
    "v2, limited above": (
        "0::/job/step",
        [("/", "all", "cgroup2", "rw")],
        {
            "all/job/cpu.max": "250000 100000", "all/job/step/cpu.max": "max 100000",
            "all/job/memory.max": 4 * GB, "all/job/memory.current": 3 * GB,
            "all/job/memory.stat": f"anon {2 * GB}\nactive_file {GB // 2}\ninactive_file {GB // 2}",
            "all/job/step/memory.max": "max", "all/job/step/memory.current": GB,
        },
    ),
    "v2, in a namespace": (
        "0::/",
        [("/", "all", "cgroup2", "rw")],
        {"all/cpu.max": "300000 100000", "all/memory.max": 3 * GB, "all/memory.current": GB},
    ),
    "v1, mounted at its own group": (
        "4:memory:/docker/abc\n1:cpu,cpuacct:/docker/abc\n0::/",
        [("/docker/abc", "cpu", "cgroup", "rw,cpu,cpuacct"), ("/docker/abc", "memory", "cgroup", "rw,memory")],
        {
            "cpu/cpu.cfs_quota_us": 150000, "cpu/cpu.cfs_period_us": 50000,
            "memory/memory.limit_in_bytes": 4 * GB, "memory/memory.usage_in_bytes": 3 * GB,
            "memory/memory.stat": f"inactive_file 7\ntotal_inactive_file {GB}",
        },
    ),
}  # fmt: skip


@pytest.fixture
def contain(tmp_path, monkeypatch):
    """On a machine of 64 cores and 500 GB."""

    def enter(groups, mounts, contents):
        lines = [f"1 0 0:1 {root} {tmp_path / at} rw shared:1 - {kind} x {flags}" for root, at, kind, flags in mounts]
        for name, text in {"cgroup": groups, "mountinfo": "\n".join(lines), **contents}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GB))
    return enter


def rank(index, count):
    return SimpleNamespace(rank=index, local_rank=index, local_size=count)


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_containers_limits_are_seen(contain, name):
    contain(*CONTAINERS[name])
    assert (choose_device("cpu").threads, choose_device("cpu", ranks=rank(0, 3)).threads) == (3, 1)
    limits.require_memory(1.9 * GB, "It", "")
    with pytest.raises(ValueError, match=r"2\.0 GB is free"):
        limits.require_memory(2.1 * GB, "It", "")


@pytest.mark.parametrize("has_groups", [True, False])
def test_without_limits_the_machine_counts(contain, has_groups):
    if has_groups:
        unlimited = {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}
        contain("1:cpu:/", [("/", "cpu", "cgroup", "rw,cpu")], unlimited)
    assert choose_device("cpu").threads == 64
    limits.require_memory(499 * GB, "It", "")


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def no_flock(request, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(request.param, "no locks")))
    monkeypatch.setattr(locks, "BEAT", 0.01)


def test_without_flock_a_living_run_keeps_its_file(no_flock, tmp_path):
    refused = pytest.raises(ValueError, match="Another run is writing")
    with files.claimed(tmp_path / "run.h5"), refused, files.claimed(tmp_path / "run.h5"):
        pytest.fail("both have it")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("left", ["", "4242\nanother-node\n"])
def test_without_flock_a_dead_runs_lock_is_taken_over(no_flock, tmp_path, monkeypatch, caplog, left):
    monkeypatch.setattr(locks, "SILENCE", 0.05)
    (tmp_path / ".run.h5.lock").write_text(left)
    with files.claimed(tmp_path / "run.h5"):
        assert ".run.h5.lock" in caplog.text
    assert not list(tmp_path.iterdir())


def test_without_flock_a_dead_compilers_lock_is_not_waited_for(no_flock, tmp_path, monkeypatch):
    monkeypatch.setenv("SDDENET_CACHE", str(tmp_path))
    (tmp_path / "entry.lock").write_text("4242\nanother-node\n")
    builder = threading.Thread(target=cache.fetch, args=("entry", "", lambda names: b"built"), daemon=True)
    builder.start()
    builder.join(60)
    assert not builder.is_alive()
    assert cache.fetch("entry", "", lambda names: b"again") == b"built"


@pytest.mark.parametrize(("refusals", "expected"), [(3, "new"), (99, "old")])
def test_a_file_that_is_open_elsewhere_is_replaced_once_it_closes(tmp_path, monkeypatch, refusals, expected):
    path, attempts, replace = tmp_path / "run.h5", iter(range(100)), Path.replace

    def as_on_windows(self, target):
        if next(attempts) < refusals:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(self, target)

    path.write_text("old")
    monkeypatch.setattr(Path, "replace", as_on_windows)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    try:
        with files.replacing(path) as temporary:
            temporary.write_text("new")
    except PermissionError as error:
        assert expected == "old" and "another program has it open" in error.strerror
    assert (path.read_text(), list(tmp_path.iterdir())) == (expected, [path])


def test_windows_has_smaller_pools_and_its_own_kernels(monkeypatch):
    seen = {}
    for system in "linux", "win32":
        monkeypatch.setattr(sys, "platform", system)
        seen[system] = workers.pool_size(128), cache.key("source")
    assert (seen["linux"][0], seen["win32"][0]) == (128, 61)
    assert seen["linux"][1] != seen["win32"][1]


@pytest.mark.parametrize(("page", "sign"), [("cp1252", "±"), ("cp866", "+/-")])
def test_output_survives_a_windows_code_page(tmp_path, page, sign):
    options = {"env": {"PYTHONIOENCODING": page}, "encoding": page, "cwd": tmp_path}
    listing = run(*SDDENET, "problems", **options)
    assert listing.returncode == 0 and "Y = integral exp(lam s)" in listing.stdout and "sigma pi X" in listing.stdout
    trained = run(*SDDENET, "train", "--problem=portfolio", "--set=steps=5", "--iterations=1", "--out=中.h5", **options)
    assert trained.returncode == 0 and f" {sign} " in trained.stdout and "\\u4e2d.h5" in trained.stdout


@pytest.fixture
def cupy(monkeypatch):
    """Four cards, of which the one last used is current, as in CUDA."""
    for name in "numba_cuda", "cupy":
        module = types.ModuleType(name)
        module.__spec__ = importlib.machinery.ModuleSpec(name, None)
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.delenv("NUMBA_ENABLE_CUDASIM", raising=False)
    module.zeros, module.cuda, module.current = mock.MagicMock(), mock.MagicMock(), 0
    module.cuda.Device = lambda index: mock.MagicMock(use=lambda: setattr(module, "current", index))
    module.cuda.runtime = SimpleNamespace(
        getDevice=lambda: module.current,
        getDeviceCount=lambda: 4,
        getDeviceProperties=lambda index: {"name": b"mock", "major": 9, "minor": 0},
    )
    return module


@pytest.mark.parametrize("index", range(6))
def test_a_rank_keeps_its_gpu(cupy, index):
    assert [choose_device("cuda", 1, rank(index, 6)).index for _ in range(3)] == [index % 4] * 3
    assert choose_device("cuda", 1).index == index % 4  # as for each run of a sweep


@pytest.mark.parametrize("per_thread", [False, True])
def test_histories_are_copied_in_order_with_the_callers_stream(cupy, per_thread):
    entered = []

    class Stream(SimpleNamespace):
        def __enter__(self):
            entered.append(self)

        def __exit__(self, *error):
            entered.pop()

    cupy.cuda.Stream = SimpleNamespace(null=Stream(ptr=0), ptds=Stream(ptr=2))
    cupy.cuda.get_current_stream = lambda: Stream(ptr=2 if per_thread else 77)
    cupy.asarray = cupy.asnumpy = lambda array: entered[-1].ptr
    spec = importlib.util.find_spec("sddenet.engine.cuda.card")
    spec.loader.exec_module(card := importlib.util.module_from_spec(spec))
    prefetch = card._prefetch(Device("cuda", "mock", 2))
    assert prefetch.one_thread.submit(prefetch.send, np.zeros(1)).result() == (0 if per_thread else 77)
