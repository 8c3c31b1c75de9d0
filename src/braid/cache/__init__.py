"""Which sequence holds which part of the cache. Only numbers live here; the backends hold the contents."""

from braid.cache.footprint import Footprint, pages_for
from braid.cache.lease import Lease
from braid.cache.manager import CacheManager
from braid.cache.pool import NO_UNIT

__all__ = ["NO_UNIT", "CacheManager", "Footprint", "Lease", "pages_for"]
