"""The few operations that differ between the CPU and a GPU. Barriers are the caller's business, unless stated.

product(out, a, a_row, a_col, b, rows, depth, keep)
    out[i] (+)= Σ_k a[i * a_row + k * a_col] * b[k].
dense(out, tile, layer, transposed, b, keep)
    The same, for a layer's weights or their transpose.
frame_at(tile, tape, s), next_frame(tile, tape, s)
    The working copy of frame s, and where to write the rows that it hands on to frame s + 1.
advance_frame(tile, tape, s)
    Between two barriers, put frame s on the tape. Returns frame s + 1.
restore_frame(tile, tape, s)
    Fetch frame s for the adjoint.
finish_frame(tile, tape, frame, s)
    Account for the weights' gradient from a frame whose adjoint is done.
"""

from sddenet.kernels.language.primitives import per_target

from .cpu import tiles as cpu
from .cuda import tiles as gpu

product = per_target(cpu.product, gpu.product)
dense = per_target(cpu.dense, gpu.dense)
frame_at = per_target(cpu.frame_at, gpu.frame_at)
next_frame = per_target(cpu.next_frame, gpu.next_frame)
advance_frame = per_target(cpu.next_frame, gpu.advance_frame)
restore_frame = per_target(cpu.frame_at, gpu.restore_frame)
finish_frame = per_target(cpu.finish_frame, gpu.finish_frame)
