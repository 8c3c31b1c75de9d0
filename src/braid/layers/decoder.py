"""The stack that every family is: embedding, pre-norm layers, output head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from braid.checkpoint import Config, WeightStore
from braid.core.batch import Batch
from braid.errors import BraidError
from braid.layers.feed_forward import MixtureOfExperts
from braid.layers.rope import context_length
from braid.layers.sharded import Embedding, Outputs
from braid.layers.weights import linear, norm
from braid.ops import Hidden, Norm, Ops, State, Tensor
from braid.ops.sharding import RankLayout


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
    def modules(self) -> Sequence[DraftStage]:
        """One for each draft. The last also makes any further ones."""

    def observe(self, ops: Ops[Tensor], streams: list[Tensor]) -> Tensor:
        """The hidden state, from the tapped ones."""


class Decoder:
    """It describes all layers, and runs those of its stage. The last stage has the output head and the draft head."""

    def __init__(
        self,
        weights: WeightStore,
        config: Config,
        layout: RankLayout,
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
        self.own = layout.layers(len(layer_numbers(config)))
        self.embedding = Embedding(
            weights.take("model.embed_tokens.weight", self.vocab_size, hidden), layout, logit_scale
        )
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
        self.head: Outputs = self.embedding
        if not config.flag("tie_word_embeddings", False) or "lm_head.weight" in weights:
            self.head = Outputs(linear(weights.scope("lm_head"), self.vocab_size, hidden, scale=logit_scale), layout)

    @property
    def draft_modules(self) -> Sequence[DraftStage]:
        """Those that this rank runs."""
        return self.draft_head.modules if self.draft_head and self.own.stop == len(self.layers) else ()

    @property
    def own_layers(self) -> list[Layer]:
        return self.layers[self.own.start : self.own.stop] + [stage.layer for stage in self.draft_modules]

    @property
    def states(self) -> list[State]:
        states = [state for layer in self.own_layers for state in layer.mixer.states]
        return [*states, self.draft_head.hidden] if self.draft_head and self.draft_modules else states

    @property
    def mixtures(self) -> dict[int, MixtureOfExperts]:
        """Of all stages, by layer, without the draft head's."""
        return {
            number: layer.mlp for number, layer in enumerate(self.layers) if isinstance(layer.mlp, MixtureOfExperts)
        }

    def __call__(self, ops: Ops[Tensor], batch: Batch) -> Tensor:
        """The logits of the batch's logit rows, on the last stage."""
        head, own, depth = self.draft_head, self.own, len(self.layers)
        taps = head.taps if head else []

        def passed(boundary: int) -> list[int]:
            """The layers whose inputs go from one stage to the next."""
            return sorted({boundary, *(tap for tap in taps if tap < boundary)})

        if own.start:
            streams = {number: ops.receive(batch, self.embedding.width) for number in passed(own.start)}
        else:
            streams = {0: self.embedding.look_up(ops, batch, self.embedding_scale)}
        x, keeps_rows = streams[own.start], depth in taps
        for number in own:
            x = self.layers[number](ops, x, batch, is_last=number + 1 == depth and not keeps_rows)
            streams |= {number + 1: x} if number + 1 in (*taps, own.stop) else {}
        if own.stop < depth:
            for number in passed(own.stop):
                ops.send(streams[number])
            return x
        if head:
            ops.save_hidden(head.observe(ops, [streams[number] for number in taps]), head.hidden, batch)
        return self.head(ops, ops.norm(ops.take_logit_rows(x, batch) if keeps_rows else x, self.norm))
