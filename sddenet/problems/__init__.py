"""The three problems of Han & Hu (2021), as the paper's equations state them, a mean-field one, and three PDEs."""

from .consumption import Consumption
from .linear_quadratic import LinearQuadratic
from .pdes import HJB, AllenCahn, Merton
from .portfolio import Portfolio
from .systemic_risk import SystemicRisk

BUILT_IN = {"lq": LinearQuadratic, "consumption": Consumption, "portfolio": Portfolio}  # the paper's
PROBLEMS = {**BUILT_IN, "systemic-risk": SystemicRisk}
PDES = {"hjb": HJB, "allen-cahn": AllenCahn, "merton": Merton}

__all__ = [
    "BUILT_IN", "HJB", "PDES", "PROBLEMS", "AllenCahn", "Consumption", "LinearQuadratic", "Merton", "Portfolio",
    "SystemicRisk",
]  # fmt: skip
