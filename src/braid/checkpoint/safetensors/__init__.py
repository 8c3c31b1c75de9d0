"""Reads folders as transformers and the quantizers save them."""
