"""The three problems of Han & Hu (2021), as the paper's equations state them, and three PDEs."""

from .consumption import Consumption
from .linear_quadratic import LinearQuadratic
from .pdes import HJB, AllenCahn, Merton
from .portfolio import Portfolio

BUILT_IN = {"lq": LinearQuadratic, "consumption": Consumption, "portfolio": Portfolio}
PDES = {"hjb": HJB, "allen-cahn": AllenCahn, "merton": Merton}

__all__ = ["BUILT_IN", "HJB", "PDES", "AllenCahn", "Consumption", "LinearQuadratic", "Merton", "Portfolio"]
