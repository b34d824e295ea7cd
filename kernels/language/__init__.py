"""The vocabulary that kernels are written in, and functions built from it alone."""
