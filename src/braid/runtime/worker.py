"""One rank: its share of a model, on a backend. On its own, it is the engine's executor."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from braid.backends import Backend, Setup, create_backend
from braid.backends.inventory import weights_used
from braid.checkpoint import Checkpoint, Weight
from braid.config.options import Options
from braid.core.batch import Batch, CacheSpec, Unit
from braid.core.draw import Draw, Sample
from braid.core.progress import showing_progress
from braid.engine import Limits
from braid.engine.drafting.head import num_hidden_rows
from braid.layers.feed_forward import MixtureOfExperts
from braid.models import build_model
from braid.models.heads.loading import add_draft_head
from braid.ops import Collectives, KVState
from braid.ops.sharding import RankLayout

_LOGIT_BYTES = 32 * 2**20  # in one step, unless each sequence's own rows are more


@dataclass(frozen=True)
class Needs:
    """Of one rank, in bytes."""

    weights: int
    mappable: int  # of those, if experts stay in their files
    units: list[int]  # for each `Unit`
    window: int  # the keys that its widest window sees


class Worker:
    """Only `load` reads weights."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: Options,
        layout: RankLayout,
        num_threads: int,
        peers: Collectives[Any] | None = None,
    ) -> None:
        self.checkpoint = checkpoint = checkpoint.quantized(options.quantization)
        self.model = model = build_model(checkpoint, layout)
        self.speculation, self.head_weights = add_draft_head(model, checkpoint, options.speculation, layout)
        max_drafts = self.speculation.max_drafts
        self.shifts = [stage.shift for stage in model.draft_head.modules] if model.draft_head else []
        self.limits = Limits(
            num_sequences=options.max_num_seqs,
            num_tokens=options.max_num_batched_tokens,
            num_logit_rows=max(options.max_num_seqs * (1 + max_drafts), _LOGIT_BYTES // (4 * model.vocab_size)),
            seconds=options.max_step_seconds,
            num_batches=layout.pipeline_size,
        )
        cache = CacheSpec(options.kv_cache_dtype, max_drafts, num_hidden_rows(self.limits, len(self.shifts)))
        self._options, self._setup = options, Setup(options.device, num_threads, cache, peers, options.enforce_eager)

    @cached_property
    def backend(self) -> Backend[Any]:
        """Made late, since a driver need not have the ranks' kind of device."""
        backend = create_backend(self._options.backend, self._setup)
        if self._options.cpu_moe:
            backend.keep_on_host(self._expert_weights(with_shared=True), self._options.mmap_experts)
        return backend

    def _expert_weights(self, with_shared: bool = False) -> list[Weight]:
        """All that this rank may come to hold."""
        mixtures = [layer.mlp for layer in self.model.own_layers if isinstance(layer.mlp, MixtureOfExperts)]
        mlps = [mlp for each in mixtures for mlp in each.candidates[: None if with_shared else each.count]]
        return [layer.weight for mlp in mlps for layer in (mlp.gate, mlp.up, mlp.down)]

    def needs(self) -> Needs:
        backend, states = self.backend, self.model.states
        weights = weights_used([self.model, *self.model.draft_modules])
        return Needs(
            weights=sum(map(backend.weight_bytes, weights)),
            mappable=sum(map(backend.mappable_bytes, set(weights).intersection(self._expert_weights()))),
            units=[sum(backend.unit_bytes(each) for each in states if each.unit == kind) for kind in Unit],
            window=max((state.window or 0 for state in states if isinstance(state, KVState)), default=0),
        )

    def load(self, unit_counts: Sequence[int], map_experts: bool, num_shown: int) -> None:
        """Progress is shown as a share of this many bytes, unless they are 0."""
        if map_experts:
            self.backend.keep_mapped(self._expert_weights())
        self.backend.allocate(self.model.states, unit_counts)
        with showing_progress(num_shown, self.backend.loaded_bytes) if num_shown else nullcontext():
            self.forward = self.backend.compile(self.model)
            self.stages = [self.backend.compile(stage) for stage in self.model.draft_modules]

    def execute(self, batch: Batch, draws: list[Draw]) -> list[Sample]:
        return self._sample(self.forward(batch), draws)

    def submit(self, batch: Batch, draws: list[Draw]) -> Callable[[], list[Sample]]:
        return partial(self.execute, batch, draws)

    def draft(self, stage: int, batch: Batch, draws: list[Draw]) -> list[Sample]:
        return self._sample(self.stages[stage](batch), draws)

    def _sample(self, logits: Any, draws: list[Draw]) -> list[Sample]:
        return self.backend.sample(logits, draws) if draws else []

    def discard(self, units: list[tuple[Unit, int]]) -> None:
        for kind, unit in units:
            self.backend.discard(kind, unit)
