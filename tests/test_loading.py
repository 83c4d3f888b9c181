"""Users' files, as they really save them."""

import os

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from groupdis import load_images, recipes
from groupdis.data import Feed, Preparation
from groupdis.data.imageset import held_out

RAMP = np.add.outer(np.arange(37) * 3, np.arange(53) * 2).astype(np.uint8)


@pytest.fixture
def folder(tmp_path):
    for number, name in enumerate(["007/a.png", "007/b.png", "7/a.png", "7/deep/b.png"]):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(RAMP + number).save(tmp_path / "data" / name)
    return tmp_path / "data"


def test_a_folder_with_stray_files(folder):
    for name in (".DS_Store", "7/._a.png", "7/Thumbs.db", "7/notes.txt"):
        (folder / name).write_bytes(b"\0\5")
    with pytest.warns(UserWarning, match="left out .*: 7/notes.txt$"):
        images = load_images(folder)
    assert images.shape == (1, 37, 53)
    assert images.group_labels == ["007", "007", "7", "7"]
    assert images.images()[:, 0, 0, 0].tolist() == [0, 1, 2, 3]


def test_a_spreadsheets_csv(folder):
    rows = [" Path ;GROUP;Angle", "007\\a.png;007;1,5", ";;", "", "7/a.png;7;2"]
    (folder / "list.csv").write_bytes("\r\n".join(rows).encode("utf-8-sig"))
    images = load_images(folder / "list.csv")
    assert images.group_labels == ["007", "7"]
    assert images.factors["angle"].tolist() == [[1.5], [2]]
    assert images.images()[:, 0, 0, 0].tolist() == [0, 2]


def test_stray_text_among_numbers_is_unknown_and_missing_groups_are_none():
    angles = ["\N{MINUS SIGN}1.5", "#DIV/0!", *map(str, range(8))]
    with pytest.warns(UserWarning, match="'angle'.*DIV"):
        images = load_images(np.zeros((10, 5, 5)), [None, np.nan, *"aabbccdd"], {"angle": angles})
    assert images.factors["angle"][:3, 0].nan_to_num(9).tolist() == [-1.5, 9, 0]
    assert images.group_labels[:3] == ["", "", "a"]
    with pytest.raises(ValueError, match="one colour image or several grey"):
        load_images(np.zeros((8, 8, 3)))


def test_arrays_archives_and_datasets_agree(tmp_path):
    images, groups = torch.randint(256, (6, 3, 9, 7), dtype=torch.uint8), torch.arange(6) % 2
    np.savez_compressed(tmp_path / "a.npz", images=images.permute(0, 2, 3, 1) / 255, groups=groups)
    given = [(tmp_path / "a.npz",), (images / 255, groups), (TensorDataset(images, groups),)]
    for loaded in (load_images(*arguments) for arguments in given):
        assert torch.equal(loaded.images(), images)
        assert torch.equal(loaded.groups, groups)


def test_the_cache_spares_decoding_until_a_file_changes(folder, monkeypatch):
    load_images(folder)
    with monkeypatch.context() as patch:
        patch.setattr(Preparation, "apply", None)
        assert len(load_images(folder)) == 4
    before = (folder / "7/a.png").stat()
    Image.fromarray(RAMP + 9).save(folder / "7/a.png")
    os.utime(folder / "7/a.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_images(folder).images()[2, 0, 0, 0] == 9


def test_parallel_decoding_keeps_the_order_and_finds_a_lone_colour(tmp_path):
    for number in range(70):
        Image.new("RGB", (4, 4), (number, number, number + (number == 31))).save(
            tmp_path / f"{number:02}.png"
        )
    images = load_images(tmp_path).images()
    assert images.shape == (70, 3, 4, 4)
    assert images[:, 0, 0, 0].tolist() == list(range(70))


def test_validation_holds_out_whole_groups_where_there_are_enough():
    many, few = torch.arange(300) % 50, torch.arange(300) % 3
    held = held_out(300, many)
    assert held.sum() == 30
    assert not torch.isin(many[held], many[~held]).any()
    assert few[held_out(300, few)].bincount().tolist() == [10, 10, 10]


def test_groups_of_one_fill_little_of_a_batch_and_nobody_is_their_own_fellow():
    groups = torch.cat([torch.arange(200) // 2, torch.full((3000,), 100), 101 + torch.arange(900)])
    source = recipes.grouped(torch.randint(256, (4100, 1, 4, 4)).byte(), groups).source
    rows = source.plan(50, torch.Generator().manual_seed(0)).rows.view(50, 48, 2)
    assert torch.equal(groups[rows[..., 0]], groups[rows[..., 1]])
    assert ((rows[..., 0] == rows[..., 1]) == (groups[rows[..., 0]] > 100)).all()
    assert (groups[rows] > 100).float().mean() == 1 / 8


def test_ranks_split_a_batch_between_groups():
    source = recipes.grouped(torch.randint(256, (90, 1, 4, 4)).byte(), torch.arange(90) % 5).source
    shared = source.shared_by(2)
    whole, *parts = (Feed(shared, share=share).load(3) for share in [(0, 1), (0, 2), (1, 2)])
    assert torch.equal(torch.cat([part.images for part in parts]), whole.images)
    assert not torch.isin(parts[0].groups, parts[1].groups).any()
    with pytest.raises(ValueError, match="6 ranks need a group each"):
        source.shared_by(6)
