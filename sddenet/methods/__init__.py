"""The ways to solve a problem, and the one runner that drives them."""
