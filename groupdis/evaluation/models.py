"""The evaluation of a trained model on a set of images."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from groupdis._boundary import boundary
from groupdis._files import PathLike, as_path
from groupdis.data import ImageSet, as_image_set
from groupdis.data.factors import joined
from groupdis.data.feed import reseed
from groupdis.data.imageset import checksums, fellows, loose_apart
from groupdis.evaluation import metrics
from groupdis.evaluation.codes import MOST_FITTED, MOST_RANKED, MOST_TESTED, score_codes
from groupdis.evaluation.pixel_pca import PixelPCA
from groupdis.evaluation.results import Evaluation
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


@boundary
def evaluate(
    model: Model | PathLike,
    images: Any,
    test: Any = None,
    progress: bool = True,
    *,
    run: PathLike | None = None,
) -> Evaluation:
    """Score a model or a run on `test`, with probes fitted on `images`.

    Both are as `load_images` takes them; use it to give groups and factors to arrays. Without
    `test`, a model's `images` are split as training splits them, and a run's by `unseen_apart`.
    A model is taken to have been trained on the rest, unless `run` names its folder, which knows.
    Large sets are sampled.
    """
    if not isinstance(model, Model):
        run, model = model, runs.load(model)
    assert isinstance(model, Model)
    run = None if run is None else as_path(run)
    whole = as_image_set(images, model, progress)
    trained_on = whole.rows if run is None else whole.rows[_trained(run, whole)]
    if test is not None:
        train, test = whole, as_image_set(test, model, progress)
    elif run is None:
        train, test = whole.split()
        trained_on = train.rows
    else:
        train, test = unseen_apart(whole, torch.isin(whole.rows, trained_on))
    seen_groups = set(whole.subset(torch.isin(whole.rows, trained_on)).group_labels or ())

    most = _MOST_VALUES // train.stored[0].numel()
    train = train.sample(min(MOST_FITTED, max(most, 5_000)) if len(test) else MOST_TESTED)
    test = test.sample(min(MOST_TESTED, max(most // 5, 1_000)))
    parts = [train, test] if len(test) else [train]
    encoded = [model.encode_all(part, progress) for part in parts]
    trained_in_test = (
        torch.zeros(len(test), dtype=torch.bool) if run is None else _trained(run, test)
    )
    found = score_codes(
        *(torch.cat([codes[name] for codes in encoded]) for name in model.code_dims),
        **_labels(*parts),
        test=torch.arange(len(train) + len(test)) >= len(train),
        shared=parts[-1].shared,
        circular=_periods(model, train, test),
        trained=torch.cat([torch.isin(train.rows, trained_on), trained_in_test]),
        seen_groups=seen_groups - {""},
        group_title=parts[-1].group_title,
        progress=progress,
        device=model.device,
    )
    found.tested, found.notes = parts[-1], [_described(train, test), *found.notes]
    found.scores = picture_scores(model, found.tested, encoded[-1]) | found.scores
    if not len(test):
        return found
    found.pca = PixelPCA(train, sum(model.code_dims.values()))
    found.scores |= _pca_scores(model, found.pca, test, "retrieval_chance" in found.scores)
    if isinstance(model, GroupModel):
        with fixed_draws(model):
            drawn = model.sample_prior(len(test))._asdict()
        for name, codes in encoded[-1].items():
            found.scores[f"prior_distance_{name}"] = metrics.prior_distance(
                codes, drawn[name].cpu()
            )
    return found


def _trained(run: Path, images: ImageSet) -> Tensor:
    return torch.isin(checksums(images.stored, images.rows), runs.read_seen(run))


def unseen_apart(images: ImageSet, trained: Tensor) -> tuple[ImageSet, ImageSet]:
    """Return images to fit probes on, and others, if any, that are not marked in `trained`."""
    if 2 * trained.sum() >= len(images):
        return images.subset(trained), images.subset(~trained)
    return images.subset(~trained).split(share=1 / 3)


def _periods(model: Model, train: ImageSet, test: ImageSet) -> dict[str, float]:
    """A factor that was circular in training stays so."""
    periods = model.columns.circular | train.columns.circular | test.columns.circular
    return {name: period for name, period in periods.items() if name in train.factors}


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


def _quality(model: Model, pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """The PSNR of images. Of vectors, the explained share of their standardised variance."""
    if model.scaler is None:
        return psnr(pairs)
    scaled = ([model.scaler(x.to(model.device)) for x in pair] for pair in pairs)
    return 1 - 10 ** (-psnr((made, true) for made, true in scaled) / 10)


def _measure(model: Model) -> str:
    return "explained" if model.takes_vectors else "psnr"


def picture_scores(model: Model, test: ImageSet, codes: dict[str, Tensor]) -> dict[str, float]:
    def quality(*parts: Tensor, images: ImageSet = test) -> float:
        made = (model.decode(*(part[rows] for part in parts)) for rows in images.slices())
        return _quality(model, zip(made, map(images.floats, images.slices()), strict=True))

    scores = {_measure(model): quality(*codes.values())}
    if isinstance(model, GroupModel) and test.groups is not None:
        instance, group = Codes(**codes)
        fellow, anyone = fellows(test.groups), fellows(torch.zeros_like(test.groups))
        cases = {
            "fellow_swap": (fellow, (fellow != torch.arange(len(test))) & (test.groups >= 0)),
            "stranger_swap": (anyone, test.groups[anyone] != test.groups),
        }
        for name, (donors, rows) in cases.items():
            if rows.any():
                scores[f"{name}_{_measure(model)}"] = quality(
                    instance[rows], group[donors][rows], images=test.subset(rows)
                )
    return scores


def _pca_scores(model: Model, pca: PixelPCA, test: ImageSet, ranked: bool) -> dict[str, float]:
    """The baselines: of reconstruction, and with the first 16 components, of retrieval."""

    def batches(images: ImageSet) -> Iterator[Tensor]:
        return map(images.floats, images.slices())

    scores = {
        f"{_measure(model)}_pca": _quality(model, ((pca.reconstruct(x), x) for x in batches(test)))
    }
    if ranked:
        test = test.sample(MOST_RANKED)
        assert test.groups is not None
        components = torch.cat([pca.encode(batch)[:, :16] for batch in batches(test)])
        top, precision = metrics.retrieval(components, loose_apart(test.groups))
        scores |= {"retrieval_pixel_pca": top, "retrieval_map_pixel_pca": precision}
    return scores


def _described(train: ImageSet, test: ImageSet) -> str:
    if not len(test):
        return "No image could be held out: the model may have been trained on all."
    text = f"Probes were fitted on {len(train):,} images and scored on {len(test):,} others"
    if (names := test.group_labels) and (others := train.group_labels):
        unseen = not set(names) & set(others)
        text += f", from {len(set(names)):,} {'other' if unseen else 'of the same'} groups"
    return text + "."
