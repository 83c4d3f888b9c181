"""A GroupAAE trained by Lightning. It needs: pip install ".[lightning]"."""

from collections.abc import Iterator
from itertools import count

import click
import lightning
import torch

from groupdis import GroupAAE, data


class Grouped(lightning.LightningModule):
    def __init__(self, model: GroupAAE, source: data.Source) -> None:
        super().__init__()
        self.model, self.source = model, source
        self.automatic_optimization = False  # a step may have several phases

    def train_dataloader(self) -> Iterator[data.source.Batch]:
        """Each rank builds whole groups of its own. The model's losses then see all of them."""
        feed = data.Feed(self.source, share=(self.global_rank, self.trainer.world_size))
        # The feed reuses its batch, which Lightning may read ahead of the step.
        return (feed.load(step)._replace(images=feed.batch.images.clone()) for step in count())

    def on_train_start(self) -> None:
        self.model.begin(self.source)

    def training_step(self, batch: data.GroupBatch, step: int) -> None:
        optimizer = self.optimizers()
        assert isinstance(optimizer, torch.optim.Optimizer)
        self.model.set_progress(step / self.trainer.num_training_batches)
        for phase in self.model.phases():
            losses = phase(batch)
            optimizer.zero_grad()
            self.manual_backward(self.model.total(losses))
            optimizer.step()
            self.log_dict(losses)

    def on_train_end(self) -> None:
        self.model.finish(self.source, int(self.trainer.num_training_batches))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 2e-3, (0.9, 0.99))


@click.command(help=__doc__)
@click.option("--steps", default=2000)
@click.option("--devices", default=1, help="More than one trains under DDP.")
def main(steps: int, devices: int) -> None:
    train, _ = data.load_mnist()
    source = data.ColoredImages(train.images, groups_per_batch=16, members=4).shared_by(devices)
    trainer = lightning.Trainer(
        max_epochs=1,
        limit_train_batches=steps,
        devices=devices,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Grouped(GroupAAE(source.image_shape), source))
    if trainer.is_global_zero:
        print(f"step {steps}: reconstruction {trainer.callback_metrics['reconstruction']:.1f}")


if __name__ == "__main__":
    main()
