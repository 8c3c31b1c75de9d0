"""Checks requests, feeds them to an engine, and turns its sequences into results.

A `Frontend` is a loaded model. Its `PromptReader` makes a `Request` of a prompt. Its driver, blocking or in the
background, steps the engine through a `RequestTracker`, which hands each new token to the request that owns it.
"""
