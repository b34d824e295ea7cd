"""Full disks, damaged caches, other threads and processes, and requests that are too large."""

import errno
import gc
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import threading
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from data.models import Tracking
from processes import QUICK, SDDENET, TRACKING, assert_same_run, finish, invoke, run, start, strict_json
from threadpoolctl import threadpool_info, threadpool_limits

import sddenet as sd
from sddenet.engine import cache
from sddenet.methods.pilot import Pilot

SHORT = QUICK | {"iterations": 100}
EVALUATE = """
import logging, sddenet as sd
from data.models import Tracking
logging.basicConfig(level="INFO")
print(sd.evaluate(Tracking(), 0.5, paths=64, device="cpu").mean)
"""


@pytest.fixture(scope="module")
def expected():
    return sd.train(Tracking(), **SHORT)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run.h5"


@pytest.fixture
def fill_disk():
    """While this is on, no file can grow past 1,000 bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda full: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]) if full else before)
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_harms_neither_the_file_nor_the_result(out, expected, fill_disk):
    try:
        with pytest.raises(OSError, match="Cannot write") as caught:
            sd.train(Tracking(), out=out, callback=lambda point: fill_disk(True), **SHORT)
    finally:
        fill_disk(False)
    assert_same_run(caught.value.result, expected)
    assert list(out.parent.iterdir()) == [out]
    assert_same_run(sd.train(Tracking(), out=out, resume=True, device="cpu"), expected)


def test_a_disk_that_is_full_for_a_while_costs_only_checkpoints(out, expected, fill_disk):
    with pytest.warns(RuntimeWarning, match="A checkpoint was not saved"):
        sd.train(Tracking(), out=out, checkpoint_every=0, callback=lambda p: fill_disk(p.iteration == 25), **SHORT)
    assert_same_run(sd.load(out), expected)


def test_a_disk_that_is_full_at_the_start_spares_the_file_to_be_replaced(out, expected, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    expected.save(out)
    monkeypatch.setattr(os, "fsync", full)
    done = invoke("train", *TRACKING, "--out", out, "--force")
    assert done.exit_code == 1
    assert f"Error: Cannot write {out}: No space left" in done.stderr
    assert_same_run(sd.load(out), expected)


def test_an_unwritable_destination_is_reported_before_training(out, monkeypatch):
    out.touch()
    monkeypatch.setattr(Pilot, "__init__", lambda *_: pytest.fail("training began"))
    with pytest.raises(ValueError, match="Cannot write"):
        sd.train(Tracking(), out=out / "inside.h5")


def test_a_second_run_cannot_take_the_same_file(out, expected):
    def rival(point):
        if point.iteration == 25:
            done = run(*SDDENET, "train", *TRACKING, "--out", out, "--force")
            assert done.returncode == 1 and "Another run is writing" in done.stderr

    sd.train(Tracking(), out=out, callback=rival, **SHORT)
    assert_same_run(sd.load(out), expected)


@pytest.mark.slow
def test_eight_first_runs_compile_once_and_a_damaged_entry_is_rebuilt(tmp_path):
    environment = {"SDDENET_CACHE": str(tmp_path / "cache")}
    value = f"{sd.evaluate(Tracking(), 0.5, paths=64, device='cpu').mean}\n"
    runs = [finish(process) for process in [start(sys.executable, "-c", EVALUATE, env=environment) for _ in range(8)]]
    entries = sorted((tmp_path / "cache").glob("*.bin"), key=lambda path: path.stat().st_size)
    assert [done.stdout for done in runs] == [value] * 8
    assert sum(done.stderr.count(cache.COMPILING) for done in runs) == len(entries)

    entries[0].write_bytes(b"")
    entries[1].write_bytes(entries[1].read_bytes()[:-1] + b"?")
    done = run(sys.executable, "-c", EVALUATE, env=environment)
    assert (done.stdout, done.stderr.count(cache.COMPILING)) == (value, 2)


def test_without_a_writable_home_kernels_are_built_and_not_kept(out, monkeypatch):
    out.touch()
    monkeypatch.delenv("SDDENET_CACHE")
    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, str(out / "home"))
    assert [cache.fetch("entry", f"n = {n}", lambda names: bytes([names["n"]])) for n in (1, 2)] == [b"\1", b"\2"]


def test_a_run_writes_nothing_into_the_install(tmp_path, expected):
    package = tmp_path / "install" / "sddenet"
    for name, module in ("", sd), ("kernels", sd.kernels), ("cli", sd.cli):
        shutil.copytree(Path(module.__file__).parent, package / name, dirs_exist_ok=True)
    before, environment = set(package.rglob("*")), {"PYTHONPATH": str(package.parent), "PYTHONDONTWRITEBYTECODE": "1"}
    command = *SDDENET, "train", *TRACKING, "--iterations=100", "--test-paths=256", "--json"
    assert strict_json(run(*command, cwd=tmp_path, env=environment).stdout)["objective"] == expected.test.mean
    assert set(package.rglob("*")) == before


def test_two_threads_train_at_once_and_leave_the_process_as_it_was(expected):
    """The one that starts first also ends first, so neither can simply restore what it found."""
    started, overlapping = threading.Event(), threading.Event()

    def first(point):
        started.set()
        assert overlapping.wait(100)

    def second(point):
        overlapping.set()
        if point.iteration == 75:
            futures[0].result(100)

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(2) as pool:
        before = threadpool_info()
        futures = [pool.submit(sd.train, Tracking(), callback=first, **SHORT)]
        assert started.wait(100)
        futures.append(pool.submit(sd.train, Tracking(), callback=second, **SHORT))
        for future in futures:
            assert_same_run(future.result(), expected)
        assert threadpool_info() == before


def test_a_thread_may_go_on_after_the_main_one_ends(expected):
    script = f"""
import threading, sddenet as sd
from data.models import Tracking
def work(train):
    threading.main_thread().join()
    print(train(Tracking(), **{SHORT}).test.mean)
threading.Thread(target=work, args=[sd.train]).start()
"""
    done = run(sys.executable, "-c", script)
    assert done.stdout == f"{expected.test.mean}\n", done.stderr


def test_a_programs_own_signal_handler_is_left_alone(expected):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: seen.append(number))
    try:
        result = sd.train(Tracking(), callback=lambda point: signal.raise_signal(signal.SIGTERM), **SHORT)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert_same_run(result, expected)
    assert len(seen) == 4


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_process_trains_after_its_parent_has(expected, method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert_same_run(pool.submit(sd.train, Tracking(), **SHORT).result(300), expected)


def test_a_class_without_a_source_file_trains_saves_and_resumes(out, expected):
    typed = f"""
import numpy as np, sddenet as sd
from data.models import Tracking
class Typed(Tracking):
    def running(self, t, x, u):
        return np.sum((x - 1.0) ** 2 + 0.5 * u**2)

part = sd.train(Typed(), out={str(out)!r}, callback=lambda point: True, **{SHORT})
whole = sd.train(Typed(), out={str(out)!r}, resume=True, device="cpu")
"""
    errors = start(sys.executable, "-i", stdin=-1).communicate(typed, timeout=300)[1]
    assert "Traceback" not in errors
    assert_same_run(sd.load(out), expected)


class Untouched(Tracking):
    def drift(self, t, x, u):
        pytest.fail("the problem was traced")


@pytest.mark.parametrize(
    ("steps", "settings"),
    [
        (100_000, {"policy": sd.LSTM(2000)}),
        (100_000, {"policy": sd.MLP((2000, 2000))}),
        (8, {"policy": sd.GRU(8192)}),
        (8, {"test_paths": 10**9}),
    ],
)
def test_what_cannot_fit_is_refused_before_tracing(monkeypatch, steps, settings):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=8e9))
    with pytest.raises(ValueError, match=r"needs about [\d,.]+ GB of memory, and 8.0 GB is free"):
        sd.train(Untouched(steps=steps), device="cpu", **settings)


def test_the_whole_layout_is_checked_before_the_pilots(monkeypatch):
    """An MLP's window is known only from the trace."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2e7))
    monkeypatch.setattr(Pilot, "__init__", lambda *_: pytest.fail("the pilots began"))
    with pytest.raises(ValueError, match="Running 1,000 steps"):
        sd.train(Tracking(steps=1000, delay=1.0), sd.MLP((4,)), **QUICK)


@pytest.mark.slow
def test_ten_thousand_steps_train():
    result = sd.train(Tracking(steps=10_000), sd.LSTM(2, warmup=0), iterations=25, batch_size=16, **QUICK)
    assert result.constant.difference < -10 * result.constant.difference_stderr


@pytest.mark.slow
def test_memory_stays_flat():
    """One float kept for each iteration would come to 256 kB."""
    held = {}

    def measure(point):
        if point.iteration in (3500, 11_500):
            gc.collect()
            held[point.iteration] = tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        sd.train(Tracking(), iterations=12_000, batch_size=16, callback=measure, **QUICK)
    finally:
        tracemalloc.stop()
    assert held[11_500] - held[3500] < 32_000
