"""Benchmarks against JAX and PyTorch. Run `python -m bench --help` from the checkout, on Linux."""
