"""The stack that every family is: embedding, pre-norm layers, output head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from braid.batch import Batch
from braid.checkpoint import Config, WeightStore
from braid.errors import BraidError
from braid.layers.feed_forward import MixtureOfExperts
from braid.layers.parts import linear, norm
from braid.layers.rope import context_length
from braid.ops import Hidden, Linear, Norm, Ops, State, Tensor


def layer_numbers(config: Config) -> range:
    return range(config.integer("num_hidden_layers", high=4096))


def layer_kinds(config: Config, key: str, names: tuple[str, str], default: Callable[[int], bool]) -> list[bool]:
    """Whether each layer is of the second kind. A config lists kinds by name, or as 0 and 1."""
    if key not in config:
        return list(map(default, layer_numbers(config)))
    kinds = config.items(key, object, len(layer_numbers(config)))
    if unknown := [kind for kind in kinds if kind not in (*names, 0, 1)]:
        raise BraidError(f"{config.source}: {key} has {unknown[0]!r}; the choices are {', '.join(names)}")
    return [kind in (names[1], 1) for kind in kinds]


class Mixer(Protocol):
    """The half of a layer that looks at other tokens, through the state that it declares."""

    states: list[State]

    def __call__(self, ops: Ops[Tensor], x: Tensor, batch: Batch, is_last: bool) -> Tensor:
        """In the last layer only the logit rows need a result, since nothing after it looks at the others."""


class FeedForward(Protocol):
    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Layer:
    input_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: FeedForward
    residual_scale: float = 1.0

    def __call__(self, ops: Ops[Tensor], x: Tensor, batch: Batch, is_last: bool) -> Tensor:
        mixed = self.mixer(ops, ops.norm(x, self.input_norm), batch, is_last)
        x = ops.add(ops.take_logit_rows(x, batch) if is_last else x, mixed, self.residual_scale)
        return ops.add(x, self.mlp(ops, ops.norm(x, self.mlp_norm)), self.residual_scale)


class DraftStage(Protocol):
    """Predicts the token after position p from token p and the hidden state of position p - shift. Its keys for that
    pair are at position p, so that a page depends on no later token and can be shared."""

    shift: int
    layer: Layer

    def __call__(self, ops: Ops[Tensor], batch: Batch) -> Tensor:
        """Gives the logit rows' logits, and saves what stands in for their hidden states."""


class DraftHead(Protocol):
    hidden: Hidden
    taps: list[int]  # the layers whose inputs it reads; the number of layers stands for their output

    @property
    def stages(self) -> Sequence[DraftStage]:
        """One for each draft. The last also makes any further ones."""

    def observe(self, ops: Ops[Tensor], streams: list[Tensor]) -> Tensor:
        """The hidden state, from the tapped ones."""


class Decoder:
    def __init__(
        self,
        weights: WeightStore,
        config: Config,
        halves: Callable[[WeightStore, int], tuple[Mixer, FeedForward]],  # of the layer with these weights and number
        *,
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        hidden = config.integer("hidden_size")
        self.vocab_size, self.context_length = config.integer("vocab_size"), context_length(config)
        self.embedding_scale = embedding_scale
        self.draft_head: DraftHead | None = None
        self.embedding = weights.take("model.embed_tokens.weight", self.vocab_size, hidden)
        self.layers = []
        for number in layer_numbers(config):
            scope = weights.scope(f"model.layers.{number}")
            mixer, mlp = halves(scope, number)
            input_norm = norm(scope.scope("input_layernorm"), config, hidden)
            self.layers.append(
                Layer(
                    input_norm,
                    mixer,
                    norm(scope.scope("post_attention_layernorm"), config, hidden),
                    mlp,
                    residual_scale,
                )
            )
        self.norm = norm(weights.scope("model.norm"), config, hidden)
        if config.flag("tie_word_embeddings", False) and "lm_head.weight" not in weights:
            self.head = Linear(self.embedding, scale=logit_scale)
        else:
            self.head = linear(weights.scope("lm_head"), self.vocab_size, hidden, scale=logit_scale)

    @property
    def all_layers(self) -> list[Layer]:
        return self.layers + [stage.layer for stage in (self.draft_head.stages if self.draft_head else ())]

    @property
    def states(self) -> list[State]:
        states = [state for layer in self.all_layers for state in layer.mixer.states]
        return [*states, self.draft_head.hidden] if self.draft_head else states

    @property
    def mixtures(self) -> list[MixtureOfExperts]:
        return [layer.mlp for layer in self.all_layers if isinstance(layer.mlp, MixtureOfExperts)]

    def __call__(self, ops: Ops[Tensor], batch: Batch) -> Tensor:
        """The logits of the batch's logit rows."""
        head, x = self.draft_head, ops.embed(self.embedding, batch, self.embedding_scale)
        taps = head.taps if head else ()
        keeps_rows, streams = len(self.layers) in taps, {0: x}
        for number, layer in enumerate(self.layers, 1):
            x = layer(ops, x, batch, is_last=number == len(self.layers) and not keeps_rows)
            streams |= {number: x} if number in taps else {}
        if head:
            ops.save_hidden(head.observe(ops, [streams[number] for number in taps]), head.hidden, batch)
        (logits,) = ops.linear(ops.norm(ops.take_logit_rows(x, batch) if keeps_rows else x, self.norm), self.head)
        return logits
