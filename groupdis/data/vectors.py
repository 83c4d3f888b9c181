"""Feature vectors in place of images."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from groupdis.data.factors import as_numpy

ARRAY_NAMES = ("images", "vectors", "features", "embeddings")  # in an archive


def as_vectors(values: Any) -> Tensor:
    """Return floats (N, D) of any range as float32."""
    array = as_numpy(values)
    if array.dtype.hasobject:  # as from a data frame
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"a table is taken as vectors, so it must hold numbers: {error}"
            ) from None
    if array.dtype.kind != "f" or not array.size:
        raise ValueError(
            f"an array of shape {array.shape} is taken as vectors, so it must hold floats and not "
            f"be empty, got {array.dtype}. For one grey image, give images[None, None]."
        )
    with np.errstate(over="ignore"):
        vectors = torch.from_numpy(np.array(array, np.float32, order="C"))
    if len(rows := (~vectors.isfinite().all(1)).nonzero()):
        raise ValueError(
            f"vector {int(rows[0])} holds NaN or a value beyond float32 ({len(rows):,} such in all)"
        )
    return vectors
