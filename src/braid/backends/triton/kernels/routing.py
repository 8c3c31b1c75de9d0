"""Chooses each row's experts as `Router` describes it. `ROUTER` is a `RouterConstants`."""

from dataclasses import dataclass

import triton.language as tl

from braid.backends.triton.kernels import jit


@dataclass(frozen=True, kw_only=True)
class RouterConstants:
    """The fields of a `Router` that a kernel is compiled for, and its sizes."""

    num_experts: int
    num_chosen: int  # `top_k`, and one more for a shared expert
    top_k: int
    renormalize: bool
    sigmoid: bool
    num_groups: int
    top_groups: int
    scale: float


@jit
def _argmax(scores: tl.tensor, numbers: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    """Returns the lowest number with each row's largest score. A row that is not finite still gets a valid one."""
    is_max = scores == tl.max(scores, axis=1, keep_dims=True)
    return tl.min(tl.where(is_max, numbers, LAST), axis=1, keep_dims=True)


@jit
def _keep_best_groups(scores: tl.tensor, experts: tl.tensor, ROUTER: tl.constexpr) -> tl.tensor:
    """Returns the scores with -inf outside the `top_groups` groups whose two best are best."""
    groups = experts // (ROUTER.num_experts // ROUTER.num_groups)
    group_scores = tl.full(scores.shape, -float("inf"), tl.float32)  # each expert has its group's
    for group in range(ROUTER.num_groups):
        members = tl.where(groups == group, scores, -float("inf"))
        others = tl.where(experts == _argmax(members, experts, ROUTER.num_experts - 1), -float("inf"), members)
        best_two = tl.max(members, axis=1, keep_dims=True) + tl.max(others, axis=1, keep_dims=True)
        group_scores = tl.where(groups == group, best_two, group_scores)

    kept = tl.full(scores.shape, -float("inf"), tl.float32)
    for _ in range(ROUTER.top_groups):
        is_best = groups == _argmax(group_scores, groups, ROUTER.num_groups - 1)
        kept = tl.where(is_best, scores, kept)
        group_scores = tl.where(is_best, -float("inf"), group_scores)
    return kept


@jit
def route(
    logits: tl.tensor,
    out: tl.tensor,
    biases: tl.tensor,  # None if the router has none
    shared_logits: tl.tensor,  # None without a shared expert
    num_rows: tl.tensor,
    ROUTER: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PADDED_CHOSEN: tl.constexpr,
) -> None:
    """Writes rows of [expert numbers | their weights], best first. The grid is [tiles of rows]."""
    rows = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    experts = tl.arange(0, PADDED_EXPERTS)[None, :]
    places = tl.arange(0, PADDED_CHOSEN)[None, :]
    is_row = rows < num_rows
    is_expert = experts < ROUTER.num_experts

    # Without biases, the logits rank the experts as their shares do.
    scores = tl.load(logits + rows * ROUTER.num_experts + experts, mask=is_row & is_expert, other=0.0)
    scores = tl.where(is_expert, scores, -float("inf"))
    if ROUTER.sigmoid:
        shares = 1 / (1 + tl.exp(-scores))
    else:
        shares = tl.exp(scores - tl.max(scores, axis=1, keep_dims=True))
        shares /= tl.sum(shares, axis=1, keep_dims=True)
    if biases is not None:
        scores = shares + tl.load(biases + experts, mask=is_expert, other=-float("inf"))
    if ROUTER.top_groups < ROUTER.num_groups:
        scores = _keep_best_groups(scores, experts, ROUTER)

    # The place after the first `top_k` keeps the number of the shared expert.
    chosen = tl.full((TILE_ROWS, PADDED_CHOSEN), ROUTER.num_experts, tl.int32)
    weights = tl.zeros((TILE_ROWS, PADDED_CHOSEN), tl.float32)
    for place in range(ROUTER.top_k):
        best = _argmax(scores, experts, ROUTER.num_experts - 1)
        best_share = tl.sum(tl.where(experts == best, shares, 0.0), axis=1, keep_dims=True)
        chosen = tl.where(places == place, best, chosen)
        weights = tl.where(places == place, best_share, weights)
        scores = tl.where(experts == best, -float("inf"), scores)
    if ROUTER.renormalize:
        weights /= tl.sum(weights, axis=1, keep_dims=True) + 1e-20
    weights *= ROUTER.scale
    if shared_logits is not None:
        shared_weight = 1 / (1 + tl.exp(-tl.load(shared_logits + rows, mask=is_row, other=0.0)))
        weights = tl.where(places == ROUTER.top_k, shared_weight, weights)

    targets = out + rows * 2 * ROUTER.num_chosen + places
    mask = is_row & (places < ROUTER.num_chosen)
    tl.store(targets, chosen.to(tl.float32), mask=mask)
    tl.store(targets + ROUTER.num_chosen, weights, mask=mask)
