"""What the trainer, and users, can ask of every model."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, is_dataclass, replace
from functools import wraps
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from groupdis import ops
from groupdis._boundary import boundary, plain_arguments, without_tf32
from groupdis._progress import progress_bar
from groupdis.data import ImageSet, Preparation, Source
from groupdis.data.columns import Columns
from groupdis.data.source import Batch, require_unit_range
from groupdis.maps import CodeMaps
from groupdis.models.objective import Losses, Objective
from groupdis.nn import Decoder, Encoder, Network, own
from groupdis.nn.fitted import Fitted
from groupdis.nn.scaler import Scaler

NETWORK = Network(channels=(16, 32, 64), hidden=(256,), activation="silu")
# The squared errors of a vector's standardised values are summed as if there were this many, so
# that they weigh the same against the other terms whatever its length.
VECTOR_VALUES = 512

Phase = Callable[[Any], Losses]

# encode and decode work through runs of about this many image values, which bounds their memory
# and is long enough for efficient products.
_RUN_VALUES = {"cpu": 3 << 19, "other": 1 << 25}
_MOST_SCALED_VALUES = 1 << 25  # that a scaler is fitted on


def as_network(network: Network | dict) -> Network:
    return Network(**network) if isinstance(network, dict) else network


def phase(losses: Callable[[Any, Any], Losses]) -> Callable[[Any, Any], Losses]:
    """Mark a model's method as a phase. Its batch is checked, and made ready for the networks."""

    @wraps(losses)
    def checked(model: "Model", batch: Batch) -> Losses:
        return losses(model, model.ready(batch))

    return checked


def as_tensor(name: str, values: Tensor | np.ndarray) -> Tensor:
    if isinstance(values, Tensor):
        return values
    if not isinstance(values, np.ndarray):
        raise TypeError(f"{name} must be a tensor or an array, got {type(values).__name__}")
    return torch.from_numpy(np.require(values, values.dtype.newbyteorder("="), ["C", "W"]))


def as_codes(name: str, codes: Tensor | np.ndarray, dims: int) -> Tensor:
    codes = as_tensor(name, codes)
    if codes.ndim != 2 or codes.shape[1] != dims:
        raise ValueError(f"{name} must have shape (N, {dims}), got {tuple(codes.shape)}")
    return codes


class Model(Objective):
    """An autoencoder that knows its losses. One training step, with any optimiser, is

        model.set_progress(step / steps)
        for phase in model.phases():
            optimizer.zero_grad()
            model.total(phase(batch)).backward()
            optimizer.step()

    Before the first comes `model.begin(source)`, and after the last `model.finish(source, steps)`.
    A phase gives gradients only to the parameters that it trains. One loss is "reconstruction".
    """

    encoder: Encoder | own.OwnEncoder
    decoder: Decoder | own.OwnDecoder
    _like: Tensor
    changes_images = False  # its phases encode other images than the batch's own

    @plain_arguments
    def __init__(
        self,
        image_shape: Sequence[int],
        code_dims: dict[str, int],
        arguments: dict[str, Any],
        outputs: int = 2,
        *,
        network: Network | dict | None = None,
        likelihood: str | None = None,
        encoder: own.Given = None,
        decoder: own.Given = None,
        loss_weights: dict[str, float] | None = None,
    ) -> None:
        """`image_shape` is (C, H, W), or (D,) for vectors. The keywords are open to every model.

        The encoder gives `outputs` values for each dimension of the codes, the means first.
        `arguments` are the subclass's own, which would build the same model again.
        """
        super().__init__(loss_weights)
        self.image_shape, self.code_dims = tuple(map(int, image_shape)), code_dims
        if len(self.image_shape) not in (1, 3) or min(self.image_shape) < 1:
            raise ValueError(
                f"image_shape must be (channels, height, width) or (dims,), got {image_shape}"
            )
        if min(code_dims.values()) < 1:
            raise ValueError(f"each code needs at least 1 dimension, got {code_dims}")
        likelihoods = ("gaussian",) if self.takes_vectors else ("bernoulli", "gaussian")
        self.likelihood = likelihood or likelihoods[0]
        if self.likelihood not in likelihoods:
            raise ValueError(f"likelihood must be one of {likelihoods}, got {likelihood!r}")
        if network is None:
            network = replace(NETWORK, channels=()) if self.takes_vectors else NETWORK
        network, shape, latent = as_network(network), self.image_shape, sum(code_dims.values())
        encoder, decoder = own.as_module("encoder", encoder), own.as_module("decoder", decoder)
        self.encoder = (
            Encoder(shape, outputs * latent, network)
            if encoder is None
            else own.OwnEncoder(encoder, shape, outputs * latent, network)
        )
        self.decoder = (
            Decoder(latent, shape, network)
            if decoder is None
            else own.OwnDecoder(decoder, latent, shape)
        )
        self.scaler = Scaler(*shape) if self.takes_vectors else None
        self.maps = CodeMaps()
        self.register_buffer("_like", torch.empty(0), persistent=False)  # has our device and dtype
        arguments = {"image_shape": shape, "likelihood": self.likelihood, **arguments}
        arguments |= {"network": network, "loss_weights": loss_weights}
        self.arguments: dict[str, Any] = {
            name: asdict(value) if is_dataclass(value) else value  # type: ignore[arg-type]
            for name, value in arguments.items()
        } | {"encoder": own.describe(encoder), "decoder": own.describe(decoder)}
        # How the training images were read, which `begin` learns from them.
        self.preparation = None if self.takes_vectors else Preparation.of_shape(shape)
        self.columns = Columns()
        self.seen = torch.empty(0, dtype=torch.long)  # checksums of the images it was trained on
        # What was decided for its training, by setting: the value, and why.
        self.choices: dict[str, tuple[str, str]] = {}

    @property
    def device(self) -> torch.device:
        return self._like.device

    @property
    def takes_vectors(self) -> bool:
        return len(self.image_shape) == 1

    def describe(self) -> str:
        network = self.arguments["network"]
        parts = [
            f"{role} {given.get('timm') or given['own']}{' (frozen)' * part.frozen}"
            for role, part in [("encoder", self.encoder), ("decoder", self.decoder)]
            if isinstance(part, own.Own) and (given := self.arguments[role])
        ]
        parts += [f"convolutions {list(network['channels'])}, layers {list(network['hidden'])}"]
        codes = " and ".join(f"{name} code of {size}" for name, size in self.code_dims.items())
        return ", ".join([*parts, codes])

    def forward(self, images: Tensor) -> Any:
        """Return what `encode` does, with gradients to the parameters, and in the model's mode."""
        return self._split(self.to_latent(self._floats(self._checked(images)), self.training))

    def encode(self, images: Tensor) -> Any:
        """Return the posterior means of images (N, C, H, W), uint8 or in [0, 1], each alone."""
        return self._split(self._encoded(images))

    def decode(self, *codes: Any, **named: Any) -> Tensor:
        raise NotImplementedError

    def sample_prior(self, count: int) -> Any:
        """Draw codes, in the form that `encode` returns."""
        return self._split(torch.randn(count, sum(self.code_dims.values()), device=self.device))

    def to_latent(self, images: Tensor, drop: bool = False) -> Tensor:
        """The core of `encode`, without checks or copies: from floats to all codes side by side."""
        return self.maps(self._outputs(images, drop)[:, : sum(self.code_dims.values())])

    def to_images(self, latent: Tensor) -> Tensor:
        """The core of `decode`."""
        out = self.decoder(self.maps.inverse(latent), drop=False)
        if self.scaler:
            return self.scaler.inverse(out)
        if isinstance(self.decoder, own.Own):  # it may have returned a tensor that it keeps
            out = out.clone()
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

    def features(self, images: Tensor) -> Tensor:
        """Return what an encoder of one's own makes of images, before our head."""
        encoder = self.encoder
        if not isinstance(encoder, own.OwnEncoder):
            raise ValueError("only an encoder of one's own, or a pretrained one, has features")
        scaler = self.scaler or nn.Identity()
        return self._encoded(images, lambda run: encoder.features(scaler(run)))

    def phases(self) -> list[Phase]:
        raise NotImplementedError

    def ready(self, batch: Batch) -> Any:
        """Return the batch with its images checked, as the networks take and give them."""
        images = self._checked(batch.images)
        if not images.is_floating_point():
            raise TypeError(f"a batch's images must be floats in [0, 1], got {images.dtype}")
        if self.scaler:
            return type(batch)(self.scaler(images), *batch[1:])
        require_unit_range(images)
        return type(batch)(self.encoder.laid_out(images), *batch[1:])

    def head(self, batch: Any, drop: bool = True) -> Tensor:
        """Return the encoder's outputs for a batch that is ready."""
        if getattr(batch, "features", None) is None:
            return self.encoder(batch.images, drop)
        return self.encoder(batch.images, drop, batch.features)

    def begin(self, source: Source) -> None:
        """Raise if this model cannot be trained on `source`, and otherwise adapt to it."""
        if source.image_shape != self.image_shape:
            raise ValueError(
                f"the model takes images of shape {self.image_shape} "
                f"but the data has {source.image_shape}"
            )
        self.discard_fits()
        if (given := source.image_set) is not None:
            self.columns = given.columns
            if given.preparation is not None:
                self.preparation = replace(given.preparation, channels=self.image_shape[0])
        if self.scaler and not self.scaler.fitted:
            every = 1 + len(source) * self.image_shape[0] // _MOST_SCALED_VALUES
            self.scaler.fit(source.images[source.stored_rows[::every]])

    def finish(
        self, source: Source, steps: int, progress: bool = False, dtype: torch.dtype = torch.float32
    ) -> None:
        """Do whatever follows the last of `steps` steps, in the precision `dtype`."""

    def discard_fits(self) -> None:
        """Stop using what `finish` has fitted, which belongs to the weights as they were."""
        for part in self.modules():
            if isinstance(part, Fitted):
                part.use(False)

    def start_quietly(self, logvar: float) -> None:
        """Begin with dark images and little noise, or the decoder learns to ignore the code."""
        self.encoder.head.bias.data[sum(self.code_dims.values()) :] = logvar
        self.decoder.start_at(-2 if self.likelihood == "bernoulli" else 0)

    def declare_losses(self, **weights: Any) -> None:
        if self.takes_vectors:
            weights["reconstruction"] *= VECTOR_VALUES / self.image_shape[0]
        super().declare_losses(**weights)

    def _outputs(self, images: Tensor, drop: bool = False) -> Tensor:
        return self.encoder(self.scaler(images) if self.scaler else images, drop)

    def _split(self, latent: Tensor) -> Any:
        """Return all codes, which lie side by side, as `encode` does."""
        return latent.contiguous()

    def _checked(self, images: Tensor) -> Tensor:
        images = as_tensor("images", images)
        if images.shape[1:] != self.image_shape:
            raise ValueError(
                f"{'vectors' if self.takes_vectors else 'images'} must have shape "
                f"(N, {', '.join(map(str, self.image_shape))}), got {tuple(images.shape)}"
            )
        if not (images.is_floating_point() or (images.dtype is torch.uint8 and not self.scaler)):
            wanted = "vectors must be floats" if self.scaler else "images must be uint8, or floats"
            raise TypeError(f"{wanted}{'' if self.scaler else ' in [0, 1]'}, got {images.dtype}")
        return images

    def _floats(self, images: Tensor) -> Tensor:
        like = self._like
        if images.dtype is torch.uint8:
            rows = torch.arange(images.shape[0], device=like.device)
            return ops.gather_images(images.to(like.device), rows, dtype=like.dtype)
        if not self.scaler:
            require_unit_range(images)
        elif not images.isfinite().all():
            raise ValueError("some vectors hold NaN or an infinity")
        return images.to(like)

    def _encoded(self, images: Tensor, core: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Apply `to_latent`, or `core`, to images as users hold them."""
        most = getattr(self.encoder, "most_rows", None)
        return self._in_runs(
            lambda run: (core or self.to_latent)(self._floats(run)), self._checked(images), most
        )

    def _decoded(self, latent: Tensor) -> Tensor:
        return self._in_runs(lambda run: self.to_images(run.to(self._like)), latent)

    def _in_runs(
        self, function: Callable[[Tensor], Tensor], rows: Tensor, most: int | None = None
    ) -> Tensor:
        """The result has a gradient only if `rows` asks for one."""
        if torch.is_grad_enabled() and not rows.requires_grad:
            with torch.no_grad():
                return self._in_runs(function, rows, most)
        values = _RUN_VALUES["cpu" if self._like.is_cpu else "other"]
        size = max(1, values // prod(self.image_shape))
        size = min(size, most or size)
        with nullcontext() if self._like.is_cpu or is_compiling() else without_tf32():
            if rows.shape[0] <= size:
                return function(rows).contiguous()
            first = function(rows[:size])
            out = first.new_empty(len(rows), *first.shape[1:])
            out[:size] = first
            for start in range(size, len(rows), size):
                out[start : start + size] = function(rows[start : start + size])
        return out
