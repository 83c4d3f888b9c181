"""Pushes codes toward a prior that need only be sampled."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from groupdis import ops
from groupdis.nn import MLP, Network

DISCRIMINATOR = Network(hidden=(64, 64), activation="leaky_relu", he_init=False)


class AdversarialPrior(nn.Module):
    """The game of an adversarial autoencoder (Makhzani et al. 2015), with a judge D for each code:

        discriminator = -E log D(sample of the prior) - E log(1 - D(z))
        generator     = -E log D(z)

    The first trains only the judges, and the second only what made z, so their sum can be
    descended by one optimiser. `sizes` are those of the codes that lie side by side in z.
    """

    def __init__(self, sizes: Sequence[int], network: Network = DISCRIMINATOR) -> None:
        super().__init__()
        self.sizes = tuple(sizes)
        self.judges = nn.ModuleList(MLP(size, 1, network) for size in self.sizes)

    def forward(self, z: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Return both losses from one pass. There are as many `samples` as rows of `z`."""
        both = torch.cat([samples.to(z.dtype), z])
        return ops.adversarial_losses(self._judged(both, contested=True))

    def discriminator(self, z: Tensor, samples: Tensor) -> Tensor:
        both = torch.cat([samples.to(z.dtype), z.detach()])
        return ops.discriminator_loss(*torch.cat(self._judged(both), dim=1).chunk(2))

    def generator(self, z: Tensor) -> Tensor:
        return ops.generator_loss(torch.cat(self._judged(z, drop=False, frozen=True), dim=1))

    def _judged(self, z: Tensor, **how: bool) -> list:
        codes = z.split_with_sizes(self.sizes, dim=1)
        return [judge(code, **how) for judge, code in zip(self.judges, codes, strict=True)]
