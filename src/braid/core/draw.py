"""What the engine asks of a row of logits, and what it gets back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Draw(NamedTuple):
    """How to choose one token.

    The logits take `biases`, then the repetition penalty, then `penalties`, then the temperature. min-p, top-k and
    top-p cut the result in that order, keeping ties. The token is then drawn by Gumbel-max sampling: it has the largest
    probability / -log(1 - u), where u is a hash of `key` and the token. The choice therefore depends on nothing but the
    logits and this tuple.

    The native kernels and plug-ins read these fields by position, so their order must stay as it is.
    """

    temperature: float = 0.0  # 0: the largest logit
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0  # 0: off
    key: int = 0  # 64 bits, from the seed and the position
    biases: Sequence[tuple[int, float]] = ()  # (token, what to add to its logit)
    repetition_penalty: float = 1.0
    repeated: Sequence[int] = ()  # the distinct tokens that the repetition penalty applies to
    penalties: Sequence[tuple[int, float]] = ()  # (token, what to subtract from its logit)
    given_token: int = -1  # a prompt's token, which is scored instead of choosing one; -1: choose
    num_logprobs: int | None = None  # of the most likely tokens; -1: the whole vocabulary; None: no `Logprobs`
    allowed: bytes = b""  # a little-endian bit for each token, in whole 32-bit words; empty for all


class Logprobs(NamedTuple):
    """A token's score in the model's own distribution, before any bias, penalty or temperature."""

    logprob: float
    rank: int  # 1 for the most likely token
    top_tokens: NDArray[np.int32]  # best first; empty when `top_logprobs` is the whole vocabulary in token order
    top_logprobs: NDArray[np.float32]


class Sample(NamedTuple):
    """The outcome of a `Draw`."""

    token: int  # -1 when the logits are not finite, or no token is allowed
    logprobs: Logprobs | None = None
