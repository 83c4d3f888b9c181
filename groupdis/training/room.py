"""Refuses a run that cannot fit in memory, before anything is built."""

from itertools import pairwise
from math import prod

import torch

from groupdis._room import free_bytes, require_room
from groupdis.data import Source
from groupdis.models.swapping import most_in_a_batch
from groupdis.nn import Network

ADVICE = (
    "Lower --image-size, --batch-size, --width or the codes' sizes "
    "(in Python: image_size, batch_size, width, instance_dims, group_dims or latent)."
)
# Measured peaks, in bytes. A weight has a gradient and two moments, and a checkpoint copies them.
_PER_WEIGHT, _PER_PIXEL_VALUE, _PER_ACTIVATION, _PER_PAIR = 40, 18, 6, 8
_PER_SWAPPED_PIXEL, _PER_SWAPPED_VALUE = 216, 42
_PER_REPORTED_VALUE = 1500  # of one image, for the grids and PCA of the report


def require_room_to_train(
    source: Source, network: Network, latent: int, device: torch.device, ranks: int, swapper: bool
) -> None:
    """`latent` is the size of all codes together, and `swapper` whether one may be fitted."""
    shapes = network.shapes(source.image_shape)
    widths = [prod(shapes[-1]), *network.hidden, latent]
    weights = 2 * sum(a * b for a, b in pairwise(widths)) + latent**2
    activations = 2 * (sum(map(prod, shapes[1:])) + sum(widths[1:]))
    images = source.batch_size * source.images_per_label // ranks
    for_weights = _PER_WEIGHT * weights
    for_batch = images * (_PER_PIXEL_VALUE * prod(shapes[0]) + _PER_ACTIVATION * activations)
    for_batch += _PER_PAIR * source.batch_size**2
    if swapper and len(shapes[0]) == 3:
        each = _PER_SWAPPED_PIXEL * prod(shapes[0][1:]) + _PER_SWAPPED_VALUE * prod(shapes[0])
        for_batch = max(for_batch, each * min(source.batch_size, prod(most_in_a_batch(shapes[0]))))
    require_room(
        for_weights + max(for_batch, _PER_REPORTED_VALUE * prod(shapes[0])),
        free_bytes(device),
        f"training on images of {' x '.join(map(str, shapes[0]))}, with {for_batch / 1e9:,.1f} GB "
        f"for a batch of {source.batch_size:,} and {for_weights / 1e9:,.1f} GB for the weights,",
        ADVICE,
    )
