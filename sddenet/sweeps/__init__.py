"""Many runs, over a grid of values and seeds."""
