import os

import pytest
import torch
from hypothesis import settings

from groupdis import ops

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

if library := os.environ.get("GROUPDIS_TEST_KERNELS"):
    # tests/test_cuda_on_host.py runs the op tests again with this library as the CPU kernels.
    torch.ops.load_library(library)

needs_gpu = pytest.mark.skipif(
    not (torch.cuda.is_available() and ops.has_kernels(torch.device("cuda"))),
    reason="needs a GPU on which the kernels run",
)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GROUPDIS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def poisoned_memory():
    """New tensors start as NaN, so an element that a kernel fails to write shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
