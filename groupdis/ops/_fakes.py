"""Parts for fake kernels, which say what a kernel returns without running it.

torch.compile and the meta device need one for every kernel.
"""

from torch import Tensor

from groupdis.reference import accumulation_dtype


def returns_nothing(*arguments: object) -> None:
    """The fake of any kernel that only writes into its arguments."""


def rows_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def wide_empty(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=accumulation_dtype(like))


def group_index(groups: Tensor, num_groups: int) -> Tensor:
    """The list of rows by group that csrc/ops/segments.h describes."""
    rows = groups.shape[0]
    return groups.new_empty(rows + (rows if num_groups < 0 else num_groups) + 1)
