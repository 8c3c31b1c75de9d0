"""A prompt that is given as embeddings instead of tokens."""

import hashlib

import numpy as np
from numpy.typing import NDArray

_HASH_BYTES = 16


class PromptEmbeds:
    """The rows that stand in for the embedding of a whole prompt, with the prefix cache's key id for each.

    Making one hashes every row, so the choices of a request share one. It keeps a copy of the rows, since they are read
    for as long as a sequence runs and must stay what their keys say.
    """

    def __init__(self, rows: NDArray[np.float32]) -> None:
        self.rows = np.array(rows, np.float32, order="C")  # [prompt tokens, hidden size]
        self.rows.flags.writeable = False
        self.key_ids = [_key_id(row) for row in self.rows]


def _key_id(row: NDArray[np.float32]) -> int:
    """Returns a number that depends on all of a row's bytes. It is negative, so that it equals no token id."""
    digest = hashlib.blake2b(row.data, digest_size=_HASH_BYTES).digest()
    return -1 - int.from_bytes(digest)
