"""Chooses a data set's preparation, and keeps the images that it makes."""

import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from groupdis._progress import progress_bar, say
from groupdis._room import free_bytes, require_room
from groupdis.data.cache import Cache
from groupdis.data.preparation import Preparation
from groupdis.data.readers import Items, Reader, Run
from groupdis.data.survey import LONGEST_DEFAULT_SIDE, Survey


def prepare_all(
    reader: Reader,
    cache: Cache | None,
    given: Preparation | None,
    wishes: dict[str, Any],
    progress: bool,
    on_guess: Callable[[Preparation], None],
) -> tuple[Tensor, Preparation, Survey]:
    """`wishes` are fields of the preparation that take the place of those given or chosen.

    A sample gives a guess. Only if the whole set then calls for another choice is it read again.
    """
    glancing = Preparation(1, LONGEST_DEFAULT_SIDE, LONGEST_DEFAULT_SIDE)
    if isinstance(reader, Items):
        reader.warn_if_random(glancing)
    if given is None:
        sample = Survey()
        for name, picture in reader.sample(glancing):
            sample.add(picture, name, glancing)
        size = sample.default_size()
    preparation = sample.choose(size, wishes) if given is None else replace(given, **wishes)
    on_guess(preparation)
    stored, survey = _store(reader, cache, preparation, progress)
    if given is None and (better := survey.choose(size, wishes)) != preparation:
        del stored
        preparation, (stored, survey) = better, _store(reader, cache, better, progress)
    for loss in survey.losses(preparation):
        warnings.warn(loss, stacklevel=1)
    if progress and (remarks := survey.remarks(preparation)):
        say(f"Of {reader.count:,} images: {'; '.join(remarks)}.", sys.stderr)
    return stored, preparation, survey


def _store(
    reader: Reader, cache: Cache | None, preparation: Preparation, progress: bool
) -> tuple[Tensor, Survey]:
    def runs() -> Iterator[Run]:
        with progress_bar(progress, "reading", reader.count, "image", delay=1) as bar:
            for run in reader.runs(preparation):
                yield run
                bar.update(len(run[0]))

    if cache:
        return cache.fill(reader.count, preparation, runs())
    require_room(
        reader.count * prod(preparation.shape),
        free_bytes(),
        f"{reader.count:,} images as {preparation.describe_shape()}",
        "Lower the image size, or give a folder or a file, whose images are kept on disk.",
    )
    stored, start, whole = np.empty((reader.count, *preparation.shape), np.uint8), 0, Survey()
    for images, survey in runs():
        stored[start : start + len(images)] = images
        start += len(images)
        whole.merge(survey)
    return torch.from_numpy(stored), whole
