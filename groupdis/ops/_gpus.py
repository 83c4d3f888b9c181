"""Loads the CUDA kernels, and finds out by one launch whether they run on a GPU."""

import ctypes
import functools
import warnings

import torch

from groupdis.ops._native import build, load

# From cudaError in CUDA's driver_types.h.
_OLD_DRIVER = {35, 36, 222}  # InsufficientDriver, CallRequiresNewerDriver, UnsupportedPtxVersion
_OTHER_CARD = {98, 209}  # InvalidDeviceFunction, NoKernelImageForDevice
_OLDEST_CARD = 7, 0  # from here on, the threads of a warp may go separate ways


def _load() -> tuple[str, str]:
    """Return the library's path, or else why there is none and what to do."""
    if not build.cuda_architectures:
        return "", (
            f"they were not built, because {build.why_no_cuda.rstrip('.')}. To get them, install "
            "groupdis again with GROUPDIS_CUDA=1, and with CUDA_HOME or CXX naming a CUDA toolkit "
            "or a compiler if those are at fault"
        )
    if torch.version.cuda is None:
        return "", "this torch was built without CUDA. To get them, install one with CUDA"
    try:
        return load("cuda"), ""
    except ImportError as error:
        return "", str(error).rstrip(".")


_library, _why_not_loaded = _load()


def _launch(index: int, stream: int) -> tuple[int, str]:
    """Launch an empty kernel, without waiting for it. Return CUDA's error code and its text."""
    text = ctypes.c_char_p()
    probe = ctypes.CDLL(_library).groupdis_probe
    return probe(index, ctypes.c_void_p(stream), ctypes.byref(text)), (text.value or b"").decode()


@functools.cache
def obstacle(index: int) -> str:
    """Return why the kernels cannot run on a GPU and how to get them, or nothing if they can."""
    if _why_not_loaded:
        return _why_not_loaded
    with torch.cuda.device(index):
        code, text = _launch(index, torch.cuda.current_stream(index).cuda_stream)
    if not code:
        return ""
    again = "install groupdis again with"
    toolkit = f"CUDA_HOME naming a toolkit of CUDA {torch.version.cuda}, as torch has"
    if code in _OLD_DRIVER:
        return (
            f"NVIDIA's driver is older than the CUDA that they were built with ({text}). "
            f"To get them, update the driver, or {again} {toolkit}"
        )
    if code not in _OTHER_CARD:
        return f"a trial launch failed ({text}). To get them, {again} {toolkit}"
    if (card := torch.cuda.get_device_capability(index)) < _OLDEST_CARD:
        return "they need compute capability {}.{}, and it has {}.{}".format(*_OLDEST_CARD, *card)
    return (
        f"they were not built for this card ({text}). To get them, {again} "
        f"TORCH_CUDA_ARCH_LIST={card[0]}.{card[1]} and {toolkit}"
    )


@functools.cache
def _checked(index: int) -> bool:
    if why := obstacle(index):
        warnings.warn(
            f"groupdis uses plain PyTorch on cuda:{index}, not its faster kernels: {why}.",
            stacklevel=1,
        )
    return not why


def runs_kernels(index: int | None) -> bool:
    """Say whether the kernels run on a GPU. If not, the first call warns."""
    return _checked(torch.cuda.current_device() if index is None else index)


# What torch.compiler.assume_constant_result does, without a second of importing the compiler.
runs_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]
