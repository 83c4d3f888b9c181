"""One picture, saved in many ways, gives one result; and what a preparation chooses."""

import io
import struct
import zlib
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision import transforms
from torchvision.datasets import ImageFolder

from groupdis import load_images, recipes
from groupdis.data import Preparation

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RAMP = np.add.outer(np.arange(37) * 4, np.arange(53) * 2).astype(np.uint8)


def pixels(data, **how):
    return load_images(data, progress=False, **how).images().numpy()


def at_depth(picture, bits, dtype=np.uint16):
    return np.rint(picture * ((2**bits - 1) / 255)).astype(dtype)


def exif(orientation):
    block = Image.Exif()
    block[0x0112] = orientation
    return block


def by_pillow(mode=None, **how):
    def save(path, picture, orientation):
        image = Image.fromarray(picture)
        (image.convert(mode) if mode else image).save(path, exif=exif(orientation), **how)

    return save


def by_tifffile(convert=lambda picture: picture, **how):
    def save(path, picture, orientation):
        values, kind = convert(picture), "rgb" if picture.ndim == 3 else "minisblack"
        if how.get("planarconfig") and values.ndim == 3:
            values = values.transpose(2, 0, 1)
        tags = [(274, "H", 1, orientation)]
        tifffile.imwrite(path, values, extratags=tags, **{"photometric": kind} | how)

    return save


def chunk(kind, content):
    body = kind + content
    return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))


def png(convert=lambda picture: picture, extra=b""):
    def save(path, picture, orientation):
        content = imagecodecs.png_encode(np.ascontiguousarray(convert(picture)))
        tag = chunk(b"eXIf", exif(orientation).tobytes()[6:])
        path.write_bytes(content[:33] + extra + tag + content[33:])

    return save


def netpbm(top):
    def save(path, picture, orientation):
        height, width = picture.shape[:2]
        head = b"P%d %d %d %d\n" % (3 + picture.ndim, width, height, top)
        path.write_bytes(head + at_depth(picture, 12).astype(">u2").tobytes())

    return save


def opaque(picture):
    return np.dstack([picture, np.full_like(picture, np.iinfo(picture.dtype).max)])[
        ..., : 2 if picture.ndim == 2 else 4
    ]


WAYS = {
    "plain.png": by_pillow(),
    "alpha.PNG": by_pillow("RGBA"),
    "lossless.webp": by_pillow(lossless=True),
    "packbits.tif": by_pillow(compression="packbits"),
    "inks.tif": by_pillow("CMYK"),
    "16 bits.png": png(lambda p: at_depth(p, 16)),
    "12 in 16 bits.png": png(lambda p: at_depth(p, 12)),
    "16 bits and alpha.png": png(lambda p: opaque(at_depth(p, 16))),
    "huge profile.png": png(extra=chunk(b"iCCP", b"p\0\0" + zlib.compress(bytes(1 << 22)))),
    "huge text.png": png(extra=chunk(b"zTXt", b"t\0\0" + zlib.compress(bytes(1 << 22)))),
    "bad checksum.png": png(extra=chunk(b"tEXt", b"a\0b")[:-4] + bytes(4)),
    "14 in 16 bits.tif": by_tifffile(lambda p: at_depth(p, 14), compression="lzw"),
    "big-endian.tif": by_tifffile(lambda p: at_depth(p, 16), byteorder=">", bigtiff=True),
    "planes.tif": by_tifffile(lambda p: at_depth(p, 10), planarconfig="separate"),
    "packed.tif": by_tifffile(lambda p: at_depth(p, 12), bitspersample=12),
    "32 bits.tif": by_tifffile(lambda p: at_depth(p, 32, np.uint32)),
    "signed.tif": by_tifffile(lambda p: (at_depth(p, 16, int) - 2**15).astype(np.int16)),
    "signed bytes.tif": by_tifffile(lambda p: (p.astype(int) - 128).astype(np.int8)),
    "signed but positive.tif": by_tifffile(lambda p: at_depth(p, 12, np.int16)),
    "floats.tif": by_tifffile(lambda p: p / np.float32(255)),
    "halves.tif": by_tifffile(lambda p: (p / 255).astype(np.float16), tile=(16, 16)),
}
GREY_WAYS = {
    "palette.png": by_pillow("P"),
    "grey and alpha.png": by_pillow("LA"),
    "white is zero.tif": by_tifffile(lambda p: 255 - p, photometric="miniswhite"),
    "white is zero, 12.tif": by_tifffile(lambda p: at_depth(255 - p, 12), photometric="miniswhite"),
}
UNTAGGED_WAYS = {"café.bmp": by_pillow(), "to 4095.ppm": netpbm(4095), "12.ppm": netpbm(65535)}


@pytest.mark.parametrize("name", [*WAYS, *GREY_WAYS, *UNTAGGED_WAYS])
@settings(max_examples=8)
@given(st.integers(0, 99), st.integers(2, 40), st.integers(2, 40), st.booleans(), st.integers(1, 8))
def test_every_way_to_save_a_picture_gives_that_picture(
    name, tmp_path_factory, seed, height, width, coloured, orientation
):
    shape = (height, width, 3) if coloured and name not in GREY_WAYS else (height, width)
    stored = np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
    stored[0, 0], stored[1, 1] = 0, 255
    orientation = 1 if name in UNTAGGED_WAYS else orientation
    image = Image.fromarray(stored)
    image.info["exif"] = exif(orientation).tobytes()
    expected = np.atleast_3d(ImageOps.exif_transpose(image)).transpose(2, 0, 1)

    path = tmp_path_factory.getbasetemp() / name
    (WAYS | GREY_WAYS | UNTAGGED_WAYS)[name](path, stored, orientation)
    np.testing.assert_array_equal(pixels(path)[0], expected)
    np.testing.assert_array_equal(pixels([image])[0], expected)


def jpeg_with(*segments):
    content = io.BytesIO()
    Image.fromarray(np.rot90(RAMP)).save(content, "jpeg", quality=98)
    heads = (struct.pack(">BBH", 0xFF, kind, len(body) + 2) + body for kind, body in segments)
    return b"\xff\xd8" + b"".join(heads) + content.getvalue()[2:]


TURN = 0xE1, exif(6).tobytes()
# The orientation, and then a resolution that is text.
MISTYPED = b"Exif\0\0II*\0" + struct.pack("<IHHHIIHHI4sI", 8, 2, 274, 3, 1, 6, 282, 2, 3, b"72", 0)


@pytest.mark.parametrize(
    ("segments", "is_turned"),
    [
        ([TURN], True),
        ([(0xE1, MISTYPED)], True),
        ([(0xE1, b"Exif\0\0junk, and more junk")], False),
        ([(0xE0, b"JFIF"), TURN], True),
        ([TURN, (0xE2, b"ICC_PROFILE\0"), (0xED, b"Photoshop 3.0\08BIM\3")], True),
    ],
)
def test_metadata_never_stops_a_jpeg(segments, is_turned, tmp_path):
    (tmp_path / "a.jpg").write_bytes(jpeg_with(*segments))
    expected = RAMP if is_turned else np.rot90(RAMP)
    np.testing.assert_allclose(pixels(tmp_path / "a.jpg")[0, 0], expected, atol=2)


def test_every_route_that_has_the_tag_turns_the_picture(tmp_path):
    (path := tmp_path / "group/a.jpg").parent.mkdir()
    path.write_bytes(jpeg_with(TURN))
    routes = [
        [Image.open(path)],
        [Image.open(path).convert("RGB")],
        ImageFolder(tmp_path),
        torch.utils.data.Subset(ImageFolder(tmp_path), [0]),
        [(str(path), "group")],
        np.array([str(path)]),
    ]
    for route in routes:
        np.testing.assert_array_equal(pixels(route), pixels(tmp_path))


@pytest.mark.parametrize("name", ["plain.png", "16 bits.png", "big-endian.tif", "lossless.webp"])
def test_a_file_cut_short_is_named(name, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8)
    WAYS[name](path := tmp_path / name, noise, 1)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ValueError, match=name):
        load_images(path)


def test_one_scale_serves_a_whole_set_and_later_images(tmp_path, capsys):
    for number in range(70):  # a sample misses the one bright image
        peak = 4095 if number == 31 else 800
        tifffile.imwrite(tmp_path / f"{number:02}.tif", np.full((4, 4), peak, np.uint16))
    for _ in ("decoded", "cached"):
        images = load_images(tmp_path)
        assert images.images()[[0, 31], 0, 0, 0].tolist() == [50, 255]
        assert "70 scaled from 12 bits, from 0 to 4095" in capsys.readouterr().err
    assert pixels(tmp_path / "00.tif", like=images).max() == 50
    brighter = np.zeros((1, 1, 4, 4), np.uint16)
    brighter[0, 0, 0] = 5000
    with pytest.warns(UserWarning, match="are clipped"):
        load_images(brighter, like=images)
    with pytest.raises(ValueError, match=r"over a third .* beyond the scale of 12 bits"):
        load_images(brighter + 5000, like=images)
    with pytest.warns(UserWarning, match="nearly black"):
        load_images(tmp_path, bits=16)


def test_a_hot_pixel_does_not_set_the_scale():
    images = [at_depth(RAMP, 12) for _ in range(3)]
    images[1][0, 0] = 65535
    with pytest.warns(UserWarning, match="values of item 1 .* are clipped"):
        np.testing.assert_array_equal(pixels(images)[0, 0], RAMP)
    with pytest.warns(UserWarning, match="3 images come out nearly black.* item 3"):
        load_images([images[0]] * 3 + [at_depth(RAMP, 16)])


def test_a_transparent_level_lies_on_the_background(tmp_path):
    Image.fromarray(at_depth(RAMP, 16)).save(tmp_path / "a.png", transparency=0)
    assert pixels(tmp_path / "a.png")[0, 0, 0, :2].tolist() == [255, 2]


def test_an_item_is_read_as_it_was_when_it_was_given(tmp_path):
    class Refilled:
        buffer = np.zeros((4, 4), np.uint8)

        def __len__(self):
            return 3

        def __getitem__(self, position):
            self.buffer[:] = position
            return self.buffer

    assert pixels(Refilled())[:, 0, 0, 0].tolist() == [0, 1, 2]
    Image.fromarray(RAMP).save(path := tmp_path / "a.png")
    with Image.open(path) as opened:
        path.unlink()
        Image.new("L", (4, 4)).save(path)
        np.testing.assert_array_equal(pixels([opened])[0, 0], RAMP)


def drawing(level):
    values = np.full((16, 16, 4), level, np.uint8)
    values[..., 3] = 255 * np.eye(16)
    return Image.fromarray(values)


@pytest.mark.parametrize(
    ("inks", "background"), [([0], 255), ([90], 255), ([255], 0), ([0, 255], 128)]
)
def test_drawings_lie_on_a_background_that_shows_them(inks, background):
    found = pixels(list(map(drawing, inks)))[:, 0]
    assert found[:, 0, :2].tolist() == [[ink, background] for ink in inks]


def test_a_later_drawing_gets_the_same_background_and_a_warning_if_it_vanishes():
    first = load_images([drawing(255)], progress=False)
    with pytest.warns(UserWarning, match="item 1 hardly shows on a black background"):
        assert pixels([drawing(90), drawing(0)], like=first)[0, 0, 0, :2].tolist() == [90, 0]


@pytest.mark.parametrize("shape", [(1, 1, 512), (2, 9, 7), (4, 8, 8), (5, 12, 9), (40, 8, 8)])
def test_an_arrays_channels_are_channels(shape, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(6, *shape), dtype=np.uint8)
    np.testing.assert_array_equal(pixels(images), images)
    if shape[0] > 1:
        np.testing.assert_array_equal(pixels(images.transpose(0, 2, 3, 1)), images)
        tifffile.imwrite(tmp_path / "a.tif", images[0], photometric="minisblack", planarconfig=2)
        np.testing.assert_array_equal(pixels(tmp_path / "a.tif"), images[:1])
        halved = pixels(images.repeat(2, 2).repeat(2, 3), size=shape[1:])
        assert np.corrcoef(halved.ravel(), images.ravel())[0, 1] > 0.9
        with pytest.raises(ValueError, match=f"its {shape[0]} channels cannot be made into 3"):
            load_images(images, channels=3)


@given(st.integers(4, 200), st.integers(4, 200), st.integers(16, 40), st.integers(16, 40))
def test_no_picture_loses_over_a_third(height, width, new_height, new_width):
    # Red counts the rows and green the columns, so their spans tell what is left.
    down, across = np.meshgrid(*(np.linspace(0, 255, n) for n in (height, width)), indexing="ij")
    picture = np.stack([down, across, down]).round().astype(np.uint8)
    red, green, _ = pixels(picture[None], size=(new_height, new_width))[0]
    shown = min(new_height / height, new_width / width)
    if shown * min(height, width) >= 16:  # a pixel's blur is then no more than the margin
        assert min(np.ptp(red), np.ptp(green)) >= 255 * (2 / 3 - 1 / 12)


def test_cropped_and_padded_images_are_counted(capsys):
    squares, near, wide = np.zeros((5, 32, 32)), np.zeros((2, 32, 48)), np.zeros((1, 32, 160))
    wide[0, 8:24, 5:25] = 1
    images = load_images([*squares, *near, *wide])
    assert "Of 8 images: 2 cropped; 1 padded." in capsys.readouterr().err
    assert images.images()[-1].max() > 200
    assert pixels([*squares, *wide], fit="crop").max() == 0


def test_format_1_keeps_its_own_way(tmp_path):
    old = Preparation.of_format_1((1, 16, 16))
    WAYS["12 in 16 bits.png"](tmp_path / "a.png", np.full((16, 16), 255), 1)
    wide, rgba = np.zeros((16, 80), np.uint8), np.zeros((16, 16, 4), np.uint8)
    wide[:, :16] = 255
    with pytest.warns(UserWarning, match="nearly black|hardly shows"):
        found = pixels([tmp_path / "a.png", drawing(255), wide, rgba][::-1], like=old)
    assert [np.unique(image).tolist() for image in found[::-1]] == [[16], [255], [0], [255]]
    (tmp_path / "a.jpg").write_bytes(jpeg_with(TURN))
    lying = pixels(tmp_path / "a.jpg", like=replace(Preparation(1, 53, 37), upright=False))
    np.testing.assert_allclose(lying[0, 0], np.rot90(RAMP), atol=2)


def test_images_that_are_all_alike_are_not_trained_on():
    with pytest.warns(UserWarning, match="hardly shows"):
        images = load_images([drawing(255)] * 8, [0, 1] * 4, background="white", progress=False)
    with pytest.raises(ValueError, match=r"alike.* every value 255.* lies on white"):
        recipes.grouped(images)


def test_a_random_transform_is_pointed_out(tmp_path):
    (tmp_path / "group").mkdir()
    Image.fromarray(RAMP).save(tmp_path / "group/a.png")
    with pytest.warns(UserWarning, match="draws each image once"):
        load_images(ImageFolder(tmp_path, transforms.RandomHorizontalFlip()))
    np.testing.assert_array_equal(pixels(ImageFolder(tmp_path, transforms.ToTensor()))[0, 0], RAMP)
