"""The HTTP protocols, each translated to and from `Service`."""
