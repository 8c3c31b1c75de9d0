"""Multi-token prediction: small layers that were trained with the model, and share its embedding and output head."""

from collections.abc import Sequence
from dataclasses import dataclass

from braid.core.batch import Batch, Rows
from braid.layers.block import Block
from braid.layers.decoder import Decoder
from braid.ops import Hidden, Linear, Norm, Ops, Tensor


@dataclass(frozen=True, kw_only=True)
class MtpLayer:
    """The weights of one module, as a family's file takes them from its checkpoints."""

    embedding_norm: Norm
    hidden_norm: Norm
    projection: Linear  # of [embedding | hidden state]
    block: Block
    final_norm: Norm


class MtpHead:
    """Module k reads the hidden state of k + 1 positions back, taken before or after the model's final norm."""

    def __init__(self, target: Decoder, layers: Sequence[MtpLayer], reads_after_norm: bool) -> None:
        self.target = target
        self.reads_after_norm = reads_after_norm
        self.hidden = Hidden(target.embedding.width, depth=len(layers))
        self.taps = [len(target.blocks)]
        self.modules = [_Module(self, layer, shift) for shift, layer in enumerate(layers, 1)]

    def observe(self, ops: Ops[Tensor], tapped: list[Tensor]) -> Tensor:
        (x,) = tapped
        return ops.norm(x, self.target.norm) if self.reads_after_norm else x


@dataclass(frozen=True, eq=False)
class _Module:
    head: MtpHead
    layer: MtpLayer
    shift: int

    @property
    def block(self) -> Block:
        return self.layer.block

    def __call__(self, ops: Ops[Tensor], batch: Batch) -> Tensor:
        head = self.head
        layer = self.layer
        embedding = ops.norm(head.target.embedding.look_up(ops, batch), layer.embedding_norm)
        hidden = ops.norm(ops.load_hidden(head.hidden, batch, self.shift), layer.hidden_norm)
        (x,) = ops.linear(ops.concat(embedding, hidden), layer.projection)

        batch = batch.with_output_rows(Rows.LOGITS)
        x = layer.block(ops, x, batch)
        normed = ops.norm(x, layer.final_norm)
        ops.save_hidden(normed if head.reads_after_norm else x, head.hidden, batch)
        return head.target.head.draft_logits(ops, normed, batch)
