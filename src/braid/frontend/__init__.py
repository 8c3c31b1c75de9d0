"""Checks requests, feeds them to an engine, and turns its sequences into results."""
