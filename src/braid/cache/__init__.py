"""Which sequence holds which part of the cache. Only numbers live here; the backends hold the contents."""

from braid.cache.manager import CacheManager, Lease

__all__ = ["CacheManager", "Lease"]
