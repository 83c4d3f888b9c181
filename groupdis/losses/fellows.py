"""Terms between an image's code x_i and the mean m_i of its fellows' codes.

Each returns that mean too, since other terms need it.
"""

from torch import Tensor, nn

from groupdis import ops
from groupdis.ops.pairs import Fellows


class Spread(nn.Module):
    """Draws fellows' group codes together:

        mean over i of  near * log(1 + (1 - 1 / size) |x_i - m_i|^2 / near)

    It is the variance within groups, but beyond `near` it flattens, so that an image which shows
    little of its group cannot make all codes shrink. The term is this project's own.
    """

    def __init__(self, near: float = 0.2) -> None:
        super().__init__()
        self.near = near

    def forward(
        self, codes: Tensor, groups: Tensor, num_groups: int | None = None
    ) -> tuple[Tensor, Fellows]:
        found = ops.compare_fellows(codes, groups, self.near, num_groups)
        return found.spread, found


class Kinship(nn.Module):
    """Keeps fellows' instance codes from agreeing:

        mean over i of  x_i . m_i

    For codes that `ops.standardize` has made, this is the sum over dimensions of Fisher's
    intraclass correlation, which is near 0 if they are independent of the group.
    """

    def forward(
        self, codes: Tensor, groups: Tensor, num_groups: int | None = None
    ) -> tuple[Tensor, Fellows]:
        found = ops.compare_fellows(codes, groups, num_groups=num_groups)
        return found.product, found
