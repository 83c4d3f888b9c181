"""Terms that compare an image's code with those of its fellows."""

from torch import Tensor, nn

from groupdis import ops
from groupdis.ops.pairs import Fellows


class Spread(nn.Module):
    """Draws fellows' group codes together. With m_i the mean of the codes of i's fellows, it is

        mean over i of  near * log(1 + (1 - 1 / size) |x_i - m_i|^2 / near)

    It is the variance within groups, but beyond `near` it flattens, so that an image which shows
    little of its group cannot make all codes shrink. The term is this project's own.
    It returns m too, since other terms need it.
    """

    def __init__(self, near: float = 1.0) -> None:
        super().__init__()
        self.near = near

    def forward(
        self, codes: Tensor, groups: Tensor, num_groups: int | None = None
    ) -> tuple[Tensor, Fellows]:
        found = ops.compare_fellows(codes, groups, self.near, num_groups)
        return found.spread, found


class Discrepancy(nn.Module):
    """Gives the instance codes of all groups one distribution:

        mean over fellows i, j of k(x_i, x_j)  -  mean over strangers i, j of k(x_i, x_j)

    This is the maximum mean discrepancy (Gretton et al. 2012), with the kernel k of
    `ops.group_discrepancy`. Its widths follow the codes' scale, so shrinking them hides no leak.
    """

    def __init__(self, sharpness: float = 3.0) -> None:
        super().__init__()
        self.sharpness = sharpness

    def forward(self, codes: Tensor, groups: Tensor) -> Tensor:
        return ops.group_discrepancy(codes, groups, self.sharpness)
