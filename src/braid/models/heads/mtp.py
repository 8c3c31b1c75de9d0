"""Multi-token prediction: small layers that were trained with the model, and share its embedding and output head."""

from collections.abc import Sequence
from dataclasses import dataclass

from braid.core.batch import Batch
from braid.layers.decoder import Decoder, Layer
from braid.ops import Hidden, Linear, Norm, Ops, Tensor


@dataclass(frozen=True)
class MtpLayer:
    embedding_norm: Norm
    hidden_norm: Norm
    projection: Linear  # of [embedding | hidden state]
    layer: Layer
    final_norm: Norm


class MtpHead:
    def __init__(self, target: Decoder, layers: Sequence[MtpLayer], after_norm: bool) -> None:
        """Layer k reads the hidden state k + 1 positions back, taken before or after the model's final norm."""
        self.target, self.after_norm = target, after_norm
        self.hidden = Hidden(target.embedding.width, len(layers))
        self.taps = [len(target.layers)]
        self.modules = [_Stage(self, weights, shift) for shift, weights in enumerate(layers, 1)]

    def observe(self, ops: Ops[Tensor], streams: list[Tensor]) -> Tensor:
        return ops.norm(streams[0], self.target.norm) if self.after_norm else streams[0]


class _Stage:
    def __init__(self, head: MtpHead, weights: MtpLayer, shift: int) -> None:
        self.head, self.weights, self.layer, self.shift = head, weights, weights.layer, shift

    def __call__(self, ops: Ops[Tensor], batch: Batch) -> Tensor:
        head, weights = self.head, self.weights
        embedding = ops.norm(head.target.embedding.look_up(ops, batch), weights.embedding_norm)
        hidden = ops.norm(ops.load_hidden(head.hidden, batch, self.shift), weights.hidden_norm)
        (x,) = ops.linear(ops.concat(embedding, hidden), weights.projection)
        x = self.layer(ops, x, batch, is_last=True)
        normed = ops.norm(x, weights.final_norm)
        ops.save_hidden(normed if head.after_norm else x, head.hidden, batch)
        return head.target.head.draft_logits(ops, normed, batch)
