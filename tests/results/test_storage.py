"""Results files: whole, readable without sddenet, and safe to open."""

import dataclasses
import json
import shutil

import h5py
import numpy as np
import pytest
from data.models import Tracking
from numpy.testing import assert_allclose, assert_array_equal
from processes import QUICK, TESTS, assert_same_run

import sddenet as sd
from sddenet.support.hdf5 import CHECKSUM

FINISHED, UNFINISHED = (TESTS / "data" / f"version-1-{name}.h5" for name in ("finished", "unfinished"))
PROBLEM = sd.problems.Portfolio(steps=5)  # of both


@pytest.fixture
def copied(tmp_path):
    return shutil.copy(FINISHED, tmp_path / "run.h5")


def contents(path):
    found = {}

    def note(name, item):
        found.update({f"{name}@{key}": np.asarray(value).tolist() for key, value in item.attrs.items()})
        if isinstance(item, h5py.Dataset):
            found[name] = np.asarray(item[()]).tolist()

    with h5py.File(path) as file:
        note("", file)
        file.visititems(note)
    return found


def first_format(name):
    """Written by release 0.1.0. Never regenerate these files."""
    return TESTS / "data" / f"version-1-{name}.h5"


@pytest.mark.parametrize("name", ["finished", "unfinished", "run", "checkpoint", "hybrid", "solution", "sweep"])
def test_version_1_opens_whole(name, tmp_path):
    """Saving a file again shows that all of it was read."""
    (sd.load_sweep if name == "sweep" else sd.load)(first_format(name)).save(tmp_path / "again.h5")
    before, after = contents(first_format(name)), contents(tmp_path / "again.h5")
    assert before.pop("@format_version") == 1
    np.testing.assert_equal({name: after.get(name) for name in before}, before)


def test_version_1_files_of_every_kind_go_on(tmp_path):
    copies = {name: shutil.copy(first_format(name), tmp_path) for name in ("checkpoint", "hybrid", "solution", "sweep")}
    options = {"resume": True, "device": "cpu", "threads": 1}
    resumed = sd.train(PROBLEM, out=copies["checkpoint"], **options).policy
    assert_allclose(resumed.flat_weights(), sd.load(first_format("run")).policy.flat_weights(), rtol=0, atol=1e-8)
    hybrid = sd.train(PROBLEM, out=copies["hybrid"], **options)
    assert sd.evaluate(PROBLEM, hybrid, paths=16, device="cpu").mean == pytest.approx(hybrid.test.mean, rel=1e-9)
    solution = sd.solve(sd.problems.HJB(2, steps=3), out=copies["solution"], **options)
    assert solution.u(0, [0, 0]) == pytest.approx(solution.value, rel=1e-12)
    settings = {"seeds": 1, "iterations": 20, "test_paths": 16, "out": copies["sweep"], **options}
    grown = sd.sweep(PROBLEM, {"sigma": [0.3, 0.4, 0.5]}, sd.LSTM(2), **settings)
    assert grown.finished and grown.runs[1, 0].test == sd.load_sweep(first_format("sweep")).runs[1, 0].test


def test_a_version_1_policy_still_scores_the_same():
    saved = sd.load(FINISHED, PROBLEM)
    again = sd.evaluate(PROBLEM, saved.policy, paths=saved.test.paths, seed=saved.settings["seed"], device="cpu")
    assert (again.mean, again.gap) == pytest.approx((saved.test.mean, saved.test.gap), rel=1e-9)


def test_a_version_1_checkpoint_resumes(tmp_path):
    result = sd.train(PROBLEM, out=shutil.copy(UNFINISHED, tmp_path), resume=True, device="cpu")
    assert result.finished
    assert result.test.mean == pytest.approx(sd.load(FINISHED).test.mean, rel=1e-6)


@pytest.mark.parametrize("network", [sd.LSTM(), sd.MLP()])
def test_a_saved_result_comes_back_the_same(network, tmp_path):
    result = sd.train(Tracking(), network, iterations=30, **QUICK)
    result.save(tmp_path / "run.h5")
    saved = sd.load(tmp_path / "run.h5", Tracking())
    assert_same_run(saved, result)
    assert (saved.summary(), str(saved), saved.problem) == (result.summary(), str(result), result.problem)
    assert sd.evaluate(Tracking(), saved, paths=256, device="cpu") == result.test
    with pytest.raises(ValueError, match="steps = 8"):
        sd.load(tmp_path / "run.h5", Tracking(steps=16))


def test_plain_h5py_reads_it_and_the_docs_name_every_part(tmp_path):
    result = sd.train(PROBLEM, iterations=30, seed=3, out=tmp_path / "run.h5", **QUICK)
    docs = (TESTS.parent / "docs" / "results.md").read_text(encoding="utf-8")
    with h5py.File(tmp_path / "run.h5") as file:
        assert json.loads(file["settings"][()])["seed"] == 3
        assert json.loads(file["versions"][()])["numpy"] == np.__version__
        assert file["test"].attrs["mean"] == result.test.mean
        assert [axis.label for axis in file["samples/x"].dims] == ["path", "time", "state"]
        known = sd.simulate(PROBLEM, PROBLEM.solution, paths=256, seed=3, device="cpu")
        assert_array_equal(file["samples/reference_x"], known.x.astype(np.float32))
        parts = [
            part for name in ("/", "policy", "curve", "samples", "test") for part in (*file[name], *file[name].attrs)
        ]
    assert [part for part in parts if f"`{part.removesuffix(CHECKSUM)}`" not in docs] == []


def test_an_existing_file_is_replaced_only_when_asked(copied):
    result = dataclasses.replace(sd.load(copied), notes=["new"])
    for write in result.save, lambda path: sd.train(Tracking(), out=path):
        with pytest.raises(ValueError, match="exists"):
            write(copied)
    assert copied.read_bytes() == FINISHED.read_bytes()
    result.save(copied, overwrite=True)
    assert sd.load(copied).notes == ["new"]


@pytest.mark.parametrize("name", ["é" * 120 + ".h5", "a b[1]*.h5"])
def test_awkward_names(tmp_path, name):
    sd.train(Tracking(), iterations=1, out=tmp_path / name, **QUICK)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.999])
def test_a_truncated_file_is_refused(copied, kept):
    data = copied.read_bytes()
    copied.write_bytes(data[: int(kept * len(data))])
    with pytest.raises(ValueError, match=r"run\.h5 is damaged"):
        sd.load(copied)


@pytest.mark.parametrize("part", ["weight", "estimate", "parameter"])
def test_a_flipped_bit_in_a_number_is_noticed(copied, part):
    saved, data = sd.load(copied), bytearray(copied.read_bytes())
    numbers = {"weight": saved.policy.weights["output"][0, 0], "estimate": saved.test.mean}
    stored = np.float64(numbers[part]).tobytes() if part in numbers else b'"sigma": 0.4'
    data[data.index(stored) + len(stored) - 1] ^= 1
    copied.write_bytes(data)
    with pytest.raises(ValueError, match="is damaged"):
        sd.load(copied)


def replace(name, value):
    def change(file):
        del file[name]
        file[name] = value

    return change


def external_data(file):
    del file["policy/clock"]
    file.create_dataset("policy/clock", (4,), "f8", external=[(str(FINISHED), 0, 32)])


def virtual_data(file):
    layout = h5py.VirtualLayout(file["policy/low"].shape, "f8")
    layout[:] = h5py.VirtualSource(str(FINISHED), "policy/low", layout.shape)
    del file["policy/low"]
    file.create_virtual_dataset("policy/low", layout)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.attrs.pop("format"), "not one of sddenet's"),
        (lambda file: file.attrs.update(format_version=3), "format version 3.*Upgrade"),
        (lambda file: file.attrs.update(kind="sweep"), "holds a sweep"),
        (lambda file: file.pop("policy"), "damaged"),
        (replace("settings", "{}"), "settings lacks"),
        (replace("policy/weights/output", np.zeros((2, 1))), "do not fit together"),
        (replace("policy/network", '{"kind": "os.path"}'), "Unknown policy"),
        (replace("policy", h5py.ExternalLink(str(FINISHED), "policy")), "policy is a link"),
        (external_data, "stored elsewhere"),
        (virtual_data, "stored elsewhere"),
    ],
)
def test_a_foreign_or_altered_file_is_refused(copied, change, message):
    with h5py.File(copied, "r+") as file:
        change(file)
    with pytest.raises(ValueError, match=message):
        sd.load(copied)
