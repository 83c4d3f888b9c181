"""Data: users' images, sources that plan batches, and the feed that builds them."""

from groupdis.data.actions import PAPER_ACTIONS, Affine, affine_maps
from groupdis.data.feed import Feed
from groupdis.data.groups import ColoredImages, GroupedImages, random_colors
from groupdis.data.imageset import ImageSet
from groupdis.data.loading import as_image_set, load_images
from groupdis.data.mnist import Digits, load_mnist
from groupdis.data.preparation import Preparation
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
    "ImageSet",
    "Jitter",
    "PlainImages",
    "Preparation",
    "RecordedTransitions",
    "Source",
    "TransitionBatch",
    "affine_maps",
    "as_image_set",
    "load_images",
    "load_mnist",
    "random_colors",
]
