"""Takes out of the instance code what training leaves of the group, and loses nothing.

It learns an invertible map of the instance code, steered by the group code, whose result is
N(0, I) in every group. A code that has one distribution in all groups says nothing of them.
"""

import torch
from torch import Tensor, nn

from groupdis._progress import progress_bar
from groupdis.maps.chain import CodeMap, Fitting
from groupdis.nn import MLP, Network
from groupdis.nn.optimizer import descend

_COUPLINGS, _BATCH = 12, 512
_IMAGES, _MOST_STEPS = 250_000, 15_000
FEWEST_IMAGES = 5_000  # on fewer, a flow learns them by heart
# A leak is stubborn if the instance code explains this share of a fellow's group code. It is low,
# because the critic hides from the neighbours much of what a probe can still read.
_STUBBORN, _JUDGED, _NEIGHBOURS = 0.1, 4096, 16
_BLURRED = 0.1  # the share of the group code's variance within groups from which it cannot steer


class Flow(CodeMap):
    """Affine couplings (Dinh et al. 2017). Only `fit` trains them."""

    used: Tensor
    mean: Tensor
    std: Tensor
    moved: Tensor

    def __init__(self, instance_dims: int, group_dims: int, network: Network) -> None:
        super().__init__()
        self.dims, self.network = (instance_dims, group_dims), network
        self.couplings = self._identity().requires_grad_(False)
        self.register_buffer("used", torch.ones(sum(self.dims)))  # the dimensions that vary
        self.register_buffer("mean", torch.zeros(sum(self.dims)))
        self.register_buffer("std", torch.ones(sum(self.dims)))
        # By coupling, the dimensions that it moves. It is steered by the rest.
        self.register_buffer("moved", torch.zeros(_COUPLINGS, instance_dims))

    def forward(self, latent: Tensor) -> Tensor:
        instance, steering = ((latent - self.mean) / self.std).split(self.dims, dim=1)
        return torch.cat([self._mapped(instance, steering)[0], latent[:, self.dims[0] :]], dim=1)

    def inverse(self, codes: Tensor) -> Tensor:
        instance, group = (codes * self.used).split(self.dims, dim=1)
        (mean, group_mean), (std, group_std) = self.mean.split(self.dims), self.std.split(self.dims)
        steering = (group - group_mean) / group_std
        for number in reversed(range(_COUPLINGS)):
            shift, log_scale = self._move(number, instance, steering)
            instance = (instance - shift) * (-log_scale).exp()
        return torch.cat([instance * std + mean, group], dim=1)

    def suits(self, job: Fitting) -> tuple[bool, str]:
        """Where the group decides what instances there can be, as a digit decides its strokes, no
        term keeps it out of the instance code. The flow also needs one image to tell its group code
        well, or it would stir that code's errors into the instance code.
        """
        if job.images < FEWEST_IMAGES:
            return False, f"under {FEWEST_IMAGES:,} images"
        own, fellows = job.draw(_JUDGED)
        instance, group = own[:, : self.dims[0]], fellows[:, self.dims[0] :]
        variance = group.var(0).mean()
        within = float((own[:, self.dims[0] :] - group).square().mean() / 2 / variance)
        if within > _BLURRED:
            return False, f"{within:.0%} of the group code's variance lies within groups"
        # Fellows in a batch have their codes in common, so the two parts are of different batches.
        asked = len(own) // 4
        distances = torch.cdist(instance[:asked], instance[asked:])
        guessed = group[asked:][distances.topk(_NEIGHBOURS, largest=False).indices].mean(1)
        share = float(1 - (guessed - group[:asked]).square().mean() / variance)
        why = f"the instance code explains {max(0, share):.0%} of a fellow's group code"
        return share > _STUBBORN, why

    @torch.no_grad()
    def fit(self, job: Fitting) -> str:
        """It learns from each image's instance code beside a fellow's group code."""
        own, fellows = job.draw(_IMAGES)
        latent = torch.cat([own[:, : self.dims[0]], fellows[:, self.dims[0] :]], dim=1)
        steps = max(1, min(job.steps * 3 // 4, _MOST_STEPS))
        std, mean = torch.std_mean(latent, dim=0)
        self.mean.copy_(mean)
        self.std.copy_(std.where(std > 0, 1))
        used = self.used.copy_(std > 0)[: self.dims[0]]
        signal, noise = job.signal_and_noise or (std.square(), 1)
        precision = (signal / noise)[: self.dims[0]]
        ranks = torch.rand(_COUPLINGS // 2, self.dims[0]).to(used).add(1 - used).argsort().argsort()
        first = (ranks < used.sum() / 2) * used
        self.moved.copy_(torch.stack([first, used - first], dim=1).flatten(0, 1))
        self.couplings.load_state_dict(self._identity().state_dict())
        latent = (latent - self.mean) / self.std
        weights = (precision / precision[used > 0].mean()).nan_to_num(1)
        # Many maps give N(0, I). A pull toward the one that moves codes least keeps each
        # dimension's meaning from one group to the next. It also keeps some leak, so it fades out,
        # but late, since the map then drifts.
        pulls = torch.linspace(2, -0.5, steps).clamp(min=0).to(weights)

        def loss(pull: Tensor) -> Tensor:
            rows = torch.randint(len(latent), (_BATCH,), device=latent.device)
            instance, steering = latent[rows].split(self.dims, dim=1)
            mapped, log_volume = self._mapped(instance, steering)
            cost = pull * weights * (mapped - instance).square()
            return (mapped.square() / 2 - log_volume + cost).sum() / _BATCH

        with self.learning("the instance code's flow"):
            made = descend(self, loss, steps, 3e-3, 0.01, dtype=job.dtype, plan=[pulls])
            list(progress_bar(job.progress, "evening out", steps, "step", iterable=made))
        return f"evens out {int(used.sum())} dimensions"

    def _identity(self) -> nn.ModuleList:
        made = [MLP(sum(self.dims), 2 * self.dims[0], self.network) for _ in range(_COUPLINGS)]
        for coupling in made:
            for tensor in coupling[-1].parameters():
                nn.init.zeros_(tensor)
        return nn.ModuleList(made)

    def _move(self, number: int, instance: Tensor, steering: Tensor) -> tuple[Tensor, Tensor]:
        moved = self.moved[number]
        seen = torch.cat([instance * (1 - moved), steering], dim=1)
        shift, log_scale = (
            self.couplings[number](seen, wide=True).to(instance.dtype).chunk(2, dim=1)
        )
        return shift * moved, log_scale.tanh() * moved

    def _mapped(self, instance: Tensor, steering: Tensor) -> tuple[Tensor, Tensor]:
        log_volume = torch.zeros_like(instance)
        for number in range(_COUPLINGS):
            shift, log_scale = self._move(number, instance, steering)
            instance, log_volume = instance * log_scale.exp() + shift, log_volume + log_scale
        return instance, log_volume
