"""What the trainer, and users, can ask of every model."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, is_dataclass, replace
from functools import wraps
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from groupdis import ops
from groupdis._boundary import boundary
from groupdis._progress import progress_bar
from groupdis.data import ImageSet, Preparation, Source
from groupdis.data.columns import Columns
from groupdis.data.source import require_unit_range
from groupdis.nn import Decoder, Encoder, Network

NETWORK = Network(channels=(16, 32, 64), hidden=(256,), activation="silu")

Losses = dict[str, Tensor]
Phase = Callable[[Any], Losses]

# encode and decode work through runs of about this many image values, which bounds their memory
# and is long enough for efficient products.
_RUN_VALUES = {"cpu": 3 << 18, "other": 1 << 25}


def as_network(network: Network | dict) -> Network:
    return Network(**network) if isinstance(network, dict) else network


def phase(losses: Callable[[Any, Any], Losses]) -> Callable[[Any, Any], Losses]:
    """Mark a model's method as a phase, which checks the batch that it is given."""

    @wraps(losses)
    def checked(model: Any, batch: Any) -> Losses:
        if not batch.images.is_floating_point():
            raise TypeError(f"a batch's images must be floats in [0, 1], got {batch.images.dtype}")
        require_unit_range(batch.images)
        return losses(model, batch)

    return checked


def as_tensor(name: str, values: Tensor | np.ndarray) -> Tensor:
    if isinstance(values, Tensor):
        return values
    if not isinstance(values, np.ndarray):
        raise TypeError(f"{name} must be a tensor or an array, got {type(values).__name__}")
    return torch.from_numpy(np.require(values, values.dtype.newbyteorder("="), ["C", "W"]))


class Model(nn.Module):
    """An autoencoder that knows its losses. One training step, with any optimiser, is

        model.set_progress(step / steps)
        for phase in model.phases():
            optimizer.zero_grad()
            model.total(phase(batch)).backward()
            optimizer.step()

    Before the first comes `model.begin(source)`, and after the last `model.finish(source, steps)`.
    A phase gives gradients only to the parameters that it trains. One loss is "reconstruction".
    """

    code_dims: dict[str, int]  # the codes that `encode` returns and `decode` takes
    encoder: Encoder
    decoder: Decoder
    _like: Tensor

    def __init__(self, image_shape: Sequence[int], likelihood: str, **arguments: Any) -> None:
        """`arguments` are the rest of those that would build the same model again."""
        super().__init__()
        if len(image_shape) != 3 or min(image_shape) < 1:
            raise ValueError(f"image_shape must be (channels, height, width), got {image_shape}")
        if likelihood not in ops.LIKELIHOODS:
            raise ValueError(f"likelihood must be one of {ops.LIKELIHOODS}, got {likelihood!r}")
        channels, height, width = image_shape
        self.image_shape, self.likelihood = (channels, height, width), likelihood
        self.arguments: dict[str, Any] = {
            "image_shape": self.image_shape,
            "likelihood": likelihood,
        } | {
            name: asdict(value) if is_dataclass(value) else value  # type: ignore[arg-type]
            for name, value in arguments.items()
        }
        # How the training images were read, which `begin` learns from them.
        self.preparation, self.columns = Preparation(*self.image_shape), Columns()
        self.register_buffer("_like", torch.empty(0), persistent=False)  # has our device and dtype
        self.loss_weights: dict[str, float] = {}
        # By loss name: from the run's progress, in [0, 1), to a factor on that loss's weight.
        self.schedules: dict[str, Callable[[float], float]] = {}

    @property
    def device(self) -> torch.device:
        return self._like.device

    def describe(self) -> str:
        network = self.arguments["network"]
        codes = " and ".join(f"{name} code of {size}" for name, size in self.code_dims.items())
        return (
            f"convolutions {list(network['channels'])}, layers {list(network['hidden'])}, {codes}"
        )

    def encode(self, images: Tensor) -> Any:
        raise NotImplementedError

    def decode(self, *codes: Any, **named: Any) -> Tensor:
        raise NotImplementedError

    def sample_prior(self, count: int) -> Any:
        """Draw codes, in the form that `encode` returns."""
        raise NotImplementedError

    def to_latent(self, images: Tensor) -> Tensor:
        """The core of `encode`, without checks or copies: from floats to all codes side by side."""
        return self.encoder(images, drop=False)[:, : sum(self.code_dims.values())]

    def to_images(self, latent: Tensor) -> Tensor:
        """The core of `decode`."""
        out = self.decoder(latent, drop=False)
        return out.sigmoid_() if self.likelihood == "bernoulli" else out.clamp_(0, 1)

    @boundary
    def encode_all(self, images: ImageSet, progress: bool = True) -> dict[str, Tensor]:
        """Return each code by name, on the CPU, for a set that need not fit in memory."""
        latent = torch.empty(len(images), sum(self.code_dims.values()))
        with progress_bar(progress, "encoding", len(images), "image", delay=1) as bar:
            for rows in images.slices():
                latent[rows] = self._encoded(images.images(rows))
                bar.update(len(latent[rows]))
        codes = map(Tensor.contiguous, latent.split([*self.code_dims.values()], 1))
        return dict(zip(self.code_dims, codes, strict=True))

    def phases(self) -> list[Phase]:
        raise NotImplementedError

    def finish(self, source: Source, steps: int, progress: bool = False) -> None:
        """Do whatever follows the last of `steps` steps."""

    def prune(self) -> None:
        """Drop the parts that `encode` and `decode` pass over, before an export."""

    def whole_batch(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Return the rows that all ranks hold. The trainer replaces this while it runs."""
        return tensors

    def start_quietly(self, logvar: float) -> None:
        """Begin with dark images and little noise, or the decoder learns to ignore the code."""
        self.encoder.head.bias.data[sum(self.code_dims.values()) :] = logvar
        self.decoder.start_at(-2 if self.likelihood == "bernoulli" else 0)

    def declare_losses(self, weights: dict[str, float], changes: dict[str, float] | None) -> None:
        """Weights are held in tensors, so that a schedule still acts under graph replay."""
        self.loss_weights = dict(weights)
        self._scheduled: dict[str, float] = {}  # what `set_progress` last put into them
        for name, weight in (changes or {}).items():
            self._require_loss(name)
            self.loss_weights[name] = weight
        for name, weight in self.loss_weights.items():
            self.register_buffer(f"{name}_weight", torch.tensor(float(weight)), persistent=False)

    def set_progress(self, progress: float) -> None:
        for name, schedule in self.schedules.items():
            self._require_loss(name)
            weight = self.loss_weights[name] * schedule(progress)
            if weight != self._scheduled.get(name):
                self._weight(name).fill_(weight)
                self._scheduled[name] = weight

    def weights_of(self, losses: Losses) -> list[Tensor]:
        return [self._weight(name) for name in losses]

    def total(self, losses: Losses) -> Tensor:
        """Return the weighted sum of a phase's losses."""
        return (torch.stack(list(losses.values())) * torch.stack(self.weights_of(losses))).sum()

    def begin(self, source: Source) -> None:
        """Raise if this model cannot be trained on `source`, and otherwise adapt to it."""
        if source.image_shape != self.image_shape:
            raise ValueError(
                f"the model takes images of shape {self.image_shape} "
                f"but the data has {source.image_shape}"
            )
        if (given := source.image_set) is not None and given.preparation is not None:
            self.preparation = replace(given.preparation, channels=self.image_shape[0])
            self.columns = given.columns

    def _weight(self, name: str) -> Tensor:
        return getattr(self, f"{name}_weight")

    def _require_loss(self, name: str) -> None:
        if name not in self.loss_weights:
            raise ValueError(f"no loss is called {name!r}; there are {list(self.loss_weights)}")

    def _encoded(self, images: Tensor, core: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Apply `to_latent`, or `core`, to images as users hold them."""
        images = as_tensor("images", images)
        if images.shape[1:] != self.image_shape:
            raise ValueError(
                f"images must have shape (N, {', '.join(map(str, self.image_shape))}), "
                f"got {tuple(images.shape)}"
            )
        if images.dtype is not torch.uint8 and not images.is_floating_point():
            raise TypeError(f"images must be uint8, or floats in [0, 1], got {images.dtype}")
        like = self._like

        def encode(run: Tensor) -> Tensor:
            if run.dtype is torch.uint8:
                rows = torch.arange(run.shape[0], device=like.device)
                run = ops.gather_images(run.to(like.device), rows, dtype=like.dtype)
            else:
                require_unit_range(run)
            return (core or self.to_latent)(run.to(like))

        return self._in_runs(encode, images)

    def _decoded(self, latent: Tensor) -> Tensor:
        return self._in_runs(lambda run: self.to_images(run.to(self._like)), latent)

    def _in_runs(self, function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """The result has a gradient only if `rows` asks for one."""
        if torch.is_grad_enabled() and not rows.requires_grad:
            with torch.no_grad():
                return self._in_runs(function, rows)
        values = _RUN_VALUES["cpu" if self._like.is_cpu else "other"]
        size = max(1, values // prod(self.image_shape))
        if rows.shape[0] <= size:
            return function(rows).contiguous()
        first = function(rows[:size])
        out = first.new_empty(len(rows), *first.shape[1:])
        out[:size] = first
        for start in range(size, len(rows), size):
            out[start : start + size] = function(rows[start : start + size])
        return out


def as_codes(name: str, codes: Tensor | np.ndarray, dims: int) -> Tensor:
    codes = as_tensor(name, codes)
    if codes.ndim != 2 or codes.shape[1] != dims:
        raise ValueError(f"{name} must have shape (N, {dims}), got {tuple(codes.shape)}")
    return codes
