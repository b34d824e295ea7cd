"""The few operations that differ between the CPU and a GPU. Barriers are the caller's business, unless stated.

product(out, a, a_row, a_col, b, rows, depth, keep)
    out[i] (+)= Σ_k a[i * a_row + k * a_col] * b[k].
dense(out, tile, layer, transposed, b, keep)
    The same, for a layer's weights or their transpose.
dense_back(adj_source, tile, layer, adj_out, first, last)
    Add the adjoint of a layer's input, of which only the rows from `first` to `last` are needed.
sparse_dense(out, tile, layer, b), sparse_dense_back(adj_source, tile, layer, adj_out, first, last, source)
    The same two for a layer beside a ReLU. The CPU skips the units that are off on all of a tile's paths.
frame_at(tile, tape, s), next_frame(tile, tape, s)
    The working copy of frame s, and where to write the rows that it hands on to frame s + 1.
advance_frame(tile, tape, s)
    Between two barriers, put frame s on the tape. Returns frame s + 1.
save_frame(tile, tape, s), segment_start(tape, s), rewind(tile, tape, s)
    Keep what is wanted of frame s; the first frame that the tape holds with it; and bring such a frame back.
    A GPU's tape is one segment.
restore_frame(tile, tape, s)
    Fetch frame s for the adjoint.
finish_frame(tile, tape, frame, s)
    Account for the weights' gradient from a frame whose adjoint is done.
finish_opening(tile, tape)
    The same for a network's opening.
"""

from sddenet.kernels.language.primitives import per_target

from .cpu import products
from .cpu import tiles as cpu
from .cuda import tiles as gpu

product = per_target(products.product, gpu.product)
dense = per_target(products.dense, gpu.dense)
dense_back = per_target(products.dense_back, gpu.dense_back)
sparse_dense = per_target(products.sparse_dense, gpu.sparse_dense)
sparse_dense_back = per_target(products.sparse_dense_back, gpu.sparse_dense_back)
frame_at = per_target(cpu.frame_at, gpu.frame_at)
next_frame = per_target(cpu.next_frame, gpu.next_frame)
advance_frame = per_target(cpu.next_frame, gpu.advance_frame)
save_frame = per_target(cpu.save_frame, gpu.leave_frame)
segment_start = per_target(cpu.segment_start, gpu.segment_start)
rewind = per_target(cpu.rewind, gpu.leave_frame)
restore_frame = per_target(cpu.frame_at, gpu.restore_frame)
finish_frame = per_target(cpu.finish_frame, gpu.finish_frame)
finish_opening = per_target(cpu.finish_opening, gpu.finish_opening)
