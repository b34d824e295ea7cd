"""The example of a Bermudan call on two assets, against its known price."""

import runpy
from pathlib import Path

import pytest

import sddenet as sd

MaxCall = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "bermudan.py"))["MaxCall"]


@pytest.mark.slow
def test_a_convex_network_prices_it_in_price_coordinates():
    solution = sd.solve(MaxCall(), network=sd.Convex(), seed=2, device="cpu", threads=1)
    assert solution.value == pytest.approx(13.902, rel=0.005)
