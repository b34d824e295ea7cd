"""Tile kernels and their adjoints, written once for the CPU and for CUDA.

Every kernel reads as code for one path. `primitives` says what that means on each target, and
`compiler` teaches it to Numba. Only `compiler` imports Numba, so a warm start never loads it.
"""
