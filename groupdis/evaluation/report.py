"""One self-contained page, a notebook's view of it, and a few printed lines."""

import json
from pathlib import Path
from typing import Any

import jinja2

from groupdis import _files
from groupdis._boundary import boundary
from groupdis._files import METRICS, REPORT, PathLike, as_path
from groupdis.data import as_image_set
from groupdis.evaluation import figures, plots
from groupdis.evaluation.dependence import CONFIDENCE, TOLERANCE
from groupdis.evaluation.figures import Picture
from groupdis.evaluation.leaks import OTHER
from groupdis.evaluation.models import fixed_draws
from groupdis.evaluation.results import Evaluation
from groupdis.evaluation.verdicts import QUESTIONS
from groupdis.models import Model
from groupdis.training import results

LABELS = {
    "psnr": "reconstruction PSNR, dB",
    "psnr_pca": "the same for PCA with as many dimensions, dB",
    "swap_psnr": "swap against its true image, dB",
    "fellow_swap_psnr": "ours with a fellow's group code, dB (should be close)",
    "stranger_swap_psnr": "ours with another group's code, dB (should be lower)",
    "explained": "share of the variance that reconstructions explain",
    "explained_pca": "the same for PCA with as many dimensions",
    "fellow_swap_explained": "ours with a fellow's group code (should be close)",
    "stranger_swap_explained": "ours with another group's code (should be lower)",
    "transition_psnr": "decode(transition(encode(x), a)), dB",
    "reencoded_psnr": "decode(encode(a(x))), dB",
    **{
        key.format(code): text.format(title)
        for key, text in {
            "dimensions_in_use_{}": "dimensions in use, {}",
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


def labelled_scores(evaluation: Evaluation) -> dict[str, str]:
    """Return each score as it is shown, by its label."""
    scores = dict(evaluation.scores)
    shown = {}
    for name in [
        *(name for name in LABELS if name in scores),
        *(n for n in scores if n not in LABELS),
    ]:
        if name in scores:
            total = scores.pop(name.replace("_in_use", ""), None) if "_in_use_" in name else None
            text = f"{scores[name]:.3f}" if total is None else f"{scores[name]} of {total}"
            shown[LABELS.get(name, name.replace("_", " "))] = text
    return shown


def summary(evaluation: Evaluation) -> str:
    """Return the scores and the verdicts as lines of text."""
    rows = []
    for reading in evaluation.readings:
        for code in reading.scores:
            role = {reading.home: ", keep", OTHER[reading.home]: ", leak"}.get(code, "")
            label = f"{reading.factor} from {code} code ({reading.measure}{role})"
            rows.append((label, f"{reading.figure(code):8.3f}  chance {reading.chance:.3f}"))
    rows += [(label, f"{text:>8}") for label, text in labelled_scores(evaluation).items()]
    width = max((len(label) for label, _ in rows), default=0)
    lines = [*evaluation.notes, *(f"  {label:<{width}}  {value}" for label, value in rows)]
    for name, verdict in evaluation.verdicts.items():
        lines.append(f"{QUESTIONS[name]} {verdict.result.upper()}. {verdict.reason}")
        if verdict.advice:
            lines.append(f"  What to try: {verdict.advice}")
    return "\n".join(lines)


def _rendered(template: str, evaluation: Evaluation, leaks: dict[str, Picture], **more: Any) -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    templates.filters["percent"] = "{:.1%}".format
    return templates.get_template(template).render(
        evaluation=evaluation,
        leak_pictures=leaks,
        questions=QUESTIONS,
        other=OTHER,
        tolerance=f"{TOLERANCE:.0%}",
        confidence=f"{CONFIDENCE:.0%}",
        scores=labelled_scores(evaluation),
        **more,
    )


@boundary
def notebook_html(evaluation: Evaluation) -> str:
    """Return the verdicts and tables of the report, as part of a page."""
    return _rendered("findings.html", evaluation, figures.of_leaks(evaluation))


@boundary
def write_report(
    folder: PathLike,
    evaluation: Evaluation,
    model: Model | None = None,
    images: Any = None,
    run: PathLike | None = None,
    overwrite: bool = False,
) -> Path:
    """Write report.html and add the scores to metrics.json, in place of any earlier report.

    `model` on `images` adds pictures. The loss curves are those of `run`, by default `folder`.
    Only with `overwrite` is a file replaced that groupdis did not write.
    """
    folder = as_path(folder)
    metrics = results.read_metrics(as_path(run or folder))
    shown: list[Picture] = []
    if losses := dict(metrics.get("losses", {})):
        steps = losses.pop("step")
        figure = plots.curves({name: {name: (steps, values)} for name, values in losses.items()})
        shown.append(Picture("losses", "Losses", "Before weighting, by training step.", figure))
    if model is not None and images is not None:
        with fixed_draws(model):
            shown += figures.of_model(model, as_image_set(images, model), evaluation.pca)
    leaks = figures.of_leaks(evaluation)
    page = _rendered(
        "report.html",
        evaluation,
        leaks,
        name=folder.resolve().name,
        pictures=shown,
        choices=model and model.choices,
        weights=model and ", ".join(f"{name} {w:.3g}" for name, w in model.loss_weights.items()),
        arguments=model and json.dumps({"model": type(model).__name__} | model.arguments),
    )
    contents = {folder / f"{shot.name}.png": shot.png for shot in [*leaks.values(), *shown]}
    contents[folder / METRICS] = _files.signed_json(metrics | evaluation.as_json())
    contents[folder / REPORT] = page.encode(errors="backslashreplace")
    with _files.locked(folder):
        earlier = set(filter(_files.is_ours, results.report_files(folder)))
        _files.write_files(contents, overwrite)
        for path in earlier - contents.keys():
            path.unlink()
    return folder / REPORT
