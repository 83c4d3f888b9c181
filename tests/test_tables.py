"""One table, saved in many ways, gives one result; and how groups, splits and factors are found."""

import csv
import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import TensorDataset

import groupdis
from groupdis import load_images
from groupdis.data.factors import UNKNOWN, as_factor
from groupdis.data.numerals import as_number

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PATHS = [f"{group}/{number}.png" for group in "ab" for number in range(3)]
IMAGES = torch.randint(256, (12, 1, 8, 8), generator=torch.Generator().manual_seed(0)).byte()


def save_images(root, paths):
    for number, path in enumerate(paths):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGES[number, 0].numpy()).save(root / path)
    return root


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return save_images(tmp_path_factory.mktemp("data"), PATHS)


def table(root, head, *columns, delimiter=","):
    rows = [head.split(), *zip(PATHS, "aaabbb", *columns, strict=True)]
    (root / "list.csv").write_text("\n".join(delimiter.join(row) for row in rows))
    return root / "list.csv"


def continental(text):
    return text.translate(str.maketrans(",.", ".,"))


SPELLINGS = [
    "{}".format,
    "{:,.2f}".format,
    "{:.8E}".format,
    "{:+.2f}°".format,
    lambda x: f"{x * 100:.0f}%",
    lambda x: f"(${-x:,.2f})" if x < 0 else f"${x:,.2f}",
    lambda x: f"{x:,.2f}".replace(",", "'"),
    lambda x: continental(f"{x:.2f}").replace("-", "\N{MINUS SIGN}"),
    lambda x: continental(f"{x:,.2f} €"),
    lambda x: continental(f"{x:,.2f}").replace(".", "\N{NARROW NO-BREAK SPACE}"),
]


@settings(max_examples=120)
@given(
    cents=st.lists(st.integers(-(10**7), 10**7), min_size=5, max_size=5),
    spell=st.sampled_from(SPELLINGS),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    title=st.sampled_from(["", 'Prices of 5" discs\n\n', "sep=;\n"]),
    order=st.permutations(range(4)),
    heading=st.sampled_from([str.lower, str.upper, " {} ".format]),
    gaps=st.booleans(),
)
def test_every_way_to_save_a_table_gives_that_table(
    root, cents, spell, delimiter, quoting, ending, encoding, title, order, heading, gaps
):
    prices, groups = [cent / 100 for cent in [*cents, 50]], ['Zoë, "Z"'] * 3 + ["007"] * 3
    notes = ["one\ntwo", "a;b", "", "a;b", "\ttab", "one\ntwo"]
    rows = [list(map(heading, ["path", "group", "price", "note"]))]
    rows += zip(PATHS, groups, map(spell, prices), notes, strict=True)
    text = io.StringIO(title)
    text.seek(0, io.SEEK_END)
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    for row in rows:
        writer.writerows([[row[i] for i in order] + [""] * gaps, *[[""] * 4] * gaps])
    (root / "list.csv").write_bytes(text.getvalue().replace("\n", ending).encode(encoding))

    images = load_images(root / "list.csv")
    assert torch.equal(images.images(), IMAGES[:6])
    assert images.group_labels == groups
    assert images.factors["price"][:, 0].tolist() == pytest.approx(prices)
    assert torch.equal(images.factors["note"], as_factor("note", notes))


@pytest.mark.parametrize(
    ("notes", "line"),
    [
        (["", "", "", '"blurred', "", ""], 5),
        (["", '"blurred', "", "", '5"', ""], 3),
        (["", '"blurred', "", '"sharp"', "", ""], 3),
        (["", "", "one, two", "", "", ""], 4),
    ],
)
def test_no_row_vanishes(notes, line, root):
    with pytest.raises(ValueError, match=f"list.csv, line {line}: "):
        load_images(table(root, "path group note", notes))


@pytest.mark.parametrize(
    "text", ["1,2,3", "12,34.5", "1.2.3", "1_000", "", "-", "1e", "2024-01-05"]
)
def test_what_is_no_number(text):
    assert math.isnan(as_number(text, "."))
    assert math.isnan(as_number(text, ","))


def test_an_ambiguous_comma_is_settled_by_the_table_or_named(root):
    doubtful, points, commas = ["1,250"] * 5 + ["3"], ["0.5"] * 6, ["0,5"] * 6
    head = "path group size other"
    for other, first in [(points, 1250), (commas, 1.25)]:
        found = load_images(table(root, head, doubtful, other, delimiter="\t"))
        assert found.factors["size"][0].item() == first
    file = table(root, "path group size", doubtful, delimiter="\t")
    with pytest.raises(ValueError, match=r"'size'.*'1,250' may mark decimals or thousands"):
        load_images(file)
    assert len(load_images(file, kinds={"Size": "classes"}).factors["size"].unique()) == 2
    assert len(load_images(file, labelled=False)) == 6
    with pytest.raises(ValueError, match="'size' has both a decimal point"):
        load_images(table(root, "path group size", points[:3] + commas[:3], delimiter="\t"))


def test_a_columns_kind_is_shown_and_can_be_declared(root):
    file = table(root, "path group pose", "123123")
    assert "Factors: pose (3 classes)." in load_images(file).details()
    declared = load_images(file, kinds={"pose": "numbers"})
    assert "Factors: pose (numbers)." in declared.details()
    assert load_images(file, like=declared).factors["pose"].is_floating_point()
    with pytest.warns(UserWarning, match="'size' counts as classes"):
        as_factor("size", ["1.5", "2.5", "L", "XL"])
    with pytest.warns(UserWarning, match="count as unknown"):
        assert as_factor("size", ["?"] * 4 + ["1.5", "2", "3", "4"]).isnan().sum() == 4


class NotAvailable:
    """It behaves as pandas' NA does."""

    def __ne__(self, other):
        return self

    def __bool__(self):
        raise TypeError("ambiguous")


@pytest.mark.parametrize("missing", [None, math.nan, NotAvailable()])
@pytest.mark.parametrize("container", [list, lambda values: np.array(values, dtype=object)])
def test_a_missing_value_is_unknown(missing, container):
    text = as_factor("light", container(["left", missing, "right"]))
    assert (text == UNKNOWN).tolist() == [False, True, False]
    numbers = as_factor("angle", container([1.0, missing, 2.0]))
    assert numbers.nan_to_num(9).tolist() == [[1], [9], [2]]


def test_users_name_their_own_columns(root, tmp_path):
    file = table(root, "File Person group", "xyxyxy")
    with pytest.raises(ValueError, match="--path-column"):
        load_images(file)
    with pytest.raises(ValueError, match="no column 'who'"):
        load_images(file, path_column="file", group_column="who")
    named = {"path_column": "File", "group_column": "Person"}
    groupdis.train(file, **named, out=tmp_path, steps=2, progress=False)
    for data in (file, table(root, "path group")):
        assert groupdis.encode(tmp_path, data)["groups"].tolist() == list("aaabbb")


def test_rows_without_suffixes_or_last_cells_do_not_slip(root):
    (root / "list.csv").write_text('path,group,n\n0,a,"x\n1,a,y\n2,b,z"\n3,b,w')
    with pytest.raises(ValueError, match="line 2: a cell runs on to line 4"):
        load_images(root / "list.csv")
    (root / "list.csv").write_text("path,group,n\na/0.png,a,1\na/1.png,2")
    with pytest.warns(UserWarning, match="line 3: there are fewer cells"):
        load_images(root / "list.csv")


def test_values_that_would_be_lost_are_not():
    assert UNKNOWN not in as_factor("region", ["EU", "NA"], "classes")
    days = as_factor("day", np.array(["2024-01-01", "NaT", "2025-01-01"], "datetime64[D]"))
    assert days.isnan()[:, 0].tolist() == [False, True, False]
    with pytest.warns(UserWarning, match="'time' varies too little"):
        as_factor("time", 1.7e9 + np.arange(4.0))


@pytest.mark.parametrize("parts", [("Test", "train"), ("seg_test", "seg_train")])
def test_a_datasets_own_split_is_kept(parts, tmp_path):
    paths = [f"{part}/{path}" for part in parts for path in PATHS]
    folder = save_images(tmp_path / "data", paths)
    rows = [f"data/{path},{path.split('/')[1]},{path.split('/')[0]}" for path in paths]
    (tmp_path / "list.csv").write_text("\n".join(["path,group,split", *rows]))
    for images in map(load_images, (folder, tmp_path / "list.csv")):
        training, held = images.split()
        assert training.group_labels == held.group_labels == list("aaabbb")
        assert torch.equal(held.images(), IMAGES[:6])
        assert not images.factors


def test_one_such_name_among_groups_is_no_split(tmp_path):
    folder = save_images(tmp_path / "data", ["train/a/0.png", "test/a/0.png", "extra/0.png"])
    with pytest.raises(ValueError, match="look like a split, but extra like groups"):
        load_images(folder)
    toys = save_images(tmp_path / "toys", ["car/a/0.png", "train/a/0.png"])
    assert load_images(toys).group_labels == ["car", "train"]


def test_a_dataset_with_two_labels_must_name_its_group():
    labels, groups = torch.arange(12) % 2, torch.arange(12) % 3
    dataset = TensorDataset(IMAGES, labels, groups)
    with pytest.raises(ValueError, match="group_column=2"):
        load_images(dataset)
    with pytest.raises(ValueError, match="positions"):
        load_images([(image, 0, {"group": 1}) for image in IMAGES])
    assert torch.equal(load_images(dataset, group_column=2).groups, groups)
    assert torch.equal(load_images(dataset, groups).groups, groups)
    items = [{"image": image, "who": who} for image, who in zip(IMAGES, groups, strict=True)]
    assert torch.equal(load_images(items, group_column="who").groups, groups)


def test_an_array_called_group_is_a_factor_like_any_other(tmp_path):
    np.savez(tmp_path / "a.npz", images=IMAGES, groups=np.arange(12) % 2, group=np.arange(12) % 3)
    groupdis.train(tmp_path / "a.npz", out=tmp_path / "run", steps=2, progress=False)
    assert "group (factor)" in (tmp_path / "run/report.html").read_text()
