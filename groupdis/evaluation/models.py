"""The evaluation of a trained model on a set of images."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from sklearn.decomposition import PCA
from torch import Tensor

from groupdis.data import ImageSet, as_image_set
from groupdis.data.factors import joined
from groupdis.data.feed import reseed
from groupdis.data.imageset import checksums, fellows, loose_apart
from groupdis.evaluation import metrics
from groupdis.evaluation.codes import MOST_FITTED, MOST_RANKED, MOST_TESTED, Evaluation, score_codes
from groupdis.models import Codes, GroupModel, Model
from groupdis.pictures import psnr
from groupdis.training import runs

_MOST_VALUES = 1 << 28  # of the images that are encoded: larger images, smaller samples


@contextmanager
def fixed_draws(model: Model) -> Iterator[None]:
    """Draw the same samples from the prior every time."""
    device = model.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        reseed(device, 0)
        yield


def evaluate(
    model: Model | Path | str, images: Any, test: Any = None, progress: bool = True
) -> Evaluation:
    """Score a model or a run on `test`, with probes fitted on `images`.

    Both are as `load_images` takes them; use it to give groups and factors to arrays. Without
    `test`, a model's `images` are split as training splits them, and a run's by `unseen_apart`.
    Large sets are sampled.
    """
    run, model = (None, model) if isinstance(model, Model) else (Path(model), runs.load(model))
    assert isinstance(model, Model)
    train = as_image_set(images, model.image_shape, progress)
    if test is None:
        train, test = train.split() if run is None else unseen_apart(run, train)
    test = as_image_set(test, model.image_shape, progress)
    if not len(test):
        return _unmeasured(model, train)
    most = _MOST_VALUES // train.stored[0].numel()
    train = train.sample(min(MOST_FITTED, max(most, 5_000)))
    test = test.sample(min(MOST_TESTED, max(most // 5, 1_000)))
    fitted, tested = (model.encode_all(part, progress) for part in (train, test))
    found = score_codes(
        *(torch.cat([fitted[name], tested[name]]) for name in fitted),
        **_labels(train, test),
        test=torch.arange(len(train) + len(test)) >= len(train),
        shared=test.shared,
        group_title=test.group_title,
        progress=progress,
    )
    found.scores = picture_scores(model, test, tested) | found.scores
    if "retrieval_chance" in found.scores:
        found.scores |= _pixel_retrieval(train, test)
    if isinstance(model, GroupModel):
        with fixed_draws(model):
            drawn = model.sample_prior(len(test))._asdict()
        for name, codes in tested.items():
            found.scores[f"prior_distance_{name}"] = metrics.prior_distance(
                codes, drawn[name].cpu()
            )
    found.notes.insert(0, _described(train, test))
    return found


def unseen_apart(run: Path, images: ImageSet) -> tuple[ImageSet, ImageSet]:
    """Return images to fit probes on, and others, if any, that `run` was not trained on."""
    seen = torch.isin(checksums(images.stored, images.rows), runs.read_seen(run))
    if 2 * seen.sum() >= len(images):
        return images.subset(seen), images.subset(~seen)
    return images.subset(~seen).split(share=1 / 3)


def _unmeasured(model: Model, images: ImageSet) -> Evaluation:
    images = images.sample(MOST_TESTED)
    codes = model.encode_all(images, False)
    nothing = torch.zeros(len(images), dtype=torch.bool)
    found = score_codes(*codes.values(), **_labels(images), test=nothing)
    found.scores = picture_scores(model, images, codes)
    found.notes.insert(0, "No image could be held out: the model may have been trained on all.")
    return found


def _labels(*sets: ImageSet) -> dict[str, Any]:
    """Join the groups and factors of sets, which may number their groups differently."""
    names = [sorted(part.factors) for part in sets]
    if names[0] != names[-1]:
        raise ValueError(f"the two sets must have the same factors, got {names[0]} and {names[-1]}")
    factors = {
        name: joined(name, [part.factors[name] for part in sets]) for name in sets[0].factors
    }
    labels = [part.group_labels for part in sets]
    groups = [name for some in labels for name in some or ()] if all(labels) else None
    return {"groups": groups, "factors": factors}


def picture_scores(model: Model, test: ImageSet, codes: dict[str, Tensor]) -> dict[str, float]:
    def quality(*parts: Tensor, images: ImageSet = test) -> float:
        return psnr(
            (model.decode(*(part[rows] for part in parts)), images.images(rows) / 255)
            for rows in images.slices()
        )

    scores = {"psnr": quality(*codes.values())}
    if isinstance(model, GroupModel) and test.groups is not None:
        instance, group = Codes(**codes)
        fellow, anyone = fellows(test.groups), fellows(torch.zeros_like(test.groups))
        cases = {
            "fellow_swap_psnr": (fellow, (fellow != torch.arange(len(test))) & (test.groups >= 0)),
            "stranger_swap_psnr": (anyone, test.groups[anyone] != test.groups),
        }
        for name, (donors, rows) in cases.items():
            if rows.any():
                scores[name] = quality(
                    instance[rows], group[donors][rows], images=test.subset(rows)
                )
    return scores


def _pixel_retrieval(train: ImageSet, test: ImageSet) -> dict[str, float]:
    """The baseline for retrieval: 16 principal components of the pixels."""

    def flat(images: ImageSet) -> Tensor:
        size = [min(side, 32) for side in images.shape[1:]]
        pool = torch.nn.AdaptiveAvgPool2d(tuple(size))
        return torch.cat([pool(images.images(rows) / 255).flatten(1) for rows in images.slices()])

    fitted, test = flat(train.sample(MOST_RANKED)), test.sample(MOST_RANKED)
    assert test.groups is not None
    pca = PCA(min(16, *fitted.shape), svd_solver="randomized", random_state=0).fit(fitted.numpy())
    components = torch.tensor(pca.transform(flat(test).numpy()))
    top, precision = metrics.retrieval(components, loose_apart(test.groups))
    return {"retrieval_pixel_pca": top, "retrieval_map_pixel_pca": precision}


def _described(train: ImageSet, test: ImageSet) -> str:
    text = f"Probes were fitted on {len(train):,} images and scored on {len(test):,} others"
    if (names := test.group_labels) and (others := train.group_labels):
        unseen = not set(names) & set(others)
        text += f", from {len(set(names)):,} {'other' if unseen else 'of the same'} groups"
    return text + "."
