"""Numba's side of the kernels: types, intrinsics and the two ways to machine code."""
