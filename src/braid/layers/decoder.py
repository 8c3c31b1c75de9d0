"""The stack that every family is: embedding, pre-norm layers, output head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from braid.batch import Batch
from braid.checkpoint import Config, WeightStore
from braid.errors import BraidError
from braid.layers.feed_forward import MixtureOfExperts
from braid.layers.parts import linear, norm
from braid.layers.rope import context_length
from braid.ops import Linear, Norm, Ops, State, Tensor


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

    def __call__(self, ops: Ops[Tensor], x: Tensor, batch: Batch) -> Tensor: ...


class FeedForward(Protocol):
    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Layer:
    input_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: FeedForward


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
        self.embedding_scale, self.residual_scale = embedding_scale, residual_scale
        self.embedding = weights.take("model.embed_tokens.weight", self.vocab_size, hidden)
        self.layers = []
        for number in layer_numbers(config):
            scope = weights.scope(f"model.layers.{number}")
            mixer, mlp = halves(scope, number)
            input_norm = norm(scope.scope("input_layernorm"), config, hidden)
            self.layers.append(
                Layer(input_norm, mixer, norm(scope.scope("post_attention_layernorm"), config, hidden), mlp)
            )
        self.norm = norm(weights.scope("model.norm"), config, hidden)
        if config.flag("tie_word_embeddings", False) and "lm_head.weight" not in weights:
            self.head = Linear(self.embedding, scale=logit_scale)
        else:
            self.head = linear(weights.scope("lm_head"), self.vocab_size, hidden, scale=logit_scale)

    @property
    def states(self) -> list[State]:
        return [state for layer in self.layers for state in layer.mixer.states]

    @property
    def mixtures(self) -> list[MixtureOfExperts]:
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, MixtureOfExperts)]

    def __call__(self, ops: Ops[Tensor], batch: Batch) -> Tensor:
        """The logits of the batch's logit rows."""
        x = ops.embed(self.embedding, batch, self.embedding_scale)
        for layer in self.layers:
            x = ops.add(x, layer.mixer(ops, ops.norm(x, layer.input_norm), batch), self.residual_scale)
            if layer is self.layers[-1]:  # nothing after this looks at other rows
                x = ops.take_logit_rows(x, batch)
            x = ops.add(x, layer.mlp(ops, ops.norm(x, layer.mlp_norm)), self.residual_scale)
        (logits,) = ops.linear(ops.norm(x, self.norm), self.head)
        return logits
