"""Any nn.Module as a model's encoder or decoder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from groupdis.nn.layers import Dense
from groupdis.nn.networks import MLP, Network, Shape
from groupdis.nn.pretrained import Pretrained
from groupdis.reference import accumulation_dtype

Given = nn.Module | str | dict | None  # a module, a timm model's name, or what `describe` gave


def is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def as_module(role: str, given: Given) -> nn.Module | None:
    if isinstance(given, str) and role == "encoder":
        return Pretrained(given)
    if isinstance(given, dict) and "timm" in given:  # its weights are about to be loaded
        return Pretrained(given["timm"], given["frozen"], download=False)
    if isinstance(given, dict):
        raise ValueError(
            f"the model was trained with an {role} of your own, a {given['own']}. A run holds "
            f"weights but no code, so open it in Python: groupdis.load(run, {role}=module)."
        )
    if given is not None and not isinstance(given, nn.Module):
        raise TypeError(f"{role} must be an nn.Module, got {type(given).__name__}")
    return given


def describe(module: nn.Module | None) -> dict[str, Any] | None:
    """Return what a run records of a module beside its weights."""
    if isinstance(module, Pretrained):
        return {"timm": module.name, "frozen": is_frozen(module)}
    return None if module is None else {"own": type(module).__name__}


class Own(nn.Module):
    """Runs a user's module. Its weights stay as they are, and a lower `precision` is autocast."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        for name, value in module.state_dict().items():
            if not isinstance(value, Tensor):
                raise TypeError(f"a run holds only tensors, but {name} is a {type(value).__name__}")
        self.module, self.precision = module, torch.float32

    @property
    def frozen(self) -> bool:
        return is_frozen(self.module)

    def run(self, x: Tensor, drop: bool) -> Tensor:
        """Without `drop`, all of the module is in eval mode. Its frozen parts always are."""
        tensors = chain(self.module.parameters(), self.module.buffers())
        like = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
        like = like if like is not None else x.new_empty(0, dtype=accumulation_dtype(x))
        x = x.to(like, copy=True)  # the module may work in place
        with ExitStack() as stack:
            stack.enter_context(_at_rest(self.module, wholly=not drop or self.frozen))
            if self.precision is not torch.float32 and not x.is_meta:
                stack.enter_context(torch.autocast(x.device.type, self.precision, True, False))
            out = self.module(x)
        if not isinstance(out, Tensor):
            name = type(self.module).__name__
            raise TypeError(f"{name} must return one tensor, got {type(out).__name__}")
        return out.float() if out.itemsize == 2 else out

    def _tried(self, role: str, *shape: int) -> Tensor:
        try:
            with torch.no_grad():
                return self.run(torch.zeros(2, *shape), drop=False)
        except RuntimeError as error:
            raise ValueError(
                f"the {role} cannot take inputs of shape (N, {', '.join(map(str, shape))}): {error}"
            ) from error


@contextmanager
def _at_rest(module: nn.Module, wholly: bool) -> Iterator[None]:
    """Put a module, or those of its parts whose weights are all frozen, in eval mode."""
    roots = [module] if wholly else filter(_has_only_frozen_weights, module.modules())
    resting = [part for root in roots for part in root.modules() if part.training]
    for part in resting:
        part.training = False
    try:
        yield
    finally:
        for part in resting:
            part.training = True


def _has_only_frozen_weights(module: nn.Module) -> bool:
    return is_frozen(module) and next(module.parameters(), None) is not None


class OwnEncoder(Own):
    """`module` gives features (N, F), and the hidden layers of `network` lead on to `outputs`."""

    most_rows = 64  # that are encoded at once, since we cannot know what a row costs

    def __init__(self, module: nn.Module, image: Shape, outputs: int, network: Network) -> None:
        super().__init__(module)
        features = self._tried("encoder", *image)
        if features.ndim < 2 or len(features) != 2 or not features.numel():
            raise ValueError(f"the encoder must give features (2, F), got {tuple(features.shape)}")
        self.width = features[0].numel()
        self.mlp = MLP(self.width, outputs, replace(network, channels=()))

    @property
    def head(self) -> Dense:
        return self.mlp[-1]  # type: ignore[return-value]

    def laid_out(self, images: Tensor) -> Tensor:
        return images

    def features(self, images: Tensor, drop: bool = False) -> Tensor:
        return self.run(images, drop).flatten(1)

    def forward(self, images: Tensor, drop: bool = True, features: Tensor | None = None) -> Tensor:
        """`features` are those of the images, if they are known. They hold while it is frozen."""
        if features is None or not self.frozen:
            features = self.features(images, drop)
        return self.mlp(features, drop, wide=True)


class OwnDecoder(Own):
    def __init__(self, module: nn.Module, inputs: int, image: Shape) -> None:
        super().__init__(module)
        if (shape := self._tried("decoder", inputs).shape[1:]) != image:
            raise ValueError(
                f"the decoder must give logits of the images' shape {image}, got {tuple(shape)}"
            )

    def start_at(self, logit: float) -> None:
        """Its weights are the user's to set."""

    def forward(self, z: Tensor, drop: bool = True) -> Tensor:
        return self.run(z, drop)
