"""`swap` carries over what the codes leave out, also for groups that training never saw."""

import numpy as np
import onnxruntime
import pytest
import torch

import groupdis
from groupdis import pictures, recipes
from groupdis.export import export_onnx


def lit(groups, lights):
    """Each group is a random pattern, lit from one of several sides."""
    patterns = 0.3 + 0.7 * torch.rand(
        groups, 1, 1, 12, 12, generator=torch.Generator().manual_seed(groups)
    )
    angles, line = torch.arange(lights)[:, None, None, None] * 6.28 / lights, torch.arange(12) / 11
    light = 0.6 + 0.5 * ((line - 0.5) * angles.cos() + (line[:, None] - 0.5) * angles.sin())
    return (255 * patterns * light).byte()


UNSEEN = lit(10, 8)


@pytest.fixture(scope="module")
def model():
    how = {"steps": 400, "progress": False, "hold_out": "none", "device": "cpu"}
    return groupdis.train(lit(200, 8).flatten(0, 1), torch.arange(1600) // 8, **how)


def error(made, truth):
    return (made - truth / 255).square().mean()


def test_a_swap_beats_the_codes_alone_and_the_unchanged_donor(model):
    posers, donors, truth = UNSEEN.roll(1, 0)[:, 0], UNSEEN[:, 3], UNSEEN[:, 0]
    decoded = model.decode(model.encode(posers).instance, model.encode(donors).group)
    made = error(model.swap(posers, donors), truth)
    assert made < 0.5 * min(error(decoded, truth), error(donors / 255, truth))


def test_an_image_swapped_with_itself_comes_back(model):
    images = UNSEEN[:, 2]
    assert pictures.psnr([(model.swap(images, images), images / 255)]) > 25


def test_several_donors_beat_one(model):
    posers, truth = UNSEEN.roll(1, 0)[:, 0], UNSEEN[:, 0]
    each = [error(model.swap(posers, UNSEEN[:, k]), truth) for k in range(1, 8)]
    assert error(model.swap(posers, UNSEEN[:, 1:]), truth) < np.mean(each)


def test_a_single_image_or_set_of_donors_is_paired_with_all(model):
    posers, donors = UNSEEN[:, 0], UNSEEN[:1, 1:4]
    expected = torch.cat([model.swap(poser, donors) for poser in posers.split(1)])
    torch.testing.assert_close(model.swap(posers.numpy(), donors), expected)
    torch.testing.assert_close(
        model.swap(posers[:1], donors[0])[:1], model.swap(posers[:1], donors[:, :1])
    )
    assert model.swap(posers[:0], donors).shape == (0, 1, 12, 12)


@pytest.mark.parametrize(
    ("donors", "message"),
    [
        (UNSEEN[:3, 0], "10 instance images but 3 group images"),
        (UNSEEN[:, :0], "at least one image"),
        (UNSEEN[..., :5], "must have shape"),
        (UNSEEN.float(), r"\[0, 1\]"),
    ],
)
def test_bad_donors_are_named(model, donors, message):
    with pytest.raises(ValueError, match=message):
        model.swap(UNSEEN[:, 0], donors)


def test_the_onnx_file_takes_any_number_of_donors(model, tmp_path):
    swap = onnxruntime.InferenceSession(export_onnx(model, tmp_path)[2])
    for count, donors in [(1, 1), (5, 3)]:
        given = {"instance_images": UNSEEN[-count:, 0], "group_images": UNSEEN[:count, :donors]}
        (made,) = swap.run(None, {name: (x / 255).numpy() for name, x in given.items()})
        np.testing.assert_allclose(made, model.swap(*given.values()), atol=2e-4)


@pytest.mark.parametrize(("shape", "images"), [((1, 28, 28), 32), ((3, 64, 64), 12)])
def test_the_swapper_learns_from_fewer_images_at_a_time_if_they_are_large(shape, images):
    noise = torch.randint(256, (96, *shape), dtype=torch.uint8)
    trainer, sizes = recipes.grouped(noise, torch.arange(96) % 12, steps=1, device="cpu"), []
    trainer.model.swapper.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))
    trainer.fit(progress=False)
    assert sizes == [images]


def test_the_swapper_is_saved_and_further_training_discards_it(model, tmp_path):
    images, groups = UNSEEN.flatten(0, 1), torch.arange(80) // 8
    how = {"steps": 2, "progress": False, "report": False, "device": "cpu"}
    tuned = groupdis.train(images, groups, out=tmp_path, init=model, **how)
    opened, pair = groupdis.load(tmp_path), (images[:4], images[-4:])
    assert torch.equal(opened.swap(*pair), tuned.swap(*pair))
    codes = opened.encode(pair[0]).instance, opened.encode(pair[1]).group
    assert not torch.allclose(opened.swap(*pair), opened.decode(*codes), atol=1e-3)
    opened.begin(groupdis.data.GroupedImages(images, groups))
    codes = opened.encode(pair[0]).instance, opened.encode(pair[1]).group
    torch.testing.assert_close(opened.swap(*pair), opened.decode(*codes))
