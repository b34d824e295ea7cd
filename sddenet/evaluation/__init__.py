"""Measuring a given policy: scores, estimates with error bars, and checks of the gradient."""
