"""Tracing a method that draws random numbers, for one path, into a program that a kernel runs for each.

`generator` stands in for its `rng`, and `surroundings` for its data. `functions` adds what equations have no use for,
and `program` turns the graph into instructions.
"""
