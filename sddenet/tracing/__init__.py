"""From a problem's NumPy methods to kernel source.

`array` and `functions` record operations as a `graph`, `trace` runs the user's methods over the
time grid, and `emit` writes each graph out using the forward and adjoint of its `operations`.
"""
