"""Checks of the compiled CUDA build that need no GPU. The simulator must be off, so tests run this as a script.

`assemble SM` compiles the paper's six configurations, `cluster` a candidate of tuning, `features SM,SM CASE ...` all
the kernels of some cases, and `every` those of all cases for all cards. `emulate CASE ...` runs the IR that goes to
NVIDIA's compiler on CPU threads instead, which covers what the simulator replaces: the intrinsics, the warps' products,
alignment and the order of the kernel's arguments.
"""

import ctypes
import functools
import itertools
import json
import re
import sys
import threading
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
from cuda_cases import CASES, SIMULATED, built, mismatch
from numba.cuda.cudadrv import nvvm

import sddenet as sd
from sddenet.engine.cuda import building, simulator, tuning
from sddenet.engine.cuda.blocks import Limits, Shape, choose_block
from sddenet.engine.cuda.engine import kernels_of
from sddenet.engine.plan import make_plan
from sddenet.kernels.compiler import launch
from sddenet.kernels.targets.cpu.simd import target_machine
from sddenet.methods.direct.presets import paper_network
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.model.variants import variant
from sddenet.policies.policy import new_policy

CARDS = {"80": Limits((8, 0), 108, 162 * 1024, 2**35), "90": Limits((9, 0), 132, 226 * 1024, 2**36)}
SHARED_BYTES = 2**18
SHIMS = f"""
@on_chip = addrspace(3) global [{SHARED_BYTES} x i8] zeroinitializer, align 16
declare void @warp_mma(ptr)
declare i32 @meet_cluster()
define ptr @cluster_sync() {{
  call i32 @meet_cluster()
  ret ptr null
}}
define ptr @prefetch(ptr %address) {{ ret ptr null }}
define float @fast_fdividef(float %a, float %b) {{
  %q = fdiv float %a, %b
  ret float %q
}}
define {{float, float, float, float}} @mma({", ".join(f"float %x{i}" for i in range(10))}) {{
  %all = alloca [10 x float]
  {" ".join(f"%p{i} = getelementptr float, ptr %all, i32 {i} store float %x{i}, ptr %p{i}" for i in range(10))}
  call void @warp_mma(ptr %all)
  %sums = load {{float, float, float, float}}, ptr %p6
  ret {{float, float, float, float}} %sums
}}"""
me = threading.local()


@functools.cache
def _report(kernel, capability):
    built = building.assemble(kernel, capability)
    return {
        "spilled": built.spills,
        "float64": built.ptx.count(".f64"),
        "atomics": len(re.findall(r"\b(?:atom|red)\.", built.ptx)),
        "unplaced": len(re.findall(r"\b(?:ld|st)\.(?:v\d\.)?[fusb]\d", built.ptx)),
        "mma": "mma.sync" in built.ptx,
        "cubin": built.cubin[:4].hex(),
        "width": kernel.tiling.width,
        "cluster": [kernel.tiling.cluster, *map(int, re.findall(r"\.reqnctapercluster (\d+), 1, 1", built.ptx))],
    }


def _papers_plan(name, kind):
    model = Model(sd.problems.BUILT_IN[name]())
    policy = new_policy(model, paper_network(model.problem, kind), True, np.random.default_rng(0))
    return make_plan(model, policy, "float32")


def assemble(card):
    reports, limits = {}, CARDS[card]
    for name in sd.problems.BUILT_IN:
        for kind, batch in [("lstm", 128), ("mlp", 128), *[("lstm", 16384)] * (name == "portfolio")]:
            plan = _papers_plan(name, kind)
            kernels = kernels_of(plan, choose_block(plan, batch, True, limits), limits)
            reports[f"{name} {kind} {batch}"] = _report(kernels["rollout"], limits.capability)
            if batch > 128:
                reports["gradient"] = _report(kernels["gradient"], limits.capability)
    return reports


def cluster():
    """The candidate of tuning that is furthest from the usual shape."""
    plan, limits = _papers_plan("consumption", "lstm"), CARDS["90"]
    block = choose_block(plan, 128, True, limits, tuning.candidates(plan, 128, limits)[-1])
    return _report(building.rollout_kernel(plan, block), limits.capability) | {"held": block.shape.held}


def _feature_reports(card, name):
    """A case's name may end in ":scoring" or ":sensitivities", or for a shape of tuning's, ":held" or ":wide"."""
    (problem, network, _), use = CASES[name.partition(":")[0]], name.partition(":")[2]
    (model, policy), limits = built(problem(), network), Limits(divmod(card, 10), 40, 63 * 1024, 2**33)
    plan = make_plan(variant(model, differentiated=use == "sensitivities"), policy, "float32")
    shape = {"held": Shape(4, 256, 2 if card >= 90 else 1, held=True, trims=True), "wide": Shape(32, 256)}.get(use)
    kernels = kernels_of(plan, choose_block(plan, 4096, use != "scoring", limits, shape), limits)
    for source, law in Sampler(model, 0, "", "float32", traced=True).laws.items():
        kernels[source] = building.draws_kernel(law.formulas, limits)
    return {
        f"{name}, {kind}, sm_{card}": _report(kernel, limits.capability)
        for kernel, kind in {kernel: kind for kind, kernel in kernels.items()}.items()
    }


def features(cards, *cases):
    """Each case for one of the cards, in turn."""
    reports = {}
    for card, name in zip(itertools.cycle(map(int, cards.split(","))), cases):
        reports |= _feature_reports(card, name)
    return reports


def every(cards="75,80,86,89,90,100,120", *cases):
    """Each case for each card, which takes many minutes. Returns how many kernels differ, and those that spill."""
    spilled = {}
    for case in cases or [*CASES, "lstm:scoring", "family:sensitivities", "mlp:held", "mlp:wide"]:
        for card in map(int, cards.split(",")):
            for name, report in _feature_reports(card, case).items():
                assert report["cubin"] == b"\x7fELF".hex() and report["atomics"] == 0, name
                print(name, report, file=sys.stderr, flush=True)
                if any(report["spilled"][1:]):
                    spilled[name] = report["spilled"][1]
    return {"kernels": _report.cache_info().currsize, "bytes spilled": spilled}


class Warp:
    """32 threads that meet, and each take their own part of one result."""

    def __init__(self):
        self.given, self.barrier = [None] * 32, threading.Barrier(32, self._compute, timeout=120)

    def _compute(self):
        self.result = self.function(np.array(self.given))

    def meet(self, function, value):
        self.function, self.given[me.index % 32] = function, value
        self.barrier.wait()
        return self.result[me.index % 32]


def _mma(lanes):
    """By the PTX manual's figures for mma.m16n8k8. The factors lose their last 13 bits."""
    cut = (lanes.view(np.int32) & -(2**13)).view(np.float32).astype(float)
    a = cut[:, :4].reshape(8, 4, 2, 2).transpose(3, 0, 2, 1).reshape(16, 8)
    b = cut[:, 4:6].reshape(8, 4, 2).transpose(2, 1, 0).reshape(8, 8)
    return lanes[:, 6:] + (a @ b).reshape(2, 8, 4, 2).transpose(1, 2, 0, 3).reshape(32, 4)


def _warp_mma(pointer):
    numbers = np.ctypeslib.as_array(pointer.contents)
    numbers[6:] = me.warp.meet(_mma, numbers)


INT = ctypes.c_int32
CALLBACKS = {
    "llvm.nvvm.read.ptx.sreg.tid.x": ctypes.CFUNCTYPE(INT)(lambda: me.index),
    "llvm.nvvm.read.ptx.sreg.ctaid.x": ctypes.CFUNCTYPE(INT)(lambda: me.block),
    "llvm.nvvm.barrier0": ctypes.CFUNCTYPE(INT)(lambda: me.barrier.wait()),
    "meet_cluster": ctypes.CFUNCTYPE(INT)(lambda: me.cluster.wait()),
    "in_block": ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(lambda address, rank: address - me.chip + me.chips[rank]),
    "shuffle": ctypes.CFUNCTYPE(INT, INT, INT)(lambda *own: int(me.warp.meet(lambda all: all[all[:, 1], 0], own))),
    "warp_mma": ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_float * 10))(_warp_mma),
}


def _for_this_cpu(kernel):
    with mock.patch.object(launch, "add_instructions"), mock.patch.object(nvvm, "compile_ir") as compiler:
        compiler.side_effect = InterruptedError
        try:
            building.assemble(kernel, (9, 0))
        except InterruptedError:
            text = re.sub(r"(?m)^(target |!nvvm).*$", "", compiler.call_args.args[0]).replace("__nv_", "")
    for name, callback in CALLBACKS.items():
        llvm.add_symbol(name.replace("llvm.", "gpu."), ctypes.cast(callback, ctypes.c_void_p).value)
    module = llvm.parse_assembly(SHIMS)
    module.link_in(llvm.parse_assembly(text.replace("llvm.nvvm", "gpu.nvvm")))
    engine = llvm.create_mcjit_compiler(module, target_machine())
    engine.finalize_object()
    return engine


def _on_threads(kernel):
    """Each block of a cluster has a copy of the code, and so its own shared memory."""
    count, cluster = kernel.tiling.threads, kernel.tiling.cluster
    engines, used = (
        [_for_this_cpu(kernel) for _ in range(cluster)],
        kernel.shared * np.dtype(kernel.tiling.element).itemsize,
    )
    chips = [engine.get_global_value_address("on_chip") for engine in engines]

    def run(values, **own):
        vars(me).update(own, chips=chips, chip=chips[own["block"] % cluster])
        address = engines[me.block % cluster].get_function_address("kernel")
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(values))(address)(*values)

    def start(blocks, *arguments):
        values = [value.ctypes.data if isinstance(value, np.ndarray) else value for value in arguments]
        for first in range(0, blocks, cluster):
            places, meeting = [], threading.Barrier(count * cluster)
            for block, chip in enumerate(chips, first):
                ctypes.memset(chip, 0xFF, SHARED_BYTES)  # NaN
                warps = [Warp() for _ in range(count // 32)]
                shared = {"block": block, "barrier": threading.Barrier(count), "cluster": meeting}
                places += [{"index": index, "warp": warps[index // 32], **shared} for index in range(count)]
            threads = [threading.Thread(target=run, args=(values,), kwargs=place) for place in places]
            for action in threading.Thread.start, threading.Thread.join:
                for thread in threads:
                    action(thread)
            for chip in chips:
                assert set(ctypes.string_at(chip, SHARED_BYTES)[used:]) <= {0xFF}, "a write past the shared memory"

    return start


def _emulating(function):
    card = mock.patch.object(simulator.Simulator, "limits", Limits((9, 0), 1, 200_000, 2**30, threads=64))
    blocks = mock.patch.object(simulator.Simulator, "drawn", (2**10, 32))
    return card(blocks(mock.patch.object(simulator, "launcher", functools.cache(_on_threads))(function)))


@_emulating
def emulate(case, dtype, paths, hidden, shape="null"):
    problem, network, risk = CASES[case]
    if json.loads(hidden):
        network = type(network)(**{**vars(network), "hidden": json.loads(hidden)})
    with tuning.trying(json.loads(shape) and Shape(*json.loads(shape))):
        return mismatch(problem(), network, risk, SIMULATED, int(paths), dtype)


if __name__ == "__main__":
    commands = {one.__name__: one for one in (assemble, cluster, features, every, emulate)}
    print(json.dumps(commands[sys.argv[1]](*sys.argv[2:])))
