"""Take the group out of a pretrained network's features, beside linear erasure (LEACE).

TRAIN and TEST hold other groups, and a factor that should be kept. It needs: pip install ".[timm]".
"""

from dataclasses import replace
from pathlib import Path

import click
import torch
from torch import Tensor

import groupdis
from groupdis import commands
from groupdis.data import ImageSet
from groupdis.evaluation import score_codes
from groupdis.nn import Pretrained


@torch.no_grad()
def features(network: Pretrained, images: ImageSet) -> ImageSet:
    runs = torch.arange(len(images)).split(32)
    vectors = torch.cat([network(images.floats(rows)) for rows in runs])
    return replace(images, stored=vectors, preparation=None, survey=None)


def erased(train: ImageSet, vectors: Tensor) -> Tensor:
    """LEACE (Belrose et al. 2023): the least change that gives all training groups one mean."""
    known, labels = train.images().double(), torch.nn.functional.one_hot(train.require_groups())
    mean = known.mean(0)
    variances, axes = torch.linalg.eigh((known - mean).T.cov())
    spreads, axes = variances[varying := variances > 1e-9 * variances[-1]].sqrt(), axes[:, varying]
    directions, sizes, _ = torch.linalg.svd(((known - mean) @ axes / spreads).T @ labels.double())
    directions = directions[:, : int((sizes > 1e-6 * sizes[0]).sum())]
    part = (vectors - mean) @ axes / spreads @ directions @ directions.T
    return (vectors - part * spreads @ axes.T).float()


def scores(instance: Tensor, group: Tensor, train: ImageSet, test: ImageSet) -> dict[str, float]:
    found = score_codes(
        instance,
        group,
        groups=[*(train.group_labels or ()), *(test.group_labels or ())],
        factors={name: torch.cat([x, test.factors[name]]) for name, x in train.factors.items()},
        test=torch.arange(len(instance)) >= len(train),
    )
    figures = found.as_json()["scores"]
    shown = [name for name in figures if name.endswith("_from_instance")] + ["retrieval_map_group"]
    effect = found.verdicts["group_in_instance"].effect
    return {name: figures[name] for name in shown} | ({} if effect is None else {"effect": effect})


@click.command(help=__doc__)
@click.argument("train_data", metavar="TRAIN", type=commands.PATH)
@click.argument("test_data", metavar="TEST", type=commands.PATH)
@click.option("--encoder", default="timm/resnet18.a1_in1k", show_default=True)
@click.option("--steps", type=commands.POSITIVE)
@commands.plain_errors
def main(train_data: Path, test_data: Path, encoder: str, steps: int | None) -> None:
    network, images = Pretrained(encoder).eval(), groupdis.load_images(train_data)
    train = features(network, images)
    test = features(network, groupdis.load_images(test_data, like=images))
    raw = torch.cat([train.images(), test.images()])
    model = groupdis.train(train, hold_out="none", steps=steps, device="cpu")
    codes = {"raw": (raw, raw), "LEACE": (erased(train, raw), raw), "groupdis": model.encode(raw)}
    rows = {name: scores(instance, group, train, test) for name, (instance, group) in codes.items()}
    commands.table("features", rows)


if __name__ == "__main__":
    main()
