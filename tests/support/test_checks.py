"""Checks of what users pass in."""

import numpy as np
import pytest
from data.models import Tracking

import sddenet as sd
from sddenet.support import checks

GAPPY = np.ma.array([1.0, 99.0], mask=[False, True])


@pytest.mark.parametrize("value", [GAPPY, GAPPY[1], [GAPPY, GAPPY], ([[1, 2], GAPPY],)])
def test_masked_entries_are_refused(value):
    with pytest.raises(ValueError, match=r"data has masked entries.*filled"):
        checks.real_array("data", value)


@pytest.mark.parametrize("name", ["history", "noise"])
def test_masked_data_is_not_scored(name):
    with pytest.raises(ValueError, match=f"{name} has masked entries"):
        sd.evaluate(Tracking(), 0, threads=1, **{name: GAPPY[:, None, None]})


def test_a_mask_that_hides_nothing_is_accepted():
    array = checks.real_array("data", np.ma.masked_invalid([1.0, 2.0]))
    assert type(array) is np.ndarray and array.tolist() == [1, 2]
