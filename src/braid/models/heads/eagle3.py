"""EAGLE-3: a separately trained layer that reads three depths of the model, and has a smaller vocabulary.

SpecForge saves a flat config and calls the layer `midlayer`. Speculators nests the config and calls it `layers.0`.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from braid.checkpoint import Config, WeightStore
from braid.core import validation as check
from braid.core.batch import Batch, Rows
from braid.errors import BraidError
from braid.layers.attention import Attention, AttentionSpec
from braid.layers.block import Block, output_rows
from braid.layers.decoder import Decoder
from braid.layers.mlp import DenseMlp, MlpSpec
from braid.layers.sharded import ColumnParallelLinear, Embedding
from braid.layers.weights import NormSpec, linear, rms_norm
from braid.ops import Hidden, Ops, Tensor
from braid.ops.sharding import RankLayout

_TAPS_KEY = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True, kw_only=True)
class Eagle3Config:
    hidden_size: int
    draft_vocab_size: int
    taps: list[int]  # the model's layers whose inputs are read
    norm: NormSpec
    attention: AttentionSpec
    mlp: MlpSpec
    norms_each_tap: bool
    norms_joined_taps: bool
    norms_residual: bool  # the residual stream starts from the normed hidden state
    norms_saved_state: bool  # later drafts read this one's state after the final norm

    @classmethod
    def read(cls, outer: Config, target: Decoder) -> "Eagle3Config":
        is_nested = "transformer_layer_config" in outer
        layer = outer.section("transformer_layer_config") if is_nested else outer
        depth = len(target.blocks)
        options = outer.with_defaults(**outer.section("eagle_config").values)
        options = options.with_defaults(**{_TAPS_KEY: [2, depth // 2, depth - 3]})
        taps = options.items(_TAPS_KEY, int)
        if not taps:
            raise BraidError(f"{outer.source}: {_TAPS_KEY} must name at least one layer")
        hidden_size = layer.integer("hidden_size")
        return cls(
            hidden_size=hidden_size,
            draft_vocab_size=options.integer("draft_vocab_size", target.vocab_size),
            taps=[check.integer(f"{outer.source}: each of {_TAPS_KEY}", tap, 0, depth) for tap in taps],
            norm=NormSpec.read(layer),
            attention=replace(AttentionSpec.read(layer), input_width=2 * hidden_size, first_position=1),
            mlp=MlpSpec.read(layer),
            norms_each_tap=options.flag("fc_norm", False),
            norms_joined_taps=options.flag("norm_before_fc", False),
            norms_residual=options.flag("norm_before_residual", is_nested),
            norms_saved_state=options.flag("norm_output", False),
        )


class _Eagle3Block(Block):
    """A pre-norm layer whose attention reads each token's embedding beside the hidden state."""

    def __init__(self, head_weights: WeightStore, config: Eagle3Config, layout: RankLayout, target: Decoder) -> None:
        self.norms_residual = config.norms_residual
        if head_weights.has_module("embed_tokens") or config.hidden_size != target.embedding.width:
            table = head_weights.take("embed_tokens.weight", target.vocab_size, config.hidden_size)
            self.embed = Embedding(table, layout).look_up_ids  # rows that a prompt gives are in the model's own space
        else:
            self.embed = target.embedding.look_up
        weights = head_weights.scope("midlayer" if head_weights.has_module("midlayer.hidden_norm") else "layers.0")
        self.hidden_norm = rms_norm(weights.scope("hidden_norm"), config.norm)
        self.embedding_norm = rms_norm(weights.scope("input_layernorm"), config.norm)
        self.mlp_norm = rms_norm(weights.scope("post_attention_layernorm"), config.norm)
        self.attention = Attention(weights.scope("self_attn"), config.attention, layout)
        self.mlp = DenseMlp(weights.scope("mlp"), config.mlp, layout)

    def __call__(self, ops: Ops[Tensor], x: Tensor, batch: Batch) -> Tensor:
        normed = ops.norm(x, self.hidden_norm)
        embedding = ops.norm(self.embed(ops, batch), self.embedding_norm)
        mixed = self.attention(ops, ops.concat(embedding, normed), batch)
        x = ops.add(output_rows(ops, normed if self.norms_residual else x, batch), mixed, 1.0)
        return ops.add(x, self.mlp(ops, ops.norm(x, self.mlp_norm)), 1.0)


class Eagle3:
    """The head, which is also its own one module."""

    shift = 1

    def __init__(self, weights: WeightStore, outer: Config, layout: RankLayout, target: Decoder) -> None:
        config = Eagle3Config.read(outer, target)
        self.config = config
        self.taps = config.taps
        self.hidden = Hidden(config.hidden_size, depth=1)
        self.modules = [self]
        self.vocab_size = target.vocab_size

        tap_width = target.embedding.width
        joined_width = len(config.taps) * tap_width
        self.tap_norms = []
        if config.norms_each_tap:
            spec = replace(config.norm, width=tap_width)
            self.tap_norms = [rms_norm(weights.scope(f"fc_norm.{tap}"), spec) for tap in range(len(config.taps))]
        self.joined_norm = None
        if config.norms_joined_taps:
            self.joined_norm = rms_norm(weights.scope("input_norm"), replace(config.norm, width=joined_width))
        self.fc = linear(weights.scope("fc"), config.hidden_size, joined_width, has_bias="fc.bias" in weights)

        self.block = _Eagle3Block(weights, config, layout, target)
        self.norm = rms_norm(weights.scope("norm"), config.norm)
        self.target_tokens = _target_tokens(weights, config.draft_vocab_size, target.vocab_size)
        head_shape = (config.draft_vocab_size, config.hidden_size)
        self.head = target.head
        if weights.has_module("lm_head") or head_shape != (target.vocab_size, tap_width):
            self.head = ColumnParallelLinear(linear(weights.scope("lm_head"), *head_shape), layout)

    def observe(self, ops: Ops[Tensor], tapped: list[Tensor]) -> Tensor:
        if self.tap_norms:
            tapped = [ops.norm(x, norm) for x, norm in zip(tapped, self.tap_norms, strict=True)]
        joined = ops.concat(*tapped)
        if self.joined_norm:
            joined = ops.norm(joined, self.joined_norm)
        (hidden,) = ops.linear(joined, self.fc)
        return hidden

    def __call__(self, ops: Ops[Tensor], batch: Batch) -> Tensor:
        hidden = ops.load_hidden(self.hidden, batch, self.shift)
        batch = batch.with_output_rows(Rows.LOGITS)
        x = self.block(ops, hidden, batch)
        normed = ops.norm(x, self.norm)
        ops.save_hidden(normed if self.config.norms_saved_state else x, self.hidden, batch)
        if self.target_tokens is None:
            return self.head.draft_logits(ops, normed, batch)
        return ops.spread(self.head(ops, normed), self.target_tokens, self.vocab_size)


def _target_tokens(weights: WeightStore, count: int, vocab_size: int) -> NDArray[np.integer] | None:
    """Returns the model's token for each of the head's, or None if they are the same.

    `d2t` holds what to add to each draft token. `t2d` says the same again.
    """
    weights.take_integers("t2d")
    offsets = weights.take_integers("d2t")
    if offsets is None and count == vocab_size:
        return None
    if offsets is not None and len(offsets) == count:
        tokens = np.arange(count) + offsets
        if tokens.min() >= 0 and tokens.max() < vocab_size:
            return tokens
    raise BraidError(f"{weights.source}: d2t must map {count} draft tokens into the model's {vocab_size}")
