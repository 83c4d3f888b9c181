"""Logs a run to TensorBoard as it trains: its losses, and scores and pictures of held-out data."""

from typing import Any

import numpy as np

from groupdis import pictures
from groupdis._files import PathLike, as_path
from groupdis.data import ImageSet
from groupdis.evaluation import figures
from groupdis.evaluation.codes import group_scores
from groupdis.evaluation.models import picture_scores
from groupdis.models import GroupModel
from groupdis.training import Trainer

_LOOKS, _MOST_IMAGES = 10, 256  # in a run, and at each


class Board:
    """An `on_log` for `Trainer.fit`. Use it in a `with` block, which writes the last of the log.

    Without `images` it logs only the losses. The codes' maps are fitted after the last step, so
    the scores are of the codes before them.
    """

    def __init__(self, folder: PathLike, trainer: Trainer, images: ImageSet | None = None) -> None:
        self.folder, self.trainer = as_path(folder), trainer
        self.images = images.sample(_MOST_IMAGES) if images else None
        self.writer: Any = None
        self._looks = 0

    def __enter__(self) -> "Board":
        return self

    def __exit__(self, *error: object) -> None:
        if self.writer:
            self.writer.close()

    def __call__(self, step: int, losses: dict[str, float]) -> None:
        if self.writer is None:  # only now is the folder known to be ours
            from torch.utils.tensorboard import SummaryWriter

            self.writer = SummaryWriter(self.folder, purge_step=step)
        for name, value in losses.items():
            self.writer.add_scalar(name, value, step)
        due = step * _LOOKS // self.trainer.settings.steps
        if self.images and due > self._looks:
            self._looks = due
            self._look(step, self.images)

    def _look(self, step: int, images: ImageSet) -> None:
        model = self.trainer.model
        codes = model.encode_all(images, progress=False)
        scores = picture_scores(model, images, codes)
        if images.groups is not None:
            scores |= group_scores(codes, images.groups)
        for name, value in scores.items():
            self.writer.add_scalar(f"validation/{name}", value, step)
        if model.takes_vectors:
            return
        top, left = figures.examples(images)
        shown = {"reconstructions": pictures.grid([top, figures.reconstructed(model, top)])}
        if isinstance(model, GroupModel):
            shown["swaps"] = pictures.swap_grid(model, top, left)
        for name, picture in shown.items():
            self.writer.add_image(f"validation/{name}", np.array(picture), step, dataformats="HWC")
