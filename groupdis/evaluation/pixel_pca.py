"""Principal components of the pixels: what a linear method makes of as many dimensions."""

import torch
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from groupdis.data import ImageSet

_MOST_IMAGES, _MOST_VALUES = 4_000, 1 << 25  # that it is fitted on: larger images, fewer of them


class PixelPCA:
    def __init__(self, train: ImageSet, components: int) -> None:
        count = min(_MOST_IMAGES, max(_MOST_VALUES // train.stored[0].numel(), 2 * components))
        # Single images, not whole groups, so that a small sample spans as much as it can.
        rows = torch.linspace(0, len(train) - 1, min(count, len(train))).long()
        pixels, self.are_vectors = train.floats(rows).flatten(1), train.holds_vectors
        self.mean = pixels.mean(0)
        pixels -= self.mean
        # A vector's values count alike, as they do for the model.
        self.unit = pixels.std(0, correction=0) if self.are_vectors else torch.ones(())
        self.unit = self.unit.where(self.unit > 0, 1)
        pixels /= self.unit
        *_, axes = randomized_svd(
            pixels.numpy(), min(components, *pixels.shape), n_iter=3, random_state=0
        )
        self.axes = torch.tensor(axes)

    def encode(self, images: Tensor) -> Tensor:
        """Return the components of images in [0, 1], the widest first."""
        return (images.flatten(1) - self.mean) / self.unit @ self.axes.T

    def reconstruct(self, images: Tensor) -> Tensor:
        made = torch.addcmul(self.mean, self.encode(images) @ self.axes, self.unit).view_as(images)
        return made if self.are_vectors else made.clamp_(0, 1)
