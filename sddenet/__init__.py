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
    "model.pde": ["PDE"],
    "model.problem": ["Problem", "thread_safe"],
    "model.random": ["Random"],
    "model.population": ["mean"],
    "model.control_sets": ["Simplex", "Choice", "Interval"],
    "policies.networks": ["DeepONet", "FourierOperator", "DeepSet", "Convex", "LSTM", "GRU", "PeepholeLSTM", "MLP"],
    "policies.policy": ["Policy"],
    "model.risk": ["CVaR", "Entropic", "MeanVariance"],
    "methods.training": ["train"],
    "evaluation.scoring": ["evaluate", "simulate"],
    "evaluation.sensitivities": ["sensitivities"],
    "methods.checking": ["gradcheck"],
    "results.result": ["Result"],
    "results.storage": ["load"],
    "sweeps.running": ["sweep"],
    "results.sweep": ["Sweep", "load_sweep"],
    "plotting.figures": ["plot"],
    "methods.pde.solving": ["solve"],
    "results.solution": ["Solution"],
    "methods.data.estimation": ["fit"],
    "methods.data.generating": ["fit_generator"],
    "results.fit": ["Fit"],
    "results.generator": ["Generator"],
    "support.errors": ["DivergenceError"],
}
__all__ = [
    "GRU",
    "LSTM",
    "MLP",
    "PDE",
    "CVaR",
    "Choice",
    "Convex",
    "DeepONet",
    "DeepSet",
    "DivergenceError",
    "Entropic",
    "Fit",
    "FourierOperator",
    "Generator",
    "Interval",
    "MeanVariance",
    "PeepholeLSTM",
    "Policy",
    "Problem",
    "Random",
    "Result",
    "Simplex",
    "Solution",
    "Sweep",
    "evaluate",
    "fit",
    "fit_generator",
    "gradcheck",
    "load",
    "load_sweep",
    "mean",
    "plot",
    "problems",
    "sensitivities",
    "simulate",
    "solve",
    "sweep",
    "thread_safe",
    "train",
]  # fmt: skip

if TYPE_CHECKING:
    from . import problems
    from .evaluation.scoring import evaluate, simulate
    from .evaluation.sensitivities import sensitivities
    from .methods.checking import gradcheck
    from .methods.data.estimation import fit
    from .methods.data.generating import fit_generator
    from .methods.pde.solving import solve
    from .methods.training import train
    from .model.control_sets import Choice, Interval, Simplex
    from .model.pde import PDE
    from .model.population import mean
    from .model.problem import Problem, thread_safe
    from .model.random import Random
    from .model.risk import CVaR, Entropic, MeanVariance
    from .plotting.figures import plot
    from .policies.networks import LSTM, MLP, Convex, DeepONet, DeepSet, FourierOperator
    from .policies.networks.recurrent import GRU, PeepholeLSTM
    from .policies.policy import Policy
    from .results.fit import Fit
    from .results.generator import Generator
    from .results.result import Result
    from .results.solution import Solution
    from .results.storage import load
    from .results.sweep import Sweep, load_sweep
    from .support.errors import DivergenceError
    from .sweeps.running import sweep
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
