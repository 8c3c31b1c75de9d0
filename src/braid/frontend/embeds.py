"""Checks the array that a caller gives as `prompt_embeds`."""

from typing import Any

import numpy as np

from braid.engine import PromptEmbeds
from braid.errors import BraidError, ContextLengthError

_NUMBER_KINDS = "fiu"  # NumPy's kinds of floats and integers


def read_embeds(given: Any, *, hidden_size: int, max_model_len: int, num_kept: int | None) -> tuple[PromptEmbeds, int]:
    """Takes a NumPy array, a PyTorch tensor or nested lists, as [tokens, hidden size] or with a batch axis of 1.

    Returns the last `num_kept` rows, or all of them, and the number of rows that were given.
    """
    expected = f"prompt_embeds must be an array of numbers with the shape [tokens, {hidden_size}]"
    if hasattr(given, "detach") and given.is_floating_point():  # NumPy reads neither a GPU's memory nor bfloat16
        given = given.detach().cpu().float()
    try:
        rows = np.asarray(given)
    except (ValueError, TypeError):
        raise BraidError(f"{expected}, but its rows are uneven") from None
    if rows.dtype.kind not in _NUMBER_KINDS and rows.dtype.name != "bfloat16":
        raise BraidError(f"{expected}, not of {rows.dtype.name}")
    if rows.ndim == 3 and len(rows) == 1:
        rows = rows[0]
    if rows.ndim != 2 or rows.shape[1] != hidden_size:
        raise BraidError(f"{expected}, not {list(rows.shape)}")
    num_given = len(rows)
    if num_kept is not None:
        rows = rows[-num_kept:]
    if len(rows) >= max_model_len:
        raise ContextLengthError(str(len(rows)), max_model_len)

    with np.errstate(over="ignore"):  # a number that float32 cannot hold becomes infinite, and is refused below
        embeds = PromptEmbeds(rows)
    is_finite = np.isfinite(embeds.rows).all(axis=1)
    if not is_finite.all():
        row = num_given - len(rows) + np.argmin(is_finite)
        raise BraidError(f"row {row} of prompt_embeds has a number that is not a finite float32")
    return embeds, num_given
