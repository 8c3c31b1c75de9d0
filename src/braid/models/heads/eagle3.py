"""EAGLE-3: a separately trained Llama layer that reads three depths of the model, and has a smaller vocabulary.

SpecForge saves a flat config and calls the layer `midlayer`. Speculators nests the config and calls it `layers.0`.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from braid.checkpoint import Config, WeightStore
from braid.core import validation as check
from braid.core.batch import Batch
from braid.errors import BraidError
from braid.layers.attention import Attention, AttentionSpec
from braid.layers.decoder import Decoder, Layer
from braid.layers.feed_forward import DenseMlp
from braid.layers.sharded import Embedding, Outputs
from braid.layers.weights import linear, norm
from braid.ops import Hidden, Ops, Tensor
from braid.ops.sharding import RankLayout

_TAPS = "eagle_aux_hidden_state_layer_ids"


def _target_tokens(weights: WeightStore, count: int, vocab_size: int) -> NDArray[np.integer] | None:
    """`d2t` holds what to add to each draft token. `t2d` says the same again."""
    weights.take_integers("t2d")
    if (offsets := weights.take_integers("d2t")) is None and count == vocab_size:
        return None
    tokens = np.arange(count) + offsets if offsets is not None and len(offsets) == count else np.array([-1])
    if tokens.min() < 0 or tokens.max() >= vocab_size:
        raise BraidError(f"{weights.source}: d2t must map {count} draft tokens into the model's {vocab_size}")
    return tokens


class Eagle3:
    """The head, and its one stage."""

    shift = 1

    def __init__(self, weights: WeightStore, outer: Config, layout: RankLayout, target: Decoder) -> None:
        is_nested = "transformer_layer_config" in outer
        config = outer.section("transformer_layer_config") if is_nested else outer
        options = outer.with_defaults(**outer.section("eagle_config").values)
        hidden, depth, tapped = config.integer("hidden_size"), len(target.layers), target.embedding.width
        taps = options.with_defaults(**{_TAPS: [2, depth // 2, depth - 3]}).items(_TAPS, int) or [-1]
        self.taps = [check.integer(f"{outer.source}: each of {_TAPS}", tap, 0, depth) for tap in taps]
        self.hidden, self.modules, self.vocab_size = Hidden(hidden, 1), [self], target.vocab_size
        self.norm_before_residual = options.flag("norm_before_residual", is_nested)
        self.norm_output = options.flag("norm_output", False)

        self.part_norms = [
            norm(weights.scope(f"fc_norm.{part}"), config, tapped)
            for part in range(len(taps))
            if options.flag("fc_norm", False)
        ]
        self.input_norm = (
            norm(weights.scope("input_norm"), config, len(taps) * tapped)
            if options.flag("norm_before_fc", False)
            else None
        )
        self.fc = linear(weights.scope("fc"), hidden, len(taps) * tapped, bias="fc.bias" in weights)
        has_embedding = weights.has_module("embed_tokens") or hidden != tapped
        self.embedding = (
            Embedding(weights.take("embed_tokens.weight", self.vocab_size, hidden), layout)
            if has_embedding
            else target.embedding
        )

        block = weights.scope("midlayer" if weights.has_module("midlayer.hidden_norm") else "layers.0")
        names = ("hidden_norm", "input_layernorm", "post_attention_layernorm")
        self.hidden_norm, embedding_norm, mlp_norm = (norm(block.scope(name), config, hidden) for name in names)
        spec = replace(AttentionSpec.read(config), input_width=2 * hidden, first_position=1)
        attention = Attention(block.scope("self_attn"), config, layout, spec)
        self.layer = Layer(embedding_norm, attention, mlp_norm, DenseMlp(block.scope("mlp"), config, layout))
        self.norm = norm(weights.scope("norm"), config, hidden)
        count = options.integer("draft_vocab_size", self.vocab_size)
        self.tokens = _target_tokens(weights, count, self.vocab_size)
        has_head = weights.has_module("lm_head") or (count, hidden) != (self.vocab_size, tapped)
        self.head = Outputs(linear(weights.scope("lm_head"), count, hidden), layout) if has_head else target.head

    def observe(self, ops: Ops[Tensor], streams: list[Tensor]) -> Tensor:
        x = ops.concat(*map(ops.norm, streams, self.part_norms) if self.part_norms else streams)
        return ops.linear(ops.norm(x, self.input_norm) if self.input_norm else x, self.fc)[0]

    def __call__(self, ops: Ops[Tensor], batch: Batch) -> Tensor:
        layer, hidden = self.layer, ops.load_hidden(self.hidden, batch, self.shift)
        normed = ops.norm(hidden, self.hidden_norm)
        both = ops.concat(ops.norm(self.embedding.look_up(ops, batch), layer.input_norm), normed)
        x = ops.take_logit_rows(normed if self.norm_before_residual else hidden, batch)
        x = ops.add(x, layer.mixer(ops, both, batch, is_last=True), 1.0)
        x = ops.add(x, layer.mlp(ops, ops.norm(x, layer.mlp_norm)), 1.0)
        normed = ops.norm(x, self.norm)
        ops.save_hidden(normed if self.norm_output else x, self.hidden, batch)
        if self.tokens is None:
            return self.head.draft_logits(ops, normed, batch)
        return ops.spread(self.head(ops, normed), self.tokens, self.vocab_size)
