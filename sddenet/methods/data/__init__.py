"""Learning from observed data: a problem's parameters, and a generator of a series."""
