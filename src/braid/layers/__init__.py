"""The parts that model families share, each written once against `Ops`.

A part is made from a scope of the checkpoint's weights, a typed spec, and the rank's layout. It takes its weights by
transformers' names, and brings every format, backend and layout with it.
"""
