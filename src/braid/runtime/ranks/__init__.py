"""Runs one model in several processes: starting the ranks, calling them, and the collectives between them."""
