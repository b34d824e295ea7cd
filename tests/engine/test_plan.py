"""What the engine packs is what a kernel reads."""

import dataclasses

import pytest
from helpers import Mixed, random_policy

import sddenet as sd
from sddenet.engine.cpu import CpuEngine
from sddenet.engine.cuda.blocks import Limits, choose_block, packing
from sddenet.engine.device import Device
from sddenet.engine.plan import make_plan
from sddenet.kernels import layout
from sddenet.model.traced import Model


@pytest.fixture
def plan():
    return make_plan(Model(Mixed()), random_policy(Mixed(), sd.MLP((5, 3))), "float32")


def test_every_field_is_read_back_by_name(plan):
    ints = plan.pack(1001, 1002, [layout.LayerStorage(gradient=7 + i) for i in range(3)])
    header = ints[: len(layout.PLAN.names)].view(layout.PLAN)[0]
    for part in plan.sizes, plan.frame, plan.rows, plan.offsets:
        assert {name: header[name] for name in part._fields} == part._asdict()
    layers = ints[header["layers"] : header["block"]].view(layout.LAYER)
    assert (header["paths_size"], header["scratch_size"]) == (1001, 1002)
    assert (layers["rows"].tolist(), layers["gradient"].tolist()) == ([5, 3, 2], [7, 8, 9])
    with pytest.raises(ValueError, match="shorter"):
        plan.pack(1001, 1002, [layout.LayerStorage()])


def test_no_target_changes_the_plan(plan):
    def packed():
        return plan.pack(1, 1, [layout.LayerStorage()] * 3).tolist(), plan.reals.tolist()

    before = packed()
    CpuEngine(plan, Device("cpu", "", 1), 8, True).set_risk(1, 2.0, 3.0)
    packing(plan, choose_block(plan, 8, True, Limits((9, 0), 2, 2**17, 2**30)))
    assert packed() == before
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.sizes = None
