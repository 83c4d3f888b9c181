"""A model's encoder and decoder as ONNX files, which need neither groupdis nor PyTorch."""

import copy
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from groupdis import ops
from groupdis._files import write_atomically
from groupdis.models import Model


class _Encoder(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.model.to_latent(images).split([*self.model.code_dims.values()], dim=1)


class _Decoder(_Encoder):
    def forward(self, *codes: Tensor) -> Tensor:  # type: ignore[override]
        return self.model.to_images(torch.cat(codes, dim=1))


def export_onnx(model: Model, folder: Path | str) -> list[Path]:
    """Write encoder.onnx and decoder.onnx, for float32 batches of any size.

    Their inputs and outputs are `images`, (N, C, H, W) in [0, 1], and the codes by name.
    """
    model, folder = copy.deepcopy(model).to("cpu", torch.float32).eval(), Path(folder)
    model.prune()
    folder.mkdir(parents=True, exist_ok=True)
    images, names = torch.zeros(3, *model.image_shape), list(model.code_dims)
    codes = [torch.zeros(3, size) for size in model.code_dims.values()]
    batch = {0: torch.export.Dim("batch")}
    files = {
        folder / "encoder.onnx": _onnx(_Encoder(model), [images], (batch,), ["images"], names),
        folder / "decoder.onnx": _onnx(
            _Decoder(model), codes, ((batch,) * len(codes),), names, ["images"]
        ),
    }
    for path, content in files.items():
        write_atomically(path, content)
    return list(files)


def _onnx(
    module: nn.Module, example: Sequence[Tensor], shapes: tuple, inputs: list, outputs: list
) -> bytes:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with ops.backend("torch"), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the exporter's, about its own internals
            program = torch.onnx.export(
                module.eval(),
                tuple(example),
                input_names=inputs,
                output_names=outputs,
                dynamic_shapes=shapes,
                dynamo=True,
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # tracebacks, with the paths of this machine
    return program.model_proto.SerializeToString()
