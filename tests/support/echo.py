"""A stand-in for the model and its backend, with which the engine runs on integers alone."""

from dataclasses import dataclass, field

import numpy as np

from braid.cache import NO_UNIT
from braid.core.batch import EMBEDDINGS, PAGE_TOKENS, Unit
from braid.core.draw import Logprobs, Sample
from braid.engine.drafting.drafter import Drafter


def next_token(history):
    """Returns the model's choice after these inputs. It depends on every one of them."""
    return hash(tuple(history)) % 3


def embeddings_of(values):
    """Returns a row for each value. They differ only in their last number, so a key must depend on the whole row."""
    return np.array([[0.25, 0.5, value] for value in values], np.float32)


def inputs_of_sequence(sequence):
    """Returns what the model should read at each position: a token's id, or an embedding as a tuple."""
    if sequence.prompt_embeds is None:
        return sequence.token_ids
    prompt = [tuple(row) for row in sequence.prompt_embeds.rows.tolist()]
    return prompt + sequence.token_ids[len(prompt) :]


def inputs_of_batch(batch):
    """Returns what the model reads in each row: a token's id, or an embedding as a tuple."""
    inputs = batch.token_ids.tolist()
    if len(batch.embedded_rows) == 0:
        assert not batch.inputs
        return inputs
    embeddings = batch.inputs[EMBEDDINGS]
    assert embeddings.dtype == np.float32
    assert embeddings.flags.c_contiguous
    for row, embedding in zip(batch.embedded_rows, embeddings.tolist(), strict=True):
        inputs[row] = tuple(embedding)
    return inputs


@dataclass
class SlotContents:
    state: list  # the inputs that the recurrent state has seen
    log: list = field(default_factory=list)  # the drafts that came after them


class Echo:
    """An executor that keeps its inputs where a backend keeps state, and answers from what it reads back.

    Any unit that is wrongly shared, freed or reused therefore shows as a wrong history. A sequence's rows are all
    written before any is read, which is the order that exposes most.
    """

    def __init__(self, footprint, budget, limits):
        self.footprint = footprint
        self.budget = budget
        self.limits = limits
        self.units = {}  # the contents of each (kind, number) that takes memory
        self.num_batches = 0
        self.num_rows = 0

    def discard(self, units):
        for unit in units:
            self.units.pop(unit, None)

    def submit(self, batch, draws):
        return lambda: self.execute(batch, draws)

    def execute(self, batch, draws):
        self.check_limits(batch, draws)
        self.num_batches += 1
        self.num_rows += len(batch.token_ids)
        inputs = inputs_of_batch(batch)
        histories = []  # for each row, its sequence's inputs up to and including its own
        for number in range(len(batch.row_starts) - 1):
            rows = range(batch.row_starts[number], batch.row_starts[number + 1])
            history = self.attend(batch, number, rows, inputs)
            histories += [history[: batch.positions[row] + 1] for row in rows]
            if self.footprint.slot_bytes:
                self.read_slot(batch, number, rows, history)
                self.write_slots(batch, number, rows, histories)
        resident_bytes = sum(self.footprint.unit_bytes[kind] for kind, _ in self.units)
        assert resident_bytes <= self.budget
        return [self.sample(histories[row], draw) for row, draw in zip(batch.logit_rows, draws, strict=True)]

    def check_limits(self, batch, draws):
        assert len(batch.token_ids) <= self.limits.num_tokens
        assert len(draws) <= self.limits.num_logit_rows
        assert len(batch.row_starts) - 1 <= self.limits.num_sequences
        written_slots = [slot for slot in batch.row_slots if slot != NO_UNIT]
        assert len(written_slots) == len(set(written_slots))

    def attend(self, batch, number, rows, inputs):
        """Writes one sequence's rows to its pages, and returns its whole history as they hold it."""
        table = slice(batch.page_starts[number], batch.page_starts[number + 1])
        start = batch.positions[rows.start]
        new_inputs = inputs[rows.start : rows.stop]
        history = self.write_and_read(Unit.PAGE, batch.pages[table], start, new_inputs)
        if self.footprint.window:
            windowed = self.write_and_read(Unit.WINDOW_PAGE, batch.window_pages[table], start, new_inputs)
            first_seen = max(start + 1 - self.footprint.window, 0)
            assert windowed[first_seen:] == history[first_seen:]
        return history

    def write_and_read(self, kind, page_table, start, new_inputs):
        """Writes inputs from position `start` on, and returns what the pages hold up to the last of them."""
        pages = []
        for page in page_table:
            blank = [None] * PAGE_TOKENS
            pages.append(blank if page == NO_UNIT else self.units.setdefault((kind, page), blank))
        for position, value in enumerate(new_inputs, start):
            pages[position // PAGE_TOKENS][position % PAGE_TOKENS] = value
        contents = [value for page in pages for value in page]
        return contents[: start + len(new_inputs)]

    def read_slot(self, batch, number, rows, history):
        """Checks that a sequence's slot has all that came before its rows, and that no other sequence writes it."""
        slot = batch.source_slots[number]
        contents = SlotContents(state=[])
        if slot != NO_UNIT:
            contents = self.units[Unit.SLOT, slot]
            assert slot not in batch.row_slots[: rows.start]
            assert slot not in batch.row_slots[rows.stop :]
        replayed = contents.log[: batch.num_replayed[number]]
        assert contents.state + replayed == history[: batch.positions[rows.start]]

    def write_slots(self, batch, number, rows, histories):
        """Saves a sequence's states where the batch asks, and logs its drafts in the slot of its last known token."""
        last_known_row = rows[-1] - batch.num_drafts[number]
        for row in rows:
            if batch.row_slots[row] != NO_UNIT:
                self.units[Unit.SLOT, batch.row_slots[row]] = SlotContents(state=histories[row])
            if row > last_known_row:
                self.units[Unit.SLOT, batch.row_slots[last_known_row]].log.append(histories[row][-1])

    def sample(self, history, draw):
        """Returns the next token. It is also given as the logprob, so that a prompt's scores can be checked."""
        token = next_token(history)
        if draw.num_logprobs is None:
            return Sample(token)
        return Sample(token, Logprobs(logprob=token, rank=1, top_tokens=(), top_logprobs=()))


class Guesser(Drafter):
    """A drafter for `Echo` that is right three times in four."""

    def propose(self, chunks):
        for chunk in chunks:
            for _ in range(chunk.max_drafts):
                history = inputs_of_sequence(chunk.sequence) + chunk.drafts
                token = next_token(history)
                is_wrong = hash((*history, 7)) % 4 == 0
                chunk.drafts.append(token + 1 if is_wrong else token)
