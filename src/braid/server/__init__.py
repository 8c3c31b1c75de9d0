"""The HTTP server. Each protocol is a thin translation to and from `Service`."""
