"""How a model is divided among ranks, and how they are started and driven."""

from braid.parallel.layout import LayoutError, RankLayout
from braid.parallel.placement import Placement

__all__ = ["LayoutError", "Placement", "RankLayout"]
