"""Train on tiles that share a glyph and its colours, and differ in tilt, size and light.

The tiles are drawn here, in the DejaVu fonts that come with matplotlib. The report's swaps are of
glyphs that training never saw.
"""

import math
from pathlib import Path

import click
import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

import groupdis
from groupdis import commands, ops, recipes
from groupdis.data import affine_maps

GLYPHS = "ABDEFGHJKMNPQRSTWXYZabdefghkmnpqrstwxyz2345789&@#%?§ßЖЯФДΩΨΣλξ"
FONTS = (
    "DejaVuSans-Bold",
    "DejaVuSerif-Bold",
    "DejaVuSansMono-BoldOblique",
    "DejaVuSerif-BoldItalic",
)
SIDE, MEMBERS = 48, 16


def tile(glyph: str, font: str) -> Tensor:
    """Return a dark glyph on a light tile (3, SIDE, SIDE), in random colours."""
    ground, ink = (tuple((low + torch.randint(130, (3,))).tolist()) for low in (125, 0))
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", f"{font}.ttf")
    draw = ImageDraw.Draw(picture := Image.new("RGB", (192, 192)))
    draw.rounded_rectangle((36, 22, 156, 170), 16, ground)
    draw.text((96, 96), glyph, ink, ImageFont.truetype(str(path), 104), anchor="mm")
    return torch.tensor(np.array(picture.reduce(192 // SIDE))).permute(2, 0, 1)


def tiles() -> groupdis.data.ImageSet:
    torch.manual_seed(0)
    upright = torch.stack([tile(glyph, font) for glyph in GLYPHS for font in FONTS])
    groups = torch.arange(len(upright)).repeat_interleave(MEMBERS)
    tilt, size, light = torch.rand(3, len(groups))
    factors = {"tilt": 50 * tilt - 25, "size": 0.85 + 0.3 * size, "light": 360 * light}
    maps = affine_maps(factors["tilt"], scale=factors["size"])
    line, angle = torch.linspace(-1, 1, SIDE), 2 * math.pi * light[:, None, None, None]
    shade = (0.75 + 0.4 * (line * angle.cos() + line[:, None] * angle.sin())).clamp(0, 1)
    images = ops.gather_images(upright, groups, maps) * shade
    return groupdis.load_images(images, groups=groups, factors=factors, circular=["light"])


@click.command(help=__doc__)
@commands.training_command("glyphs")
def main(job: commands.Job) -> None:
    train, test = tiles().split()
    trainer = recipes.grouped(train, **job.settings)
    if job.fit(trainer, test):
        commands.report(job.out, groupdis.evaluate(trainer.model, train, test), trainer.model, test)


if __name__ == "__main__":
    main()
