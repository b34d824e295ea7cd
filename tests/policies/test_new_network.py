"""One file and one registration add a network."""

import pytest
from cuda_cases import SIMULATED, Everything, mismatch
from data.elman import Elman
from data.models import Tracking
from helpers import assert_matches_reference
from processes import QUICK, TRACKING, assert_same_run, report

import sddenet as sd
from sddenet.policies.networks import NETWORKS


def test_it_trains_saves_and_acts(monkeypatch, tmp_path):
    monkeypatch.setitem(NETWORKS, Elman.kind, Elman)
    assert sd.gradcheck(Tracking(), Elman(3), device="cpu").passed
    result = sd.train(Tracking(), "elman", iterations=300, **QUICK)
    assert result.test.mean == pytest.approx(sd.train(Tracking(), iterations=300, **QUICK).test.mean, rel=0.01)
    assert_matches_reference(Tracking(), result.policy)
    report("train", *TRACKING, "--policy=elman", "--iterations=300", "--test-paths=256", "--out", tmp_path / "run.h5")
    assert_same_run(sd.load(tmp_path / "run.h5"), result)


@pytest.mark.usefixtures("simulator")
def test_it_runs_on_cuda():
    assert mismatch(Everything(), Elman(3), None, SIMULATED, 2) < 1e-12
