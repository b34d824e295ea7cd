"""The three problems of Han & Hu (2021), as the paper's equations state them."""

from .consumption import Consumption
from .linear_quadratic import LinearQuadratic
from .portfolio import Portfolio

BUILT_IN = {"lq": LinearQuadratic, "consumption": Consumption, "portfolio": Portfolio}

__all__ = ["BUILT_IN", "Consumption", "LinearQuadratic", "Portfolio"]
