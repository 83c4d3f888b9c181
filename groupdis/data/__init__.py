"""Training data: sources that plan batches, and the feed that builds them on the device."""

from groupdis.data.actions import PAPER_ACTIONS, Affine, affine_maps
from groupdis.data.feed import Feed
from groupdis.data.groups import ColoredImages, GroupedImages, random_colors
from groupdis.data.mnist import Digits, load_mnist
from groupdis.data.source import GroupBatch, ImageBatch, Source, TransitionBatch
from groupdis.data.transitions import AugmentedImages, Jitter, PlainImages, RecordedTransitions

__all__ = [
    "PAPER_ACTIONS",
    "Affine",
    "AugmentedImages",
    "ColoredImages",
    "Digits",
    "Feed",
    "GroupBatch",
    "GroupedImages",
    "ImageBatch",
    "Jitter",
    "PlainImages",
    "RecordedTransitions",
    "Source",
    "TransitionBatch",
    "affine_maps",
    "load_mnist",
    "random_colors",
]
