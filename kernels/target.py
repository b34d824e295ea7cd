"""The few operations that differ between the CPU and a GPU.

product(out, a, a_row, a_col, b, rows, depth, keep)
    out[i] (+)= Σ_k a[i * a_row + k * a_col] * b[k]. Barriers are the caller's business.
frame_at(tile, tape, s)
    The working copy of frame s. Frames s and s + 1 can be used together.
save_frame(tile, tape, frame, s), restore_frame(tile, tape, s)
    Put a finished frame on the tape, and fetch it for the adjoint.
stage_weights(tile, tape, backward)
    Make the weights ready for one direction of the time loop.
finish_frame(tile, tape, frame, s)
    Account for the weights' gradient from a frame whose adjoint is done.
"""

from . import cpu, gpu
from .primitives import per_target

product = per_target(cpu.product, gpu.product)
frame_at = per_target(cpu.frame_at, gpu.frame_at)
save_frame = per_target(cpu.save_frame, gpu.save_frame)
restore_frame = per_target(cpu.frame_at, gpu.restore_frame)
stage_weights = per_target(cpu.stage_weights, gpu.stage_weights)
finish_frame = per_target(cpu.finish_frame, gpu.finish_frame)
