"""A pretrained model of timm's as an encoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Pretrained(nn.Module):
    """From grey or RGB images of any size in [0, 1] to the pooled features of the model `name`.

    The images are stretched to the size that it was trained on, and normalised as they were then.
    """

    # Of the learning rate, if it is not frozen. The whole rate would erase what it knows.
    pace = 0.03
    mean: Tensor
    std: Tensor

    def __init__(self, name: str, frozen: bool = True, download: bool = True) -> None:
        super().__init__()
        try:
            import timm
        except ImportError:
            raise ImportError(f"the encoder {name} needs timm: pip install timm") from None
        self.name = name.removeprefix("timm/")
        try:
            self.network = timm.create_model(self.name, pretrained=download, num_classes=0)
        except Exception as error:  # the hub's client has errors of its own
            raise ValueError(f"timm cannot give the encoder {name!r}: {error}") from error
        self.network.requires_grad_(not frozen)
        config = timm.data.resolve_model_data_config(self.network)
        self.size = tuple(config["input_size"][1:])
        self.mode = "bicubic" if config["interpolation"] == "bicubic" else "bilinear"
        for statistic in ("mean", "std"):
            self.register_buffer(statistic, torch.tensor(config[statistic])[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or images.shape[1] not in (1, len(self.mean)):
            shape = tuple(images.shape[1:])
            raise ValueError(f"{self.name} takes grey or RGB images, got the shape {shape}")
        if images.shape[2:] != self.size:
            shrinks = any(
                own > wanted for own, wanted in zip(images.shape[2:], self.size, strict=True)
            )
            images = F.interpolate(images, self.size, mode=self.mode, antialias=shrinks)
        normalised = (images - self.mean) / self.std
        return self.network(normalised.contiguous(memory_format=torch.channels_last))
