"""The functions of a code, and of a factor, among which `dependence` looks for a leak.

A family is a tensor (rows, blocks, functions). A search picks one block, and mixes its functions.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from groupdis.evaluation.moments import gram, mean_squares, top_axes, whitening

Centre = Callable[[Tensor], Tensor]  # takes from each row the mean of its group

WAVES, _MOST_WAVES = 6, 20  # of an axis of a code and of a factor: one more than a curve's turns
_SPECIAL_AXES, _ICA_STEPS, _LANDMARKS = 8, 10, 192
_CHANGING_AXES = 3
_FARTHEST = 6  # standard deviations, beyond which an outlier counts no more
_ROUNDING = 1e-11  # a share of the variance that float32 arithmetic can account for


def varying(values: Tensor) -> Tensor:
    """Mark the columns that are not constant."""
    return (values != values[:1]).any(0)


def columns(values: Tensor, marked: Tensor) -> Tensor:
    return values if marked.all() else values[:, marked]


def standardised(values: Tensor) -> Tensor:
    """Give each column mean 0 and variance 1, in float64. Constant ones are left out."""
    values = columns(values, varying(values)).to(torch.float64, copy=True)
    values -= values.mean(0)
    return values.div_(mean_squares(values).sqrt())


def beyond_rounding(deviations: Tensor, values: Tensor) -> Tensor:
    """Mark the columns whose deviations are more than the rounding of their values."""
    return mean_squares(deviations) > _ROUNDING / 100 * mean_squares(values)


def whitened(points: Tensor) -> Tensor:
    """Return the directions in which standardised `points` vary, as uncorrelated unit columns."""
    return (points @ whitening(points, _ROUNDING)).float()


def rank(values: Tensor) -> int:
    """Count the directions in which `values` vary. Columns that repeat each other count once."""
    width = values.shape[1]
    if len(values) > 2 * width and rank(values[: 2 * width]) == width:
        return width  # more rows cannot take one away
    values = standardised(values)
    return int((torch.linalg.eigvalsh(gram(values) / len(values)) > _ROUNDING).sum())


def waves(values: Tensor, count: int = WAVES) -> Tensor:
    """Return (rows, columns, count) cosines of each column's ranks, which no outlier can sway.

    The first follows the value, the second its distance from the median, and so on.
    """
    columns = values.T.float().contiguous()
    order = torch.from_numpy(columns.numpy().argsort(1))  # several times as fast as torch's
    ordered = columns.gather(1, order)
    positions = torch.arange(len(values), dtype=torch.int32).expand_as(order)
    rises = ordered.diff(dim=1, prepend=ordered[:, :1]) > 0
    # Equal values share a rank.
    ranks = torch.empty_like(positions).scatter_(1, order, (positions * rises).cummax(1).values)
    angles = (torch.arange(len(values)) + 0.5) * (math.pi / len(values))
    return F.embedding(ranks.T, (angles[:, None] * torch.arange(1, count + 1)).cos_())


def special_axes(white: Tensor) -> Tensor:
    """Return the axes, besides a code's own, along which a leak in a spread or a fold may lie.

    They are the distance from the centre, the principal axes, and the least Gaussian ones, since
    such a leak changes its axis's kurtosis.
    """
    radii = white.square().sum(1, keepdim=True)
    ends = torch.arange(white.shape[1])
    ends = torch.minimum(ends, ends.flip(0)) < _SPECIAL_AXES
    unusual = torch.linalg.eigh(gram(white * radii.sqrt())).eigenvectors[:, ends]  # FOBI
    for _ in range(_ICA_STEPS):
        unusual = F.normalize(white.T @ (white @ unusual) ** 3 / len(white) - 3 * unusual, dim=0)
    return torch.cat([radii, white[:, ends], white @ unusual], dim=1)


def spreads(axes: Tensor) -> Tensor:
    """Return the distance from the centre along each of some standardised axes."""
    return axes.abs().clamp_(max=_FARTHEST)


def curves(axes: Tensor) -> Tensor:
    """The family of curves along one axis. Ranks cannot tell how far out a rare class lies."""
    family = waves(axes, WAVES + 1)
    family[..., WAVES] = spreads(axes)
    return family


def bumps(points: Tensor) -> Tensor:
    """The family of Gaussian kernels about some of the rows, for leaks in several axes at once."""
    count = min(_LANDMARKS, max(2, len(points) // 10))
    landmarks = points[torch.linspace(0, len(points) - 1, count).long()]
    distances = torch.cdist(points, landmarks).square_()
    return (distances / -distances.mean()).exp_()


def covariance_changes(white: Tensor, functions: Tensor) -> Tensor:
    """Return how the covariance of the code changes with each function, summed over the rows."""
    changes = [(white * column[:, None]).T @ white for column in (functions - functions.mean(0)).T]
    return torch.stack(changes)


def quadratics(white: Tensor, changes: Tensor) -> Tensor:
    """Products of the few axes that `covariance_changes` found to change most.

    This is sliced average variance estimation.
    """
    along = (white @ top_axes(gram(changes.flatten(0, 1)), _CHANGING_AXES)).clamp(
        -_FARTHEST, _FARTHEST
    )
    first, second = torch.triu_indices(along.shape[1], along.shape[1])
    pairs = along[:, first] * along[:, second]
    return pairs.sign() * pairs.abs().sqrt()  # of a square, the absolute value


def of_numbers(values: Tensor, centre: Centre | None) -> tuple[Tensor, int]:
    """Return functions of the columns of a factor, and how many of them are the simplest ones.

    Those come first. With `centre`, some are of the factor's deviation from its group's mean.
    """
    values = standardised(values)
    within = values if centre is None else standardised(centre(values))
    linear = within.clamp(-_FARTHEST, _FARTHEST).float()
    if (count := wave_count(values)) < 2:
        return linear, within.shape[1]
    simplest = [linear, waves(within, 2)[..., 1]]
    rest = [waves(values, count), *([waves(within, min(count, WAVES))] if centre else [])]
    return torch.cat(simplest + [part.flatten(1) for part in rest], dim=1), 2 * within.shape[1]


def wave_count(values: Tensor) -> int:
    """How many waves each column of a factor can afford, since every one adds noise."""
    return min(max(4, len(values) // 100), _MOST_WAVES, 32 // values.shape[1])


def on_circle(radians: Tensor) -> Tensor:
    """Return the cosine and sine of each column, rounded so that a constant one is constant."""
    return torch.cat([radians.cos(), radians.sin()], dim=1).round(decimals=5).float()


def of_angles(radians: Tensor) -> tuple[Tensor, int]:
    """Return the first harmonics of each column, and how many of them are the fundamental."""
    harmonics = [on_circle(k * radians.double()) for k in range(1, 2 + wave_count(radians) // 2)]
    return torch.cat(harmonics, dim=1), 2 * radians.shape[1]


def of_classes(classes: Tensor, most: int = 100) -> tuple[Tensor, int]:
    """Return an indicator of each of the commonest classes, and how many count as simple."""
    names, counts = classes.unique(return_counts=True)
    names = names[counts.argsort(descending=True, stable=True)[: 1 if len(names) == 2 else most]]
    return (classes[:, None] == names).float(), min(len(names), 12)
