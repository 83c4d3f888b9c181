"""The pictures of a report: of the strongest leaks, and of what a model makes of images."""

import base64
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from groupdis import pictures
from groupdis._files import signed_picture
from groupdis.data import ImageSet
from groupdis.data.factors import is_known
from groupdis.data.imageset import ranks_in_group
from groupdis.evaluation import context, plots
from groupdis.evaluation.leaks import OTHER
from groupdis.evaluation.pixel_pca import PixelPCA
from groupdis.evaluation.results import Evaluation
from groupdis.evaluation.verdicts import DIRECTIONS, strongest
from groupdis.models import ContextVAE, GroupModel, Model


@dataclass
class Picture:
    name: str
    title: str
    caption: str
    image: Image.Image | Figure

    @cached_property
    def png(self) -> bytes:
        return signed_picture(self.image)

    @property
    def address(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


def of_leaks(evaluation: Evaluation) -> dict[str, Picture]:
    """Return a picture of the strongest leak in each direction that was measured."""
    shown = {}
    for direction, home in DIRECTIONS.items():
        leaks = [x for x in evaluation.leaks.get(evaluation.judged or "", []) if x.home == home]
        if not leaks or (sketch := (leak := strongest(leaks)).found.sketch) is None:
            continue
        if sketch.target.is_floating_point():
            across, colours = "the factor", ", coloured by group" * bool(sketch.groups.any())
            reading = f"against {leak.subject}{colours}. Without a leak the cloud is level"
        else:
            across = "a column for each class"
            reading = (
                f"by {leak.subject}, with a bar at each mean. Without a leak the columns are alike"
            )
        caption = f"The most telling score that was found in the {OTHER[home]} code, {reading}."
        figure = plots.leak(sketch, across, f"score from the {OTHER[home]} code")
        shown[direction] = Picture(f"leak_{direction}", "The strongest leak", caption, figure)
    return shown


def _unlike(images: ImageSet, labels: Tensor | None, count: int, skip: int = 0) -> Tensor:
    """Return up to `count` images in [0, 1], with as many different labels as there are."""
    if labels is None:
        labels = torch.zeros(len(images), dtype=torch.long)
        skip *= count
    ranks, sizes = ranks_in_group(labels)
    by_label = labels.argsort(stable=True)
    return images.floats(by_label[((ranks - skip) % sizes)[by_label].argsort(stable=True)[:count]])


def examples(images: ImageSet) -> tuple[Tensor, Tensor]:
    """Return images for the top row of a grid of swaps, and for its left column."""
    classes = [values for values in images.factors.values() if not values.is_floating_point()]
    top = _unlike(images, classes[0] if classes else images.groups, 10)
    return top, _unlike(images, images.groups, 8 if images.groups is None else 10, skip=2)


def _decoded(model: Model, codes: Any) -> Tensor:
    return model.decode(*codes) if isinstance(codes, tuple) else model.decode(codes)


def reconstructed(model: Model, images: Tensor) -> Tensor:
    return _decoded(model, model.encode(images))


def of_model(model: Model, images: ImageSet, pca: PixelPCA | None) -> list[Picture]:
    images = images.sample(2_000)
    if model.takes_vectors:
        return _embeddings(model, images)
    top, left = examples(images)
    own = model.encode(top)
    rows = [top, _decoded(model, own), _decoded(model, model.sample_prior(len(top)))]
    titles = ["images", "the model's reconstructions", "images decoded from the prior"]
    if pca is not None:
        rows.insert(2, pca.reconstruct(top))
        titles.insert(2, f"PCA's reconstructions from {len(pca.axes)} components")
    caption = f"From the top: {'; '.join(titles)}."
    shown = [
        _prepared(model, images),
        Picture("reconstructions", "Reconstructions and samples", caption, pictures.grid(rows)),
    ]
    if isinstance(model, GroupModel):
        caption = "Each image of the top row, redrawn as the group of the left column."
        shown.append(Picture("swap_grid", "Swaps", caption, pictures.swap_grid(model, top, left)))
        first, second = pictures.prior_grids(model, top, left)
        caption = "Each row should keep the group of its left image."
        shown.append(Picture("prior_instances", "Instance codes from the prior", caption, first))
        caption = "Each column should keep what is particular to its top image."
        shown.append(Picture("prior_groups", "Group codes from the prior", caption, second))
        caption = "From one image to another: across by instance code, and down by group code."
        between = pictures.interpolation(model, top[:1], left[-1:])
        shown.append(Picture("interpolation", "Interpolation", caption, between))
    else:
        caption = "From one image to another, along the line between their codes."
        shares = torch.linspace(0, 1, 10)[:, None].to(own)
        between = pictures.grid(
            [model.decode(a.lerp(b, shares)) for a, b in zip(own[:3], own.flip(0), strict=False)]
        )
        shown.append(Picture("interpolation", "Interpolation", caption, between))
    if isinstance(model, ContextVAE) and all(map(callable, model.actions)):
        caption = "Each true action on an image, above its decoded transition."
        moves = context.transition_grid(model, top[:4])
        shown.append(Picture("transitions", "Transitions", caption, moves))
    return shown + _embeddings(model, images)


def _prepared(model: Model, images: ImageSet) -> Picture:
    """A sheet of the images as the model gets them, a row for each of the first groups."""
    groups = torch.arange(len(images)) // 10 if images.groups is None else images.groups
    numbers = groups.unique()[:8].tolist()
    rows = [images.floats((groups == number).nonzero()[:10, 0]) for number in numbers]
    longest = max(map(len, rows))
    rows = [F.pad(row, [0] * 7 + [longest - len(row)], value=0.25) for row in rows]
    assert model.preparation is not None
    caption = f"Prepared as {model.preparation.describe()}."
    if images.survey and (remarks := images.survey.remarks(model.preparation)):
        caption += f" Of all {len(images.stored):,} images: {'; '.join(remarks)}."
    if images.groups is not None:
        names = [*images.group_names, "no group"]
        caption += f" The rows are {', '.join(f'“{names[number]}”' for number in numbers)}."
    if images.shape[0] not in (1, 3):
        caption += " Red, green and blue show the first, middle and last third of the channels."
    return Picture("prepared", "What the model sees", caption, pictures.grid(rows))


def _embeddings(model: Model, images: ImageSet) -> list[Picture]:
    codes = model.encode_all(images, progress=False)
    colorings = {} if images.groups is None else {images.group_title: images.groups}
    colorings |= {name: v for name, v in images.factors.items() if is_known(v).sum() > 2}
    shown: list[Picture] = []
    for name, values in list(colorings.items())[:3] or [("", torch.zeros(len(images)).long())]:
        known = is_known(values)
        planes = {f"{code} code": points[known] for code, points in codes.items()}
        caption = "The first two principal components" + (
            f", coloured by “{name}”." if name else "."
        )
        figure = plots.colored_planes(planes, values[known])
        shown.append(Picture(f"embedding_{len(shown) + 1}", "Embedding", caption, figure))
    return shown
