"""The MoE router: chooses each token's top-k experts, as `Routing` describes."""

import triton.language as tl
from torch import Tensor

from staffel_kernels.cuda.launcher import Launcher, jit, padded
from staffel_kernels.interface.batch import Rows
from staffel_kernels.interface.shapes import Routing
from staffel_kernels.interface.weights import TopK


@jit
def _best(
    biased_scores: tl.tensor, is_open: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the highest score among the open experts, and the lowest id that has it."""
    top = tl.max(tl.where(is_open, biased_scores, -float("inf")))
    return top, tl.min(tl.where(is_open & (biased_scores == top), tl.arange(0, BLOCK), BLOCK))


@jit
def _in_best_groups(
    biased_scores: tl.tensor,
    COUNT: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_K_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    experts = tl.arange(0, BLOCK)
    groups = experts // (COUNT // GROUPS)
    group_scores = tl.zeros((BLOCK,), tl.float32)  # for each expert, its group's
    for group in range(GROUPS):
        first, expert = _best(biased_scores, groups == group, BLOCK)
        second, _ = _best(biased_scores, (groups == group) & (experts != expert), BLOCK)
        group_scores = tl.where(groups == group, first + second, group_scores)
    is_left = experts < COUNT
    for _turn in range(TOP_K_GROUPS):
        _, expert = _best(group_scores, is_left, BLOCK)
        is_left &= groups != expert // (COUNT // GROUPS)
    return (experts < COUNT) & ~is_left


@jit
def _route(
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    scale: float,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_K_GROUPS: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALISE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, experts = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if row < tl.load(count):
        is_open = experts < COUNT
        x = tl.load(logits + row * COUNT + experts, is_open, -float("inf"))
        if SIGMOID:
            scores = 1 / (1 + tl.exp(-x))
        else:
            scores = tl.exp(x - tl.max(x))
            scores /= tl.sum(scores)
        biased_scores = scores
        if bias is not None:
            biased_scores += tl.load(bias + experts, is_open, 0.0)
        biased_scores = tl.where(
            biased_scores == biased_scores, biased_scores, -float("inf")
        )  # a NaN loses
        if GROUPS > 1:
            is_open = _in_best_groups(biased_scores, COUNT, GROUPS, TOP_K_GROUPS, BLOCK)
        ranks = tl.full((BLOCK,), TOP_K, tl.int32)
        for rank in range(TOP_K):
            _, expert = _best(biased_scores, is_open & (ranks == TOP_K), BLOCK)
            ranks = tl.where(experts == expert, rank, ranks)
        is_chosen = ranks < TOP_K
        if NORMALISE:
            scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
        scores *= scale
        if scales is not None:
            scores *= tl.load(scales + experts, is_chosen, 0.0)
        tl.store(topk_ids + row * TOP_K + ranks, experts, is_chosen)
        tl.store(topk_weights + row * TOP_K + ranks, scores, is_chosen)


def route(
    launch: Launcher,
    topk: TopK,
    logits: Rows,
    bias: Tensor | None,
    routing: Routing,
    scales: Tensor | None,
) -> None:
    expert_count = logits.values.shape[1]
    if fault := routing.fault(expert_count):
        raise ValueError(fault)
    launch(
        _route,
        (launch.bound(logits),),
        *(topk.ids, topk.weights, logits.values, bias, scales, logits.count),
        *(float(routing.scale), expert_count, routing.top_k),
        *(routing.group_count, routing.top_k_groups),
        *(routing.scoring == "sigmoid", routing.normalise, padded(expert_count)),
        num_warps=1,
    )
