"""How a model is divided among ranks."""

from braid.parallel.layout import RankLayout

__all__ = ["RankLayout"]
