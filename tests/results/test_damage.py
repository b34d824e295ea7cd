"""One flipped bit anywhere in a file: it is refused, or what is read is unchanged."""

import faulthandler

import h5py
import numpy as np
import pytest
from data.models import Tracking
from processes import TESTS

import sddenet as sd

HEAP_BYTES = 1100  # past the last text in these files' heaps


def read(path):
    result = sd.load(path)
    arrays = [result.policy.flat_weights(), *result.curve.values(), *result.samples.values()]
    return repr((result.summary(), result.test, result.problem, result.policy.terms)), [a.tobytes() for a in arrays]


@pytest.fixture(params=["format 1", "format 2"])
def original(request, tmp_path):
    if request.param == "format 1":
        return TESTS / "data" / "version-1-run.h5"
    sd.train(Tracking(), sd.LSTM(2), iterations=1, test_paths=4, risk="cvar:0.5", device="cpu").save(tmp_path / "a.h5")
    return tmp_path / "a.h5"


def refusals(original, copy, bits):
    data, expected, count = original.read_bytes(), read(original), 0
    faulthandler.dump_traceback_later(600, exit=True)  # nothing else stops a loop in HDF5
    try:
        for bit in bits:
            damaged = bytearray(data)
            damaged[bit // 8] ^= 1 << bit % 8
            copy.write_bytes(damaged)
            try:
                assert read(copy) == expected, bit
            except ValueError as error:
                assert copy.name in str(error)
                count += 1
    finally:
        faulthandler.cancel_dump_traceback_later()
    return count


def test_every_bit_of_some_text_and_its_length(original, tmp_path):
    data, bits = original.read_bytes(), []
    for word in b"midpoint", sd.load(original).test.risk.encode():
        start = data.index(word, data.index(b"GCOL"))
        bits += [*range(8 * (start - 8), 8 * (start - 7)), *range(8 * start, 8 * (start + len(word)))]
    assert refusals(original, tmp_path / "b.h5", bits) == len(bits)


@pytest.mark.slow
def test_bits_all_over_the_heap_and_the_file(original, tmp_path):
    data, rng = original.read_bytes(), np.random.default_rng(0)
    heap = 8 * data.index(b"GCOL") + rng.choice(8 * HEAP_BYTES, 400, replace=False)
    assert refusals(original, tmp_path / "b.h5", [*heap, *rng.integers(8 * len(data), size=200)]) > 100


def test_a_file_with_a_users_own_text_still_opens(original, tmp_path):
    (copy := tmp_path / "b.h5").write_bytes(original.read_bytes())
    with h5py.File(copy, "r+") as file:
        file.attrs.update(comment="long " * 3000, gone="soon", short="é")
        del file.attrs["gone"]
    assert read(copy) == read(original)
