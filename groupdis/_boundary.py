"""What the public functions do once on the way in, so that the code behind them need not."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch


def plain(value: Any) -> Any:
    """Turn single NumPy and torch numbers into Python's, also inside lists, tuples and dicts."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return value if value.ndim else value.item()
    if type(value) is dict:
        return {name: plain(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value._make(map(plain, value)) if hasattr(value, "_make") else value


def plain_arguments[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def call(*values: Arguments.args, **named: Arguments.kwargs) -> Result:
        return function(*plain(values), **plain(named))

    return call


@contextmanager
def without_tf32() -> Iterator[None]:
    """Keep cuDNN from rounding float32 to 10 bits in convolutions, as it does by default.

    torch has an older and a newer switch for it, and refuses to read the older once they disagree.
    torch.compile and torch.export read it, so it is the one to use while it can be read.
    """
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as stack:
        try:
            if cudnn.allow_tf32:
                stack.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        except RuntimeError:
            stack.callback(setattr, cudnn.conv, "fp32_precision", cudnn.conv.fp32_precision)
            cudnn.conv.fp32_precision = "ieee"
        yield


@contextmanager
def usual_state() -> Iterator[None]:
    """Give torch the defaults that it starts with, but no TF32, and then the caller's again."""
    with without_tf32(), ExitStack() as stack:
        if (dtype := torch.get_default_dtype()) is not torch.float32:
            stack.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def boundary[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Run `function` on plain numbers, in torch's usual state."""
    return usual_state()(plain_arguments(function))


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)
