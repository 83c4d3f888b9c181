"""Train the default recipe on FOLDER, which has a subfolder of photos per person.

The last fifth of the people are kept for testing. Files named as in Extended Yale B or CMU Face
Images are also scored on what their names tell. Training sees nothing but photos and folders.
"""

import re
from dataclasses import replace
from pathlib import Path

import click
import torch
import torch.nn.functional as F
from sklearn.decomposition import PCA
from torch import Tensor
from torchvision.transforms.functional import gaussian_blur

import groupdis
from groupdis import commands, recipes
from groupdis.data import ImageSet
from groupdis.data.factors import as_factor
from groupdis.models import GroupModel
from groupdis.pictures import psnr

NAMINGS = [
    r"A(?P<azimuth>[+-]\d{3})E(?P<elevation>[+-]\d\d)",
    r"_(?P<pose>left|right|straight|up)_(?P<expression>[a-z]+)_(?P<eyes>open|sunglasses)",
]


def with_factors(images: ImageSet) -> ImageSet:
    images = replace(images, group_title="person")
    for naming in map(re.compile, NAMINGS):
        found = [naming.search(path) for path in images.paths]
        if any(found):
            columns = {name: [m[name] if m else "" for m in found] for name in naming.groupindex}
            for name in columns.keys() & {"azimuth", "elevation"}:  # numbers, however few
                columns[name] = [float(text or "nan") for text in columns[name]]
            return replace(images, factors={n: as_factor(n, v) for n, v in columns.items()})
    return images


def relighting(model: GroupModel, train: ImageSet, test: ImageSet) -> dict[str, float]:
    """Identify and relight the test people, each from one photo that is lit from the front."""
    known, photos = train.images() / 255, test.images() / 255
    known_lights, lights = (
        torch.cat([part.factors["azimuth"], part.factors["elevation"]], 1) for part in (train, test)
    )
    people, in_gallery = test.require_groups(), (lights == 0).all(1)
    if in_gallery.sum() < 2:
        return {}
    group = model.encode_all(test, progress=False)["group"]

    def error(features: Tensor) -> float:
        features = features.flatten(1)
        nearest = torch.cdist(features[~in_gallery], features[in_gallery]).argmin(1)
        return (people[in_gallery][nearest] != people[~in_gallery]).float().mean().item()

    pca = PCA(min(50, len(known)), random_state=0).fit(known.flatten(1).numpy())
    logs = (photos + 1 / 255).log()
    detail = logs - gaussian_blur(logs, [7, 7])
    scores = {
        "identification_error": error(group),
        "identification_error_by_pixels": error(photos),
        "identification_error_by_PCA_less_3": error(
            torch.tensor(pca.transform(photos.flatten(1).numpy())[:, 3:])
        ),
        "identification_error_by_log_high-pass": error(F.normalize(detail.flatten(1))),
    }

    galleries = dict(zip(people[in_gallery].tolist(), photos[in_gallery], strict=True))
    relit, average, right = [], [], []
    for light in lights[~in_gallery].unique(dim=0):
        rows = ((lights == light).all(1) & torch.isin(people, people[in_gallery])).nonzero()[:, 0]
        alike = known[(known_lights == light).all(1)]
        if len(rows) > 1 and len(alike):
            # The light comes from the photo of another test person.
            persons = torch.stack([galleries[person] for person in people[rows].tolist()])
            made, true = model.swap(photos[rows.roll(1)], persons).cpu(), photos[rows]
            relit.append((made, true))
            average.append((alike.mean(0).expand_as(true), true))
            nearest = torch.cdist(made.flatten(1), true.flatten(1)).argmin(1)
            right.append(nearest == torch.arange(len(rows)))
    if relit:
        scores["relit_PSNR"], scores["mean_training_face_PSNR"] = psnr(relit), psnr(average)
        scores["relit_nearest_the_right_person"] = torch.cat(right).float().mean().item()
    return scores


@click.command(help=__doc__)
@click.argument("folder", type=commands.PATH)
@commands.training_command("faces")
def main(job: commands.Job, folder: Path) -> None:
    images = with_factors(groupdis.load_images(folder))
    people, count = images.require_groups(), len(images.group_names)
    if count < 4:
        raise ValueError(
            f"two people are needed to train and two to test, but {folder} has {count}"
        )
    tested = people >= count - max(2, round(count / 5))
    train, test = images.subset(~tested), images.subset(tested)
    commands.say(f"Read {images.describe()}. Held out: {test.describe(briefly=True)}.")
    trainer = recipes.grouped(train, **job.settings)
    if job.fit(trainer, test):
        found = groupdis.evaluate(trainer.model, train, test)
        if "azimuth" in images.factors:
            found.scores |= relighting(trainer.model, train, test)
        commands.report(job.out, found, trainer.model, test)


if __name__ == "__main__":
    main()
