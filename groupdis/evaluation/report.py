"""One self-contained page, and a few printed lines, that show an evaluation."""

import base64
import io
import json
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from groupdis import pictures
from groupdis._files import write_atomically
from groupdis.data import ImageSet, as_image_set
from groupdis.data.factors import is_known
from groupdis.data.imageset import ranks_in_group
from groupdis.evaluation import context, plots
from groupdis.evaluation.codes import Evaluation
from groupdis.evaluation.models import fixed_draws
from groupdis.evaluation.verdicts import OTHER
from groupdis.models import ContextVAE, GroupModel, Model
from groupdis.training import runs

QUESTIONS = {
    "group_in_instance": "Is the group kept out of the instance code?",
    "instance_in_group": "Is the single image kept out of the group code?",
}
LABELS = {
    "psnr": "reconstruction PSNR, dB",
    "swap_psnr": "swap against its true image, dB",
    "fellow_swap_psnr": "with a fellow member's group code, dB (should be close)",
    "stranger_swap_psnr": "with another group's code, dB (should be lower)",
    "transition_psnr": "decode(transition(encode(x), a)), dB",
    "reencoded_psnr": "decode(encode(a(x))), dB",
    **{
        key.format(code): text.format(title)
        for key, text in {
            "retrieval_{}": "nearest image is of the same group, by {}",
            "retrieval_map_{}": "retrieval mAP, by {}",
            "within_group_share_{}": "share of variance within groups, {}",
            "prior_distance_{}": "distance from the prior, {}",
        }.items()
        for code, title in {
            "group": "group code",
            "instance": "instance code",
            "z": "code",
            "pixel_pca": "pixel PCA",
            "chance": "chance",
        }.items()
    },
    "mig": "MIG",
    **{f"dci_{n}": f"DCI {n}" for n in ("disentanglement", "completeness", "informativeness")},
}


class Picture(NamedTuple):
    name: str
    title: str
    caption: str
    image: Image.Image | Figure

    def png(self) -> bytes:
        content = io.BytesIO()
        if isinstance(self.image, Figure):
            self.image.savefig(content, format="png", dpi=90)
        else:
            self.image.save(content, "png")
        return content.getvalue()


def labelled_scores(evaluation: Evaluation) -> dict[str, float]:
    scores = evaluation.scores
    known = {label: scores[name] for name, label in LABELS.items() if name in scores}
    return known | {name.replace("_", " "): v for name, v in scores.items() if name not in LABELS}


def summary(evaluation: Evaluation) -> str:
    """Return the scores and the verdicts as lines of text."""
    rows, read = [], evaluation.as_json()["scores"]
    for reading in evaluation.readings:
        for code in reading.scores:
            role = {reading.home: ", keep", OTHER[reading.home]: ", leak"}.get(code, "")
            label = f"{reading.factor} from {code} code ({reading.measure}{role})"
            value = read[f"{reading.factor}_from_{code}"]
            rows.append((label, f"{value:7.3f}  chance {reading.chance:.3f}"))
    rows += [(label, f"{value:7.3f}") for label, value in labelled_scores(evaluation).items()]
    width = max((len(label) for label, _ in rows), default=0)
    lines = [*evaluation.notes, *(f"  {label:<{width}}  {value}" for label, value in rows)]
    for name, (result, reason) in evaluation.verdicts.items():
        lines.append(f"{QUESTIONS[name]} {result.upper()}. {reason}")
    return "\n".join(lines)


def write_report(
    folder: Path | str,
    evaluation: Evaluation,
    model: Model | None = None,
    images: Any = None,
    run: Path | None = None,
) -> Path:
    """Write report.html and add the scores to metrics.json.

    `model` on `images` adds pictures. The loss curves are those of `run`, by default `folder`.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    metrics = runs.read_metrics(run or folder)
    shown: list[Picture] = []
    if losses := dict(metrics.get("losses", {})):
        steps = losses.pop("step")
        figure = plots.curves({name: {name: (steps, values)} for name, values in losses.items()})
        shown.append(Picture("losses", "Losses", "Before weighting, by training step.", figure))
    if model is not None and images is not None:
        with fixed_draws(model):
            shown += _pictures(model, as_image_set(images, model.image_shape))
    encoded = [(picture, picture.png()) for picture in shown]
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    page = templates.get_template("report.html").render(
        name=folder.resolve().name,
        evaluation=evaluation,
        questions=QUESTIONS,
        other=OTHER,
        scores=labelled_scores(evaluation),
        pictures=[(picture, base64.b64encode(png).decode()) for picture, png in encoded],
        arguments=model and json.dumps({"model": type(model).__name__} | model.arguments),
    )
    for picture, png in encoded:
        write_atomically(folder / f"{picture.name}.png", png)
    runs.write_json(folder / runs.METRICS, metrics | evaluation.as_json())
    write_atomically(folder / runs.REPORT, page.encode(errors="backslashreplace"))
    return folder / runs.REPORT


def _unlike(images: ImageSet, labels: Tensor | None, count: int, skip: int = 0) -> Tensor:
    """Return up to `count` images in [0, 1], with as many different labels as there are."""
    if labels is None:
        labels = torch.zeros(len(images), dtype=torch.long)
        skip *= count
    ranks, sizes = ranks_in_group(labels)
    by_label = labels.argsort(stable=True)
    return (
        images.images(by_label[((ranks - skip) % sizes)[by_label].argsort(stable=True)[:count]])
        / 255
    )


def _pictures(model: Model, images: ImageSet) -> list[Picture]:
    images = images.sample(2_000)
    classes = [values for values in images.factors.values() if not values.is_floating_point()]
    top = _unlike(images, classes[0] if classes else images.groups, 10)
    left = _unlike(images, images.groups, 8 if images.groups is None else 10, skip=2)
    own = model.encode(top)
    drawn = model.sample_prior(len(top))
    rows = [
        top,
        *(model.decode(*z) if isinstance(z, tuple) else model.decode(z) for z in (own, drawn)),
    ]
    caption = "Held-out images, their reconstructions, and images decoded from the prior."
    shown = [
        Picture("reconstructions", "Reconstructions and samples", caption, pictures.grid(rows))
    ]
    if isinstance(model, GroupModel):
        caption = "The instance code of the top row with the group code of the left column."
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
