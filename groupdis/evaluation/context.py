"""Scores and pictures of a context VAE, and of the models it is compared with."""

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from groupdis import ops
from groupdis.data import Digits, affine_maps
from groupdis.data.actions import Action
from groupdis.evaluation.probes import Labelled, linear_probe
from groupdis.models import ContextVAE
from groupdis.models.vae import SingleCode
from groupdis.pictures import grid, psnr

_RUN = 2000  # images transformed at a time


def score_code(model: SingleCode, train: Digits, test: Digits) -> dict[str, float]:
    train_codes, test_codes = (
        Labelled(model.encode(images), labels) for images, labels in (train, test)
    )
    pairs = zip(test_codes.codes.split(_RUN), test.images.split(_RUN), strict=True)
    return {
        "linear_probe": linear_probe(train_codes, test_codes),
        "psnr": psnr((model.decode(z), images / 255) for z, images in pairs),
        "orbit_turn": turn_per_step(orbits(model, test.images[:100])),
    }


def _actions(model: ContextVAE) -> list[Action]:
    if named := [action for action in model.actions if isinstance(action, str)]:
        raise ValueError(f"the actions {named} are only names, so their true results are unknown")
    return [action for action in model.actions if callable(action)]


def score_transitions(model: ContextVAE, images: Tensor) -> dict[str, float]:
    """Score decode(transition(encode(x), a)) and decode(encode(a(x))) against a(x), for every a."""
    runs = [(run, model.encode(run)) for run in images.split(_RUN)]

    def quality(predicted: bool) -> float:
        return psnr(
            (model.decode(model.transition(z, number) if predicted else model.encode(true)), true)
            for number, action in enumerate(_actions(model))
            for run, z in runs
            for true in [action(run / 255)]
        )

    return {"transition_psnr": quality(True), "reencoded_psnr": quality(False)}


def transition_grid(model: ContextVAE, images: Tensor) -> Image.Image:
    """Two rows per image: itself and each true action on it, above the decoded transitions."""
    actions, rows = _actions(model), []
    for image in images.split(1):
        z = model.encode(image)
        moved = model.transition(z.expand(len(actions), -1), torch.arange(len(actions)))
        rows.append(torch.cat([image, *(action(image) for action in actions)]))
        rows.append(model.decode(torch.cat([z, moved])))
    return grid(rows)


def orbits(model: SingleCode, images: Tensor, degrees: int = 3) -> Tensor:
    """Return the codes (N, steps, latent) of uint8 images as they turn through a full circle."""
    maps = affine_maps(torch.arange(0, 360, degrees)).to(images.device)
    index = torch.arange(len(images), device=images.device).repeat_interleave(len(maps))
    turned = ops.gather_images(images, index, maps.repeat(len(images), 1, 1))
    return model.encode(turned).unflatten(0, (len(images), len(maps))).cpu()


def turn_per_step(paths: Tensor) -> float:
    """Return the mean angle, in degrees, between successive steps of closed paths (N, steps, D).

    A circle in steps of 3 degrees scores 3, the least that a closed path can; noise scores 120.
    """
    steps = paths.roll(-1, 1) - paths
    cosines = F.cosine_similarity(steps, steps.roll(-1, 1), dim=2)
    return cosines.clamp(-1, 1).acos().rad2deg().mean().item()
