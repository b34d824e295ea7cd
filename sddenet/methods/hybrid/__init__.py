"""Hybrid-Now: dynamic programming, with an actor and a critic for each step."""
