"""One tile's paths through time, forward and back."""
