"""`braid bench` and `braid bench serve`."""
