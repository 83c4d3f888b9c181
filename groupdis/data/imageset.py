"""A set of prepared images with their groups and factors, and its split for validation."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod

import torch
from torch import Tensor

from groupdis.data.columns import Columns
from groupdis.data.factors import describe_factor
from groupdis.data.folders import some
from groupdis.data.preparation import Preparation
from groupdis.data.survey import Survey

_RUN_VALUES = 1 << 22
HOLD_OUTS = ("auto", "groups", "images", "none")
_GROUPS_TO_SPLIT, _MOST_HELD_OUT = 20, 10_000


@dataclass(frozen=True, eq=False, repr=False)
class ImageSet:
    """`load_images` makes one. A subset shares the pixels, which may be a read-only mapped file."""

    stored: Tensor  # uint8 (M, C, H, W), or float32 vectors (M, D)
    rows: Tensor  # which of those are in the set
    groups: Tensor | None = None  # positions in `group_names`, and -1 for an image without a group
    factors: dict[str, Tensor] = field(default_factory=dict)
    group_names: Sequence[str] = ()
    stored_paths: Sequence[str] | None = None
    origin: str = "the data"  # for messages
    group_title: str = "group"  # what a group is, for reports
    shared: Sequence[str] | None = None  # the factors that belong in the group code, if known
    columns: Columns = field(default_factory=Columns)
    held: Tensor | None = None  # marks the images that the data itself keeps out of training
    # How `stored` was made, and what from. Both are None for pixels that were given as they are.
    preparation: Preparation | None = None
    survey: Survey | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored.shape[1:])

    @property
    def holds_vectors(self) -> bool:
        return self.stored.ndim == 2

    @property
    def paths(self) -> list[str]:
        """Each image's path, or its position where it came from an array."""
        rows, paths = self.rows.tolist(), self.stored_paths
        return [str(row) if paths is None else paths[row] for row in rows]

    @property
    def group_labels(self) -> list[str] | None:
        """Each image's group by name, or "" if it has none."""
        if self.groups is None:
            return None
        names = [*self.group_names, ""]
        return [names[number] for number in self.groups.tolist()]

    def describe(self, briefly: bool = False) -> str:
        text = f"{len(self):,} {'vectors' if self.holds_vectors else 'images'}"
        if self.groups is not None:
            text += f" in {len(self.groups[self.groups >= 0].unique()):,} groups"
        if briefly or self.holds_vectors:
            return text if briefly else f"{text}, of {self.shape[0]:,} values each"
        return f"{text}, as {Preparation.of_shape(self.shape).describe_shape()}"

    def details(self) -> list[str]:
        """Say how the data was understood, a sentence at a time."""
        lines = [f"Groups: {some(list(self.group_names), 5)}."] if self.group_names else []
        if self.factors:
            kinds = (
                f"{name} ({'angles' if name in self.columns.circular else describe_factor(values)})"
                for name, values in self.factors.items()
            )
            lines.append(f"Factors: {', '.join(kinds)}.")
        if self.preparation:
            lines.append(f"Prepared as {self.preparation.describe()}.")
        return lines

    def images(self, which: Tensor | slice = slice(None)) -> Tensor:
        """Return a uint8 copy of some or all images."""
        return self.stored.index_select(0, self.rows[which])

    def floats(self, which: Tensor | slice = slice(None)) -> Tensor:
        """Return some or all as `decode` gives them: images in [0, 1], and vectors as they are."""
        return self.images(which) if self.holds_vectors else self.images(which) / 255

    def slices(self) -> Iterator[slice]:
        """Cover the set in runs that take a bounded amount of memory."""
        size = max(1, _RUN_VALUES // prod(self.shape))
        return (slice(start, start + size) for start in range(0, len(self), size))

    def subset(self, which: Tensor | slice) -> "ImageSet":
        return replace(
            self,
            rows=self.rows[which],
            groups=None if self.groups is None else self.groups[which],
            held=None if self.held is None else self.held[which],
            factors={name: values[which] for name, values in self.factors.items()},
        )

    def sample(self, count: int) -> "ImageSet":
        """Return at most `count` images, always the same. Small groups stay whole."""
        return (
            self if len(self) <= count else self.subset(sample_rows(len(self), self.groups, count))
        )

    def split(self, share: float = 0.1, by: str = "auto") -> tuple["ImageSet", "ImageSet"]:
        """Return the training and the validation images. See `hold_out` and `held_out`."""
        by = self.hold_out(by)[0]
        held = self.held if by == "own" else held_out(len(self), self.groups, share, by)
        assert held is not None
        return self.subset(~held), self.subset(held)

    def hold_out(self, by: str = "auto") -> tuple[str, str]:
        """Say what is held out, and why: "groups", "images", "none" or the data's "own" split."""
        if by not in HOLD_OUTS:
            raise ValueError(f"hold_out must be one of {HOLD_OUTS}, got {by!r}")
        if by != "auto":
            return by, "as asked"
        if self.held is not None and self.held.any() and not self.held.all():
            return "own", "the data has a split"
        enough = self.groups is not None and len(_with_fellows(self.groups)) >= _GROUPS_TO_SPLIT
        why = f"it is whole groups if {_GROUPS_TO_SPLIT} or more have several members"
        return "groups" if enough else "images", why

    def require_groups(self) -> Tensor:
        if self.groups is None:
            raise ValueError(
                f"{self.origin} has no groups: a folder needs a subfolder for each, a CSV file a "
                "'group' column, and an .npz file a 'groups' array. --group-column (group_column= "
                "in Python) names another column or array."
            )
        if len(loose := self.subset(self.groups < 0)):
            raise ValueError(
                f"in {self.origin}, {loose.paths[0]} is in no group ({len(loose):,} such in all)"
            )
        return self.groups


def require_varied(stored: Tensor, rows: Tensor, preparation: Preparation | None) -> None:
    """Raise if these images differ by no more than a rounding."""
    if stored.is_floating_point():
        if any((stored[run] != stored[rows[0]]).any() for run in rows.split(4096)):
            return
        raise ValueError(f"all {len(rows):,} training vectors are alike: there is nothing to learn")
    first = stored[rows[0]].short()
    for run in rows.split(max(1, _RUN_VALUES // 8 // first.numel())):
        if (stored[run].short() - first).abs().max() > 1:
            return
    low, high = (int(bound) for bound in first.aminmax())
    what = f"blank, with every value {low}" if low == high else "the same picture"
    how = f" They were prepared as {preparation.describe()}." if preparation else ""
    raise ValueError(
        f"all {len(rows):,} training images are alike, so there is nothing to learn: each is "
        f"{what}.{how}"
    )


def checksums(stored: Tensor, rows: Tensor) -> Tensor:
    """Return a number for each of these images, by which it can be recognised."""
    array = stored.cpu().numpy()
    return torch.tensor([zlib.crc32(array[row]) for row in rows.tolist()], dtype=torch.long)


def loose_apart(groups: Tensor) -> Tensor:
    """Give each image that has no group one of its own."""
    return groups.where(groups >= 0, -1 - torch.arange(len(groups)))


def _shuffled(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def ranks_in_group(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's place in a fixed shuffle of its group, and its group's size."""
    _, ids, sizes = groups.unique(return_inverse=True, return_counts=True)
    order = _shuffled(len(ids))
    order = order[ids[order].argsort(stable=True)]
    return order.argsort() - (sizes.cumsum(0) - sizes)[ids], sizes[ids]


def fellows(groups: Tensor) -> Tensor:
    """Return for each row another of its group, always the same; itself if it is alone."""
    ranks, sizes = ranks_in_group(groups)
    starts = torch.searchsorted(groups.sort().values, groups.contiguous())
    return (starts + ranks).argsort()[starts + (ranks + 1) % sizes]


def sample_rows(total: int, groups: Tensor | None, count: int) -> Tensor:
    """Choose up to `count` rows, in pieces of groups, so that members keep their fellows."""
    if groups is None:
        return _shuffled(total)[:count].sort().values
    ids = groups.unique(return_inverse=True)[1]
    pieces = (ids * total + ranks_in_group(ids)[0] // 16).unique(return_inverse=True)[1]
    return _shuffled(int(pieces.max()) + 1)[pieces].argsort(stable=True)[:count].sort().values


def _with_fellows(groups: Tensor) -> Tensor:
    ids, sizes = groups.unique(return_counts=True)
    return ids[sizes > 1]


def held_out(total: int, groups: Tensor | None, share: float = 0.1, by: str = "auto") -> Tensor:
    """Mark about `share` of the rows, and up to about 10,000, for validation.

    They are whole "groups", or "images" from each group that can spare some. "auto" takes groups if
    20 or more have several members. The choice does not depend on any seed.
    """
    if by == "none":
        return torch.zeros(total, dtype=torch.bool)
    share = min(share, _MOST_HELD_OUT / max(total, 1))
    groups = torch.zeros(total, dtype=torch.long) if groups is None else groups
    (ranks, sizes), ids = ranks_in_group(groups), _with_fellows(groups)
    if by == "images" or (by == "auto" and len(ids) < _GROUPS_TO_SPLIT):
        return ranks < (sizes * share).ceil().minimum(sizes - 2)
    if len(ids) < 4:
        raise ValueError(
            "holding out groups needs two to train on and two to test, each with several images, "
            f"but there are {len(ids)}"
        )
    # A group that is much of the data stays in training.
    order, count = _shuffled(len(ids)), max(min(4, len(ids) // 2), round(share * len(ids)))
    large = torch.isin(ids[order], groups[sizes > total / 5].unique())
    chosen = ids[order[large.byte().argsort(stable=True)]][:count]
    return torch.isin(groups, chosen)
