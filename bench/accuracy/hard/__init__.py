"""Ordinary problems that are hard to train, with their answers."""
