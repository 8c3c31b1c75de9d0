"""The contract between models and backends: the ops, their parameters and states, and how ranks share them."""

from braid.ops.params import Activation, Experts, ExpertWeights, Linear, Mlp, Norm, Rope, Router
from braid.ops.protocol import OP_NAMES, Collectives, Forward, Ops, Tensor
from braid.ops.state import Conv, DeltaRule, Hidden, KVState, State

__all__ = [
    "OP_NAMES",
    "Activation",
    "Collectives",
    "Conv",
    "DeltaRule",
    "ExpertWeights",
    "Experts",
    "Forward",
    "Hidden",
    "KVState",
    "Linear",
    "Mlp",
    "Norm",
    "Ops",
    "Rope",
    "Router",
    "State",
    "Tensor",
]
