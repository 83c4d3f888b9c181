"""Losses and measures between the rows of a batch.

See pairs.h, fellows.h and discrepancy.h in csrc/math. A row's fellows are the other rows
of its group.
"""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd import Function
from torch.library import register_fake
from torch.nn.functional import pad

from groupdis import reference
from groupdis.ops import _checks
from groupdis.ops._backend import apply, first_order_only, use_kernel
from groupdis.ops._cases import Case, add_cases
from groupdis.ops._fakes import group_index, rows_like, wide_empty
from groupdis.ops._native import kernels

_pair_loss = kernels.pair_loss.default
_compare = kernels.compare_fellows.default
_compare_backward = kernels.compare_fellows_backward.default
_discrepancy = kernels.group_discrepancy.default

SIMILARITIES = ("dot", "distance", "cosine")
TARGETS = ("own", "uniform")


class PairLoss(NamedTuple):
    loss: Tensor
    information: Tensor  # InfoNCE's estimate of what a query tells of its key, in nats; no gradient


class Fellows(NamedTuple):
    mean: Tensor  # (N, D): m, the mean of each row's fellows, or the row itself if it has none
    spread: Tensor  # the mean of near * log(1 + d / near), with d = (1 - 1 / size) |x - m|^2


def pair_loss(
    queries: Tensor,
    keys: Tensor,
    groups: Tensor,
    similarity: str = "dot",
    scale: float = 1.0,
    target: str = "own",
    balanced: bool = True,
) -> PairLoss:
    """Let each of `queries` (N, D) choose among `keys` (N, D) by a softmax over their scores.

    A score is `scale` times the dot product, minus the squared distance, or the cosine. Query i
    has key i as its answer, and the keys of its fellows in `groups` (N,) are left out. Each other
    key has one vote or, if `balanced`, each other group has. With the target "own" the loss is
    InfoNCE, -log p(answer). With "uniform" it is KL(the votes' shares || p), 0 for a pure guess.
    """
    op = "pair_loss"
    _checks.matrix(op, "queries", queries)
    _checks.same_shape(op, "keys", keys, queries)
    _checks.choice(op, "similarity", similarity, SIMILARITIES)
    _checks.choice(op, "target", target, TARGETS)
    if keys.dtype is not queries.dtype:
        queries, keys = _checks.common_dtype(op, "queries keys", queries, keys)
    groups = _checks.group_ids(op, groups, queries, None)
    queries, keys = reference.widened(queries), reference.widened(keys)
    if not (use_kernel(queries) and queries.numel()):
        found = reference.pair_loss(queries, keys, groups, similarity, scale, target, balanced)
    else:
        settings = SIMILARITIES.index(similarity), scale, target == "uniform", balanced
        found = apply(_PairLoss, queries, keys, groups, settings)
    return PairLoss(*found)


def compare_fellows(
    x: Tensor, groups: Tensor, near: float = 1.0, num_groups: int | None = None
) -> Fellows:
    """Compare each row of `x` (N, D) with the mean of its fellows in `groups` (N,).

    The spread grows as the squared distance up to about `near`, and beyond as its logarithm.
    Both come back in at least float32.
    """
    op = "compare_fellows"
    _checks.matrix(op, "x", x)
    groups = _checks.group_ids(op, groups, x, num_groups)
    if not near > 0:
        raise ValueError(f"{op}: near must be positive, got {near}")
    x = reference.widened(x)
    if not use_kernel(x):
        return Fellows(*reference.compare_fellows(x, groups, near, num_groups))
    return Fellows(*apply(_Compare, x, groups, near, -1 if num_groups is None else num_groups))


def group_discrepancy(x: Tensor, groups: Tensor, sharpness: float = 1.0) -> Tensor:
    """Return the mean kernel between fellows in `x` (N, D), less that between strangers.

    This estimates half the squared maximum mean discrepancy between two groups, and is 0 on average
    if all groups have one distribution. For a squared distance d, the kernel is the mean of
    exp(-c d / mean d) over c = 1, 3 and 9 times `sharpness`. Without both kinds of pair it is 0.
    """
    op = "group_discrepancy"
    _checks.matrix(op, "x", x)
    groups = _checks.group_ids(op, groups, x, None)
    if not sharpness > 0:
        raise ValueError(f"{op}: sharpness must be positive, got {sharpness}")
    native = use_kernel(x) and x.numel()
    measure = _Discrepancy.apply if native else reference.group_discrepancy
    return measure(reference.widened(x), groups, sharpness)


class _Discrepancy(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: Tensor, sharpness: float) -> Tensor:
        ctx.save_for_backward(x, groups)
        ctx.sharpness = sharpness
        return _discrepancy(x, groups, sharpness, None)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        first_order_only("group_discrepancy")
        return _discrepancy(*ctx.saved_tensors, ctx.sharpness, upstream), None, None


class _PairLoss(Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, groups: Tensor, settings: tuple) -> tuple:
        loss, information = _pair_loss(queries, keys, groups, *settings, None, False, False)
        ctx.save_for_backward(queries, keys, groups)
        ctx.settings = settings
        ctx.mark_non_differentiable(information)
        ctx.set_materialize_grads(False)
        return loss, information

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple:
        first_order_only("pair_loss")
        if upstream is None:
            return None, None, None, None
        for_queries, for_keys = ctx.needs_input_grad[:2]
        grads = _pair_loss(*ctx.saved_tensors, *ctx.settings, upstream, for_queries, for_keys)
        return grads[0] if for_queries else None, grads[-1] if for_keys else None, None, None


class _Compare(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: Tensor, near: float, num_groups: int) -> tuple:
        mean, spread, index = _compare(x, groups, near, num_groups)
        ctx.save_for_backward(x, index)
        ctx.near = near
        ctx.set_materialize_grads(False)
        return mean, spread

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple:
        first_order_only("compare_fellows")
        if all(grad is None for grad in grads):
            return None, None, None, None
        return _compare_backward(*grads, *ctx.saved_tensors, ctx.near), None, None, None


@register_fake(_pair_loss)
def _fake_pair_loss(queries: Tensor, *rest: Any) -> list[Tensor]:
    *_, upstream, for_queries, for_keys = rest
    if upstream is None:
        return [wide_empty(queries), wide_empty(queries)]
    return [rows_like(queries) for _ in range(for_queries + for_keys)]


@register_fake(_compare)
def _fake_compare_fellows(x: Tensor, groups: Tensor, near: float, num_groups: int) -> list[Tensor]:
    return [rows_like(x), wide_empty(x), group_index(groups, num_groups)]


@register_fake(_discrepancy)
def _fake_group_discrepancy(
    x: Tensor, groups: Tensor, sharpness: float, upstream: Tensor | None
) -> Tensor:
    return wide_empty(x) if upstream is None else rows_like(x)


register_fake(_compare_backward, lambda *arguments: rows_like(arguments[2]))


def _cosine_case(groups: Tensor, num_groups: int | None, *codes: Tensor) -> PairLoss:
    # A further column, since the cosine of single numbers has no gradient to compare.
    queries, keys = (pad(x, (0, 1), value=1) for x in codes)
    return pair_loss(queries, keys, groups, "cosine", 3, balanced=False)


_pair_case = partial(Case, heading="pair_loss", measures=1, quadratic=True, cancels=True)
add_cases(
    Case("compare_fellows", 1, lambda g, n, x: compare_fellows(x, g, 0.7, n), grouped=True),
    Case(
        "group_discrepancy",
        1,
        lambda g, n, x: group_discrepancy(x, g, 0.8),
        grouped=True,
        quadratic=True,
        cancels=True,
    ),
    _pair_case(
        "pairs_dot", 2, lambda g, n, q, k: pair_loss(q, k, g, "dot", 0.3, "uniform"), grouped=True
    ),
    _pair_case("pairs_distance", 2, lambda g, n, q, k: pair_loss(q, k, g, "distance", 0.02)),
    _pair_case("pairs_cosine", 2, _cosine_case),
)
