"""A model's encoder, decoder and swap as ONNX files, which need neither groupdis nor PyTorch."""

import copy
import json
import logging
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

from groupdis import ops
from groupdis._boundary import boundary
from groupdis._files import WRITER, PathLike, as_path, require_ours, write_files
from groupdis.models import GroupModel, Model

_RESIZING = (
    "They are resized as bytes by Pillow's bicubic filter, and then divided by 255. A crop is "
    "PIL.ImageOps.fit; padding centres the whole picture on the median colour of its edge."
)


class _Encoder(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.model.to_latent(images).split([*self.model.code_dims.values()], dim=1)


class _Decoder(_Encoder):
    def forward(self, *codes: Tensor) -> Tensor:  # type: ignore[override]
        return self.model.to_images(torch.cat(codes, dim=1))


class _Swap(_Encoder):
    def forward(self, posers: Tensor, donors: Tensor) -> Tensor:  # type: ignore[override]
        assert isinstance(self.model, GroupModel)
        return self.model.to_swaps(posers, donors)


@boundary
def export_onnx(model: Model, folder: PathLike, overwrite: bool = False) -> list[Path]:
    """Write encoder.onnx and decoder.onnx, for float32 batches of any size.

    Their inputs and outputs are `images`, (N, C, H, W) in [0, 1], or `vectors`, and the codes by
    name. Their metadata says how images are prepared: as JSON in "preparation", and in words.
    A model of grouped images also gets swap.onnx, from `instance_images` and `group_images`
    (N, K, C, H, W), which holds any number K of donors for each.
    """
    model, folder = copy.deepcopy(model).to("cpu", torch.float32).eval(), as_path(folder)
    swaps = isinstance(model, GroupModel) and not model.takes_vectors
    paths = [folder / f"{name}.onnx" for name in ["encoder", "decoder", *["swap"] * swaps]]
    require_ours([] if overwrite else paths)
    images, names = torch.zeros(3, *model.image_shape), list(model.code_dims)
    codes = [torch.zeros(3, size) for size in model.code_dims.values()]
    given = ["vectors" if model.takes_vectors else "images"]
    batch = {0: torch.export.Dim("batch")}
    contents = [
        _onnx(_Encoder(model), [images], (batch,), given, names),
        _onnx(_Decoder(model), codes, ((batch,) * len(codes),), names, given),
    ]
    if swaps:
        example = [images, torch.zeros(3, 2, *model.image_shape)]
        shapes = batch, batch | {1: torch.export.Dim("donors")}
        inputs = ["instance_images", "group_images"]
        contents.append(_onnx(_Swap(model), example, shapes, inputs, given))
    folder.mkdir(parents=True, exist_ok=True)
    write_files(dict(zip(paths, contents, strict=True)), overwrite)
    return paths


def _onnx(
    module: _Encoder, example: Sequence[Tensor], shapes: tuple, inputs: list, outputs: list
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
    program.model.producer_name = WRITER
    if preparation := module.model.preparation:
        program.model.metadata_props.update(
            preparation=json.dumps(asdict(preparation)),
            preparation_in_words=f"Images are {preparation.describe()}. {_RESIZING}",
        )
    return program.model_proto.SerializeToString()
