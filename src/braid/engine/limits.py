"""The bounds on what an engine runs at once."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """The bounds on what the scheduler runs at once."""

    num_sequences: int  # running, in all batches together
    num_tokens: int  # in one batch
    num_logit_rows: int  # in one batch; each is as wide as the vocabulary
    seconds: float | None = None  # that a step aims at, when it has prompts to compute
    num_batches: int = 1  # in flight at once, one for each stage of a pipeline

    @property
    def num_places(self) -> int:
        """How many sequences may run at once: no more than the batches have rows for."""
        return min(self.num_sequences, self.num_batches * min(self.num_tokens, self.num_logit_rows))
