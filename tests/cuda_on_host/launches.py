"""Prints the launches that a GPU would make in a default step. It needs the stand-in's kernels.

The step runs on the meta device, which takes a GPU's routes. Each of our ops is run again on the
stand-in, which counts its launches. PyTorch's ops count one each.
"""

import ctypes
import json
import os
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import tests.conftest  # noqa: F401
from groupdis import recipes
from tests.trainers import TRAIN

aten = torch.ops.aten
stand_in_launches = ctypes.CDLL(os.environ["GROUPDIS_TEST_KERNELS"]).stand_in_launches
# What the meta device does without: the copies of the images and the labels out of the feed's slot,
# and the fills with which a graph's replay sets the generator's seed and offset.
ONLY_ON_A_GPU = {"feed's slot": 2, "graph's generator": 2}


def on_host(tensor):
    size = tensor.untyped_storage().nbytes() // tensor.itemsize
    memory = torch.zeros(size, dtype=tensor.dtype)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def launches_of(function, args):
    if function.namespace == "groupdis":
        args, before = tree_map_only(torch.Tensor, on_host, args), stand_in_launches()
        with profile(activities=[ProfilerActivity.CPU]) as inside:
            function(*args)
        writers = {"aten::copy_", "aten::fill_", "aten::sort"}
        return stand_in_launches() - before + sum(e.name in writers for e in inside.events())
    if function.is_view or "empty" in function.name() or function is aten._unsafe_view.default:
        return 0
    return 1


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter(ONLY_ON_A_GPU)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.name()] += launches_of(function, args)
        return function(*args, **kwargs or {})


if __name__ == "__main__":
    trainer = recipes.grouped(TRAIN.images, device="meta", precision="bf16")
    with trainer.running() as step:
        step()
        with Launches() as counted:  # early in a run, where loss weights change too
            step()
    print(json.dumps(+counted.counts))
