"""Checks of the compiled CUDA build that need no GPU. The simulator must be off, so tests run this as a script.

`assemble SM` compiles the paper's six configurations. `emulate CASE ...` runs the IR that goes to
NVIDIA's compiler on CPU threads instead, which covers what the simulator replaces: the intrinsics,
the register-blocked product, alignment and the order of the kernel's arguments.
"""

import ctypes
import json
import re
import sys
import threading
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
from cuda_cases import CASES, SIMULATED, mismatch

import sddenet as sd
from sddenet.engine import cache, cuda
from sddenet.engine.cuda_plan import SIGNATURE, THREADS, Limits, choose_block, kernel_source
from sddenet.engine.plan import Plan
from sddenet.kernels.compiler import nvidia
from sddenet.kernels.host import target_machine
from sddenet.kernels.primitives import Rows
from sddenet.model import Model
from sddenet.policy import new_policy
from sddenet.presets import paper_network

CARDS = {"80": Limits((8, 0), 108, 162 * 1024, 2**35), "90": Limits((9, 0), 132, 226 * 1024, 2**36)}
REGISTERS = ("tid.x", "tid.y", "ntid.x", "ntid.y", "ctaid.x")
SHARED_BYTES = 2**18


def assemble(card):
    reports = {}
    for name, make in sd.problems.BUILT_IN.items():
        for kind, batch in [("lstm", 128), ("mlp", 128), *[("lstm", 16384)] * (name == "portfolio")]:
            model = Model(make())
            plan = Plan(
                model, new_policy(model, paper_network(model.problem, kind), True, np.random.default_rng(0)), "float32"
            )
            block = choose_block(plan, batch, CARDS[card])
            kernel = cache.load_source(kernel_source(plan, block), "offline")["kernel"]
            built = nvidia.assemble(kernel, SIGNATURE, "float32", block.width, THREADS, CARDS[card].capability)
            reports[f"{name} {kind} {batch}"] = {
                "registers": int(re.search(r"Used (\d+) registers", built.log)[1]),
                "spilled": [int(n) for n in re.findall(r"(\d+) bytes (?:spill|stack frame)", built.log)],
                "float64": built.ptx.count(".f64"),
                "atomics": len(re.findall(r"\b(?:atom|red)\.", built.ptx)),
                "unplaced": len(re.findall(r"\b(?:ld|st)\.(?:v\d\.)?[fusb]\d", built.ptx)),
                "cubin": built.cubin[:4].hex(),
                **block._asdict(),
            }
    return reports


def _shims():
    """The GPU's registers and barrier, from a table that each thread keeps under a pthread key."""
    table = "%key = load i32, ptr @key\n%table = call ptr @pthread_getspecific(i32 %key)"
    reads = [
        f"define i32 @gpu_{name}() {{\n{table}\n"
        f"%at = getelementptr i32, ptr %table, i32 {i}\n%v = load i32, ptr %at\nret i32 %v\n}}"
        for i, name in enumerate(REGISTERS)
    ]
    return (
        "\n".join(reads)
        + f"""
@key = global i32 0
@barrier = global [64 x i64] zeroinitializer
@on_chip = addrspace(3) global [{SHARED_BYTES} x i8] zeroinitializer, align 16
declare ptr @pthread_getspecific(i32)
declare i32 @pthread_barrier_wait(ptr)
define void @gpu_barrier() {{
call i32 @pthread_barrier_wait(ptr @barrier)
ret void
}}"""
    )


def _for_this_cpu(function, element, width):
    from numba.cuda.cudadrv import nvvm

    with mock.patch.object(nvvm, "compile_ir", wraps=nvvm.compile_ir) as compiler:
        nvidia.assemble(function, SIGNATURE, element, width, THREADS, (9, 0))
    module = llvm.parse_assembly(_shims())
    for text in compiler.call_args.args[0]:
        text = re.sub(r"(?m)^(target |!nvvm).*$", "", text).replace("__nv_", "")
        text = text.replace("llvm.nvvm.read.ptx.sreg.", "gpu_").replace("llvm.nvvm.barrier0", "gpu_barrier")
        module.link_in(llvm.parse_assembly(text))
    entry = next(f.name for f in module.functions if "sddenet_simulated6kernel" in f.name)
    return llvm.create_mcjit_compiler(module, target_machine()), entry


def _run_on_threads(function, blocks, block, arguments, shared, dtype):
    if not hasattr(function, "native"):
        function.native = _for_this_cpu(function, dtype.name, block[0])
    (engine, entry), libc = function.native, ctypes.CDLL(None)
    engine.finalize_object()
    key, barrier, on_chip = (
        ctypes.c_void_p(engine.get_global_value_address(name)) for name in ("key", "barrier", "on_chip")
    )
    kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(engine.get_function_address(entry))
    values = [a.data.ctypes.data if isinstance(a, Rows) else a for a in arguments]
    libc.pthread_key_create(key, None)
    libc.pthread_barrier_init(barrier, None, block[0] * block[1])

    def run(*registers):
        table = (ctypes.c_int32 * len(REGISTERS))(*registers)
        libc.pthread_setspecific(ctypes.c_uint.from_address(key.value), table)
        kernel(*values)

    for index in range(blocks):
        ctypes.memset(on_chip, 0xFF, SHARED_BYTES)  # NaN
        threads = [threading.Thread(target=run, args=(x, y, *block, index)) for x, y in np.ndindex(*block)]
        for action in threading.Thread.start, threading.Thread.join:
            for thread in threads:
                action(thread)
        assert set(ctypes.string_at(on_chip, SHARED_BYTES)[shared * dtype.itemsize :]) <= {0xFF}, (
            "a write past the shared memory"
        )


def emulate(case, dtype, paths, processors, shared, hidden):
    problem, network, risk = CASES[case]
    network = type(network)(**{**vars(network), "hidden": json.loads(hidden)})
    card = Limits((9, 0), int(processors), int(shared), 2**30)
    with mock.patch.object(cuda, "SIMULATED", card), mock.patch.object(nvidia, "simulate", _run_on_threads):
        return mismatch(problem(), network, risk, SIMULATED, int(paths), dtype)


if __name__ == "__main__":
    print(json.dumps({"assemble": assemble, "emulate": emulate}[sys.argv[1]](*sys.argv[2:])))
