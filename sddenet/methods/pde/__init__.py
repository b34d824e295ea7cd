"""Solvers of parabolic PDEs. Each states its loss as a control problem whose control is a network's output."""
