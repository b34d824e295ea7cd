"""The largest requests that are accepted. docs/reliability.md lists them."""

from . import cgroups

STEPS = 100_000  # of the horizon, and of any lag or window
DIMENSION = 2_000
WIDTH = 8_192  # of a hidden layer
LAYERS = 64
OPERATIONS = 2_000  # in one traced function
VALUES = 1_000_000  # held by one traced function
PATHS = 2**30
POPULATION = 2**20
ITERATIONS = 10**9
SMALL = 2**24  # bytes: a tenth of what the libraries take
SCORE_BYTES = 160  # of memory for each path in an estimate


def require_memory(needed: float, what: str, remedy: str) -> None:
    if needed < SMALL:  # asking takes a millisecond, and a run asks a hundred times
        return
    import psutil  # here, as it is slow to import and most runs never ask

    available = min(psutil.virtual_memory().available, cgroups.free_memory())
    if needed > available:
        raise ValueError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB is free. {remedy}"
        )
