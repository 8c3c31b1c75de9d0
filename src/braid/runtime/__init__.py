"""Fits a model to this machine's memory and to its ranks, and starts an engine on it."""
