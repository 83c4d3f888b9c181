"""What the adversarial autoencoders share: a prior, and a posterior that may have no noise."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from groupdis import losses
from groupdis.data import GroupBatch
from groupdis.models.base import as_network
from groupdis.models.grouped import Codes, GroupModel
from groupdis.nn import Network
from groupdis.nn.priors import Prior


class AdversarialModel(GroupModel):
    """With `stochastic` the posterior is sampled in training, and otherwise taken at its mean.

    `regularize` says whether the adversary sees the group code "before" or "after" pooling.
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        dims: tuple[int, int],
        arguments: dict[str, Any],
        discriminator: Network | dict,
        stochastic: bool,
        regularize: str,
        prior: Prior,
        **parts: Any,
    ) -> None:
        if regularize not in ("before", "after"):
            raise ValueError(f"regularize must be 'before' or 'after', got {regularize!r}")
        arguments = arguments | {
            "discriminator": as_network(discriminator),
            "prior": prior.describe(),
        }
        arguments |= {"stochastic": stochastic, "regularize": regularize}
        super().__init__(image_shape, *dims, arguments, 2 if stochastic else 1, **parts)
        self.stochastic, self.regularize, self.prior = stochastic, regularize, prior
        self.reconstruction = losses.ReconstructionLoss(self.likelihood)

    def sample_prior(self, count: int) -> Codes:
        return self._split(self.prior(count))

    def _posterior(self, batch: GroupBatch, drop: bool = True) -> tuple[Tensor, Tensor, Any]:
        """Return the mean, the log-variance, and the noise to use in place of random noise."""
        head = self.head(batch, drop)
        if not self.stochastic:
            return head, torch.zeros_like(head), torch.zeros_like(head)
        mu, log_sigma = head.chunk(2, dim=1)
        return mu, log_sigma + log_sigma, None
