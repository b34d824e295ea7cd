"""Building kernels in other processes, and foreseeing which a run will need."""

import importlib.util
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import sddenet as sd
from sddenet.engine import ahead, cache, cuda, loading
from sddenet.engine.cpu import rollout_piece
from sddenet.engine.cuda import building
from sddenet.engine.cuda.blocks import Limits
from sddenet.engine.cuda.engine import kernels_for
from sddenet.engine.device import Device
from sddenet.engine.foresight import foresee
from sddenet.engine.plan import make_plan
from sddenet.model.traced import Model
from sddenet.policies.policy import new_policy

H100 = Limits((9, 0), 132, 226 * 1024, 2**36)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    ahead.stop()
    monkeypatch.setenv("SDDENET_CACHE", str(tmp_path))
    yield
    ahead.stop()


@pytest.fixture
def launched(monkeypatch):
    """The chores of processes that never end."""
    chores, worker = [], SimpleNamespace(poll=lambda: None, kill=lambda: None, wait=lambda: None)
    monkeypatch.setattr(ahead, "_workers", [])
    monkeypatch.setattr(ahead, "_launch", lambda chore: chores.append(chore) or worker)
    return chores


def entry(name):
    return ahead.Task(name, cache.fetch, (name, "", "no function"))


def test_chores_are_dealt_once_and_to_no_more_processes_than_cores(launched):
    cache.fetch("built", "", lambda _: b"1")
    ahead.start([[entry("alone")]], 1)
    ahead.start([[entry("built")], [entry("a"), entry("b")], [entry("c")], [entry("d")]], 2)
    ahead.start([[entry("a")], [entry("e")], [entry("f")]], 3)
    ahead.start([[entry("g")]], 3)
    assert [[task.name for task in chore] for chore in launched] == [["a", "b", "d"], ["c"], ["e", "f"]]


def test_what_another_process_fails_at_is_built_here():
    ahead.start([[entry("a")]], 2)
    ahead.wait()
    assert cache.fetch("a", "", lambda _: b"1") == b"1"


@pytest.mark.skipif(importlib.util.find_spec("numba_cuda") is None, reason="needs numba-cuda")
@pytest.mark.slow
def test_other_processes_compile_into_the_cache(monkeypatch):
    monkeypatch.delenv("NUMBA_ENABLE_CUDASIM", raising=False)
    monkeypatch.setattr(building, "assemble", lambda *arguments: pytest.fail("it was left to this process"))
    _, _, small = building.chores(kernels_for(_plan(4), 8, True, H100), H100.capability)
    ahead.start([small[-1:]], 2)
    ahead.wait()
    assert building.cubin(*small[-1].arguments)[:4] == b"\x7fELF"


def _plan(units):
    model = Model(sd.problems.Portfolio())
    return make_plan(model, new_policy(model, sd.LSTM(units), True, np.random.default_rng(0)), "float32")


def test_the_cpus_foreseen_rollouts_are_those_that_a_run_asks_for(launched, monkeypatch):
    def asked(name, source, build):
        names.append(name)
        raise InterruptedError

    names, plan = [], _plan(4)
    foresee(plan.model, plan.policy, Device("cpu", "", 2), "float32", [128])
    monkeypatch.setattr(cache, "fetch", asked)
    monkeypatch.setattr(sd.engine.cpu, "address", loading.address.__wrapped__)
    for dtype in "float32", "float64":
        with pytest.raises(InterruptedError):
            sd.engine.new_engine(plan.model, plan.policy, Device("cpu", "", 2), dtype, 128)
    assert [task.name for (task,) in launched] == names
    assert launched[0][0].arguments[:3] == rollout_piece(False)


@pytest.mark.parametrize("warm", [False, True])
def test_a_card_guesses_at_later_kernels_only_from_cold(launched, monkeypatch, warm):
    card = SimpleNamespace(current_limits=lambda: H100)
    monkeypatch.setattr(cuda, "card", card, raising=False)
    monkeypatch.setitem(sys.modules, "sddenet.engine.cuda.card", card)
    uses = [(4, 128, True), (4, 1024, True), (4, 65536, False), (9, 128, True)]
    first, *later = (kernels_for(_plan(units), paths, training, H100)[0] for units, paths, training in uses)
    if warm:
        cache.fetch(building.chores([first], H100.capability)[0][0].name, "", lambda _: b"1")
    foresee(_plan(4).model, _plan(4).policy, Device("cuda", "", 16), "float32", [128, 1024], units=9)
    started = [chore[0].arguments[0] for chore in launched]
    assert [kernel in started for kernel in (first, *later)] == [not warm] * 4
