"""The fused ops in a model and a loop of one's own: a small VAE on digits grouped by class."""

import click
import torch
from torch import Tensor, nn

from groupdis import data, ops


class PooledVAE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 2 * 20))
        self.decoder = nn.Sequential(nn.Linear(20, 256), nn.ReLU(), nn.Linear(256, 784))

    def forward(self, pixels: Tensor, groups: Tensor) -> Tensor:
        mu, logvar = self.encoder(pixels).chunk(2, dim=1)
        # Sample, and replace the last 8 columns by their mean over each group.
        z, kl = ops.sample_pool(mu, logvar, groups, group_dims=8, num_groups=10)
        return ops.reconstruction_loss(self.decoder(z), pixels) + kl.mean()


@click.command(help=__doc__)
@click.option("--steps", default=1000)
def main(steps: int) -> None:
    (images, labels), _ = data.load_mnist()
    model = PooledVAE()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(steps):
        rows = torch.randint(len(images), (128,))
        loss = model(ops.gather_images(images, rows).flatten(1), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0 or step == steps - 1:
            print(f"step {step}: loss {loss.item():.1f}")


if __name__ == "__main__":
    main()
