"""Reads GGUF files, and gives their keys and tensors transformers' names."""
