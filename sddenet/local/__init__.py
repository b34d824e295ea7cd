"""Methods that learn a value function as well as its gradient, for parabolic PDEs.

Each states its loss as a control problem whose "control" is a network's output, so the tracer,
the rollout kernel and Adam do all the work. A network that is no longer trained is plain NumPy.
"""
