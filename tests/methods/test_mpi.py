"""Several ranks on this machine, against one."""

import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from data.models import Tracking
from numpy.testing import assert_allclose
from processes import MODELS, QUICK, SDDENET, TRACKING, finish, run, start, strict_json, wait_for

import sddenet as sd

pytest.importorskip("mpi4py")
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent)
pytestmark = pytest.mark.skipif(MPIEXEC is None, reason="needs the mpich wheel's mpiexec")
EXACT = QUICK | {"iterations": 60, "dtype": "float64"}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run.h5"


def on_ranks(count, *arguments, **options):
    return run(MPIEXEC, "-n", count, *SDDENET, *arguments, **options)


def flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def assert_agree(result, expected):
    assert result.finished
    assert_allclose(result.policy.flat_weights(), expected.policy.flat_weights(), rtol=0, atol=1e-9)
    assert_allclose(result.curve["objective"], expected.curve["objective"], rtol=1e-9)
    assert_allclose([result.test.mean, result.test.stderr], [expected.test.mean, expected.test.stderr], rtol=1e-9)


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (2, {"batch_size": 37, "test_paths": 255, "iterations": 500}),
        (2, {"batch_size": 30, "risk": "entropic:0.5"}),
        (3, {"batch_size": 2}),
    ],
)
@pytest.mark.slow
def test_ranks_agree_with_one_and_only_the_first_reports(out, count, settings):
    done = on_ranks(count, "train", "--mpi", *TRACKING, *flags(EXACT | settings), "--out", out, "--json")
    saved = sd.load(out)
    assert_agree(saved, sd.train(Tracking(), **EXACT | settings))
    assert (done.returncode, saved.settings["ranks"]) == (0, count)
    assert strict_json(done.stdout)["objective"] == saved.test.mean
    assert done.stderr.count("Running on") == 1
    assert list(out.parent.iterdir()) == [out]


def test_evaluation_is_shared_out(out):
    result = sd.train(Tracking(), out=out, **EXACT)
    done = on_ranks(2, "evaluate", out, "--mpi", *TRACKING, "--paths=1001", "--json")
    expected = sd.evaluate(Tracking(), result, paths=1001, device="cpu")
    assert strict_json(done.stdout)["objective"] == pytest.approx(expected.mean, rel=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--problem=portfolo"], "Did you mean"),
        (["--problem=lq", "--out=nowhere/run.h5"], "Cannot write"),
        ([f"--problem={MODELS}:Cliff", "--set=edge=1.6", "--iterations=100"], "paths are not finite"),
    ],
)
def test_an_error_is_printed_once(tmp_path, arguments, message):
    done = on_ranks(2, "train", "--mpi", "--device=cpu", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.count(message) == done.stderr.count("Error") == 1


@pytest.mark.slow
def test_a_failing_rank_ends_the_job_and_any_number_resume(out):
    script = f"""
import sddenet as sd
from data.models import Tracking
from mpi4py import MPI
def fail(point):
    if MPI.COMM_WORLD.rank == 1 and point.iteration == 50:
        raise OSError("this node is out of order")
sd.train(Tracking(), out={str(out)!r}, checkpoint_every=0, callback=fail, mpi=True, **{EXACT})
"""
    done = run(MPIEXEC, "-n", 2, sys.executable, "-c", script)
    assert done.returncode and "Error on rank 1: this node is out of order" in done.stderr
    assert sd.load(out).iterations == 50
    expected, copy = sd.train(Tracking(), **EXACT), shutil.copy(out, out.with_name("copy.h5"))
    assert_agree(sd.train(Tracking(), out=copy, resume=True, device="cpu"), expected)
    assert "ranks was 2 and is now 3" in on_ranks(3, "train", "--mpi", *TRACKING, "--out", out, "--resume").stderr
    assert_agree(sd.load(out), expected)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_one_rank_ends_them_all(out, number):
    job = start(MPIEXEC, "-n", 2, *SDDENET, "train", "--mpi", *TRACKING, "--iterations=1e9", "--out", out)
    wait_for(out.exists, job)
    ranks = psutil.Process(job.pid).children(recursive=True)
    next(rank for rank in ranks if rank.environ().get("PMI_RANK") == "1").send_signal(number)
    done, saved = finish(job), sd.load(out)
    assert done.returncode and not saved.finished
    assert done.stderr.count(f"Stopped at iteration {saved.iterations:,}") == (number == signal.SIGTERM)


def test_copies_that_do_not_share_a_run_cannot_overwrite_each_other(out):
    done = on_ranks(2, "train", *TRACKING, *flags(EXACT), "--out", out)
    assert done.returncode and "Add --mpi" in done.stderr
    assert not out.exists()
    done = on_ranks(2, "train", "--no-mpi", *TRACKING, *flags(EXACT), "--out", out)
    assert done.stderr.count("Error") == 1


def test_large_arrays_travel_in_counts_that_mpi_3_can_hold():
    """The limit on a count, 2³¹ - 1, is lowered for the test."""
    script = """
import numpy as np
from mpi4py.util import pkl5
from sddenet.support.mpi import Ranks
pkl5._bigmpi.blocksize, sizes, cut = 1000, [], type(pkl5._bigmpi).__call__
type(pkl5._bigmpi).__call__ = lambda self, data: sizes.append(memoryview(data).nbytes) or cut(self, data)
ranks, values = Ranks(True), np.arange(1e5)
assert np.array_equal(ranks.collect(values + ranks.rank), [values, values + 1]) and values.nbytes in sizes
sizes.clear()
shared = ranks.on_first(lambda: values)
assert np.array_equal(shared, values) and shared.flags.writeable and values.nbytes in sizes
"""
    done = run(MPIEXEC, "-n", 2, sys.executable, "-c", script)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_ranks_share_out_whole_populations(out):
    sizes, settings = {"population": 5, "steps": 4}, EXACT | {"batch_size": 50, "test_paths": 150}
    given = [f"--set={name}={value}" for name, value in sizes.items()]
    assert (
        on_ranks(2, "train", "--mpi", "--problem=systemic-risk", *given, *flags(settings), "--out", out).returncode == 0
    )
    problem = sd.problems.SystemicRisk(**sizes)
    assert_agree(sd.load(out), sd.train(problem, **settings))
    found = strict_json(on_ranks(2, "sensitivities", out, "--mpi", "--to=sigma", "--json").stdout)["sensitivities"]
    alone = sd.sensitivities(problem, sd.load(out).policy, "sigma", paths=150, antithetic=True)
    assert found["sigma"]["mean"] == pytest.approx(alone["sigma"].mean, rel=1e-9)
