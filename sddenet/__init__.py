"""Neural policies for stochastic control problems with delay."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# In a checkout, `kernels/` and `cli/` lie beside this folder; an install puts them inside it.
if not (Path(__file__).parent / "kernels").is_dir():
    __path__.append(str(Path(__file__).parents[1]))

# Names are imported on first use, so that the command line starts at once.
_HOMES = {
    "problem": ["Problem", "PDE", "thread_safe"],
    "networks": ["LSTM", "GRU", "PeepholeLSTM", "MLP"],
    "policy": ["Policy"],
    "risk": ["CVaR", "Entropic", "MeanVariance"],
    "training": ["train"],
    "evaluation": ["evaluate", "simulate"],
    "gradients": ["gradcheck"],
    "result": ["Result"],
    "storage": ["load"],
    "sweeps": ["sweep"],
    "sweep_result": ["Sweep", "load_sweep"],
    "plots": ["plot"],
    "local.solving": ["solve"],
    "local.solution": ["Solution"],
    "divergence": ["DivergenceError"],
}
__all__ = [
    "GRU",
    "LSTM",
    "MLP",
    "PDE",
    "CVaR",
    "DivergenceError",
    "Entropic",
    "MeanVariance",
    "PeepholeLSTM",
    "Policy",
    "Problem",
    "Result",
    "Solution",
    "Sweep",
    "evaluate",
    "gradcheck",
    "load",
    "load_sweep",
    "plot",
    "problems",
    "simulate",
    "solve",
    "sweep",
    "thread_safe",
    "train",
]  # fmt: skip

if TYPE_CHECKING:
    from . import problems
    from .divergence import DivergenceError
    from .evaluation import evaluate, simulate
    from .gradients import gradcheck
    from .local.solution import Solution
    from .local.solving import solve
    from .networks import GRU, LSTM, MLP, PeepholeLSTM
    from .plots import plot
    from .policy import Policy
    from .problem import PDE, Problem, thread_safe
    from .result import Result
    from .risk import CVaR, Entropic, MeanVariance
    from .storage import load
    from .sweep_result import Sweep, load_sweep
    from .sweeps import sweep
    from .training import train
else:

    def __getattr__(name: str) -> Any:
        if name == "problems":
            return importlib.import_module(".problems", __name__)
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f".{module}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
