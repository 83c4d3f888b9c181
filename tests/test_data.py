import gzip
from urllib.error import URLError

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import affine

from groupdis import data, ops
from groupdis.data.actions import then
from tests.trainers import IMAGES, TEST, TRAIN

ACTIONS = [*data.PAPER_ACTIONS, data.Affine(-70, (2.5, -1), 0.8, (15, -25))]


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 37, 53), (4, 40, 9)], ids=str)
def test_warps_agree_with_torchvision(shape, device):
    images = torch.randint(256, (2, *shape), dtype=torch.uint8)
    for action in ACTIONS:
        expected = affine(
            images / 255,
            float(action.angle),
            list(action.translate),
            action.scale,
            list(action.shear),
            InterpolationMode.BILINEAR,
        )
        for given_as in (images, images / 255):
            torch.testing.assert_close(
                action(given_as.to(device)).cpu(), expected, rtol=0, atol=3e-5
            )


def test_autocast_does_not_blur_a_warp():
    images, turn = torch.rand(1, 1, 64, 64), data.Affine(angle=24)
    with torch.autocast("cpu"):
        inside = turn(images)
    torch.testing.assert_close(inside, turn(images))


def test_maps_compose_in_order():
    shift, turn = data.Affine(translate=(3, 0)), data.Affine(angle=90)
    maps = then(data.affine_maps(*shift), data.affine_maps(*turn))[None]
    together = ops.gather_images(IMAGES, torch.tensor([0]), maps)
    torch.testing.assert_close(together, turn(shift(IMAGES[:1])), rtol=0, atol=1e-5)


def numbered(count):
    return torch.arange(count, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 1, 2, 2)


@given(sizes=st.lists(st.integers(1, 12), min_size=2, max_size=9), members=st.integers(1, 6))
def test_a_batch_holds_distinct_groups_of_distinct_members(sizes, members):
    ids = torch.tensor([7 * i - 9 for i, size in enumerate([2, *sizes]) for _ in range(size)])
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))]
    source = data.GroupedImages(numbered(len(ids)), ids, 4, members)
    batch = data.Feed(source).load(3)
    rows = (batch.images[:, 0, 0, 0] * 255).round().long()
    assert len(ids[rows].unique()) == batch.num_groups == source.groups_per_batch >= 2
    for group in range(batch.num_groups):
        chosen = rows[batch.groups == group]
        assert len(ids[chosen].unique()) == 1
        assert len(chosen.unique()) == min(members, (ids == ids[chosen[0]]).sum())


def test_members_are_drawn_evenly():
    source = data.GroupedImages(numbered(30), torch.arange(30) // 10, 2, 3)
    counts = source.plan(5000, torch.Generator().manual_seed(0)).rows.flatten().bincount()
    assert (counts - 1000).abs().max() < 120


def test_each_group_gets_a_fresh_colour():
    feed = data.Feed(data.ColoredImages(torch.full((5, 1, 2, 2), 255, dtype=torch.uint8), 4, 3))
    colors = torch.stack([feed.load(step).images[:, :, 0, 0].clone() for step in range(130)])
    by_group = colors.view(-1, 3, 3)
    assert (by_group == by_group[:, :1]).all()
    assert len(by_group[:, 0].unique(dim=0)) == 520
    assert 0.2 <= colors.min() < 0.21
    assert 0.99 < colors.max() <= 1


@pytest.mark.parametrize("resident", [True, False])
def test_x2_is_the_action_on_x1(resident, device):
    actions = [data.Affine(angle=24), lambda images: images.flip(3), data.Affine(translate=(0, 6))]
    source = data.AugmentedImages(IMAGES, actions, 16, views=data.Jitter())
    batch = data.Feed(source, device, resident=resident).load(70)
    first, second, view = batch.images.chunk(3)
    assert batch.actions.unique().tolist() == [0, 1, 2]
    for i, number in enumerate(batch.actions.tolist()):
        torch.testing.assert_close(second[i], actions[number](first[i, None])[0], rtol=0, atol=1e-5)
    assert 0 < (first - view).abs().mean() < 0.25


def test_recorded_triples_stay_together():
    images = numbered(40)
    source = data.RecordedTransitions(images[:20], images[20:], torch.arange(20) % 3, 8)
    batch = data.Feed(source).load(0)
    first, second = (batch.images[:, 0, 0, 0] * 255).round().long().chunk(2)
    assert torch.equal(second, first + 20)
    assert torch.equal(batch.actions, first % 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: data.PlainImages(IMAGES / 255), "uint8 tensor, got torch.float32"),
        (lambda: data.PlainImages(IMAGES[:, 0]), r"shape \(N, C, H, W\)"),
        (lambda: data.GroupedImages(IMAGES, torch.zeros(256).long()), "one group"),
        (
            lambda: data.GroupedImages(IMAGES, torch.arange(256)),
            "every group in the data has one image",
        ),
        (lambda: data.GroupedImages(IMAGES, torch.arange(9)), "one integer per image"),
        (
            lambda: data.AugmentedImages(IMAGES, ["left"]),
            "action 0 must be an Affine or a function",
        ),
        (
            lambda: data.Feed(data.AugmentedImages(IMAGES, [lambda x: x[0]])).load(0),
            "action 0 turned",
        ),
    ],
)
def test_bad_data_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_the_shipped_sample():
    assert TRAIN.images.shape == (10_000, 1, 28, 28)
    assert TEST.images.shape == (2_000, 1, 28, 28)
    assert TRAIN.labels[:5].tolist() == [5, 0, 4, 1, 9]


def write_mnist(root, zipped=True):
    (root / "MNIST/raw").mkdir(parents=True, exist_ok=True)
    for prefix, part in [("train", TRAIN), ("t10k", TEST)]:
        for kind, array in [("images", part.images[:300, 0]), ("labels", part.labels[:300].byte())]:
            sizes = b"".join(size.to_bytes(4, "big") for size in array.shape)
            raw = bytes([0, 0, 8, array.ndim]) + sizes + array.numpy().tobytes()
            name = f"{prefix}-{kind}-idx{array.ndim}-ubyte" + ".gz" * zipped
            (root / "MNIST/raw" / name).write_bytes(gzip.compress(raw) if zipped else raw)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_torchvision_root_is_read_and_left_as_it_was(zipped, tmp_path):
    write_mnist(tmp_path, zipped)
    before = sorted(tmp_path.rglob("*"))
    train, test = data.load_mnist(tmp_path, download=True)
    assert torch.equal(train.images, TRAIN.images[:300])
    assert torch.equal(test.labels, TEST.labels[:300])
    assert sorted(tmp_path.rglob("*")) == before


def test_download_asks_torchvision(tmp_path, monkeypatch):
    monkeypatch.setattr("torchvision.datasets.MNIST", lambda root, download: write_mnist(root))
    with pytest.raises(FileNotFoundError, match="--download"):
        data.load_mnist(tmp_path)
    assert len(data.load_mnist(tmp_path, download=True)[0].images) == 300


@pytest.mark.parametrize(
    "content", [b"<html>Not found</html>", gzip.compress(b"\0\0\x08\x01\0\0\1\0ab", mtime=0)]
)
def test_a_damaged_file_is_named(content, tmp_path):
    write_mnist(tmp_path)
    (tmp_path / "MNIST/raw/t10k-labels-idx1-ubyte.gz").write_bytes(content)
    with pytest.raises(ValueError, match=r"t10k-labels-idx1-ubyte\.gz is damaged"):
        data.load_mnist(tmp_path)


@pytest.mark.parametrize("load", [data.load_mnist, data.mnist.load_writers])
def test_a_failed_download_says_what_to_do(load, tmp_path, monkeypatch):
    def offline(*arguments, **named):
        raise URLError("no route")

    monkeypatch.setattr("torchvision.datasets.mnist.download_and_extract_archive", offline)
    with pytest.raises(OSError, match=r"^Q?MNIST could not be downloaded .*no route.*--data"):
        load(tmp_path, download=True)
