"""GPUs on which the kernels do not run, and TF32. Fake tensors stand in for a GPU's."""

import subprocess
import sys
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from groupdis import GroupAAE, doctor, ops
from groupdis.ops import _gpus
from groupdis.ops._cases import CASES
from tests.test_op_integration import KernelCalls
from tests.trainers import tiny


@pytest.fixture
def gpu(monkeypatch):
    """Gives a function that sets what a launch returns, and returns the list of launches."""

    def stand_in(code, card=(8, 6)):
        launches = []
        monkeypatch.setattr(_gpus, "_why_not_loaded", "")
        monkeypatch.setattr(_gpus, "_launch", lambda *a: launches.append(a) or (code, "its text"))
        answers = {"device": nullcontext(), "current_stream": SimpleNamespace(cuda_stream=0)}
        answers |= {"is_available": True, "device_count": 1, "current_device": 0}
        answers |= {"get_device_capability": card, "get_device_name": "Card"}
        cuda = {name: lambda *_, answer=answer: answer for name, answer in answers.items()}
        seen = SimpleNamespace(**vars(torch) | {"cuda": SimpleNamespace(**cuda)})
        for module in (_gpus, doctor, ops._backend):
            monkeypatch.setattr(module, "torch", seen)
        return launches

    def forget():
        _gpus.obstacle.cache_clear()
        _gpus._checked.cache_clear()

    forget()
    yield stand_in
    forget()


@pytest.mark.parametrize(
    ("code", "card", "advice"),
    [
        (35, (8, 6), "update the driver"),
        (209, (7, 0), "TORCH_CUDA_ARCH_LIST=7.0"),
        (209, (6, 1), "need compute capability 7.0, and it has 6.1"),
        (999, (8, 6), "a trial launch failed .its text"),
    ],
)
def test_the_warning_and_the_doctor_say_why_and_what_to_do(gpu, code, card, advice):
    gpu(code, card)
    with pytest.warns(UserWarning, match=f"plain PyTorch on cuda:0.*{advice}"):
        assert not ops.has_kernels(torch.device("cuda"))
    assert f"Card, on plain PyTorch, not our kernels: {_gpus.obstacle(0)}" in doctor.describe()


def test_the_doctor_does_not_compare_a_twin_with_itself(gpu, monkeypatch):
    monkeypatch.setattr(doctor, "check_on", lambda device: [device.type])
    gpu(35)
    assert list(doctor.check()) == ["cpu"]
    _gpus.obstacle.cache_clear()
    gpu(0)
    assert list(doctor.check()) == ["cpu", "cuda"]


def test_a_build_without_the_kernels_gives_its_reason(monkeypatch):
    monkeypatch.setattr(_gpus.build, "cuda_architectures", "")
    monkeypatch.setattr(_gpus.build, "why_no_cuda", "no nvcc was found")
    assert "because no nvcc was found. To get them" in _gpus._load()[1]
    assert "none, because no nvcc was found" in doctor.describe()


@pytest.mark.skipif(not _gpus._library, reason="needs the CUDA kernels")
def test_the_real_probe_reports_a_launch_that_fails():
    code, text = _gpus._launch(9999, 0)
    assert code != 0
    assert "driver" in text or "device" in text


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a torch with CUDA")
@pytest.mark.parametrize("code", [0, 209])
def test_one_launch_decides_for_every_op_and_warns_once(gpu, code):
    launches = gpu(code)
    with warnings.catch_warnings(record=True) as said, FakeTensorMode(), torch.no_grad():
        warnings.simplefilter("always")
        for case in (case for case in CASES if isinstance(case.operands, int)):
            groups = torch.zeros(6, dtype=torch.long, device="cuda")
            operands = [torch.zeros(6, 4, device="cuda") for _ in range(case.operands)]
            with KernelCalls() as calls:
                case(groups, 2, *operands)
            assert bool(calls.first) == (code == 0)
    assert len(launches) == 1
    assert sum("plain PyTorch" in str(warning.message) for warning in said) == (code != 0)


def test_the_probe_is_not_traced_by_the_compiler(gpu):
    launches = gpu(0)
    function = torch.compile(lambda x: x + _gpus.runs_kernels(0), fullgraph=True, backend="eager")
    assert function(torch.zeros(())) == 1
    assert len(launches) == 1


def test_training_encoding_and_decoding_do_without_tf32():
    seen = []

    def watched(model):
        for part in (model.encoder, model.decoder):
            part.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.allow_tf32))
        return model

    trainer = tiny(steps=1)
    watched(trainer.model)
    trainer.fit(progress=False)
    model, trained = watched(GroupAAE((1, 8, 8)).to("meta")), len(seen)
    model.decode(*model.encode(torch.zeros(2, 1, 8, 8, dtype=torch.uint8)))
    assert len(seen) - 2 == trained > 0
    assert not any(seen)
    assert torch.backends.cudnn.allow_tf32


def test_tf32_is_also_off_beside_torchs_newer_switches():
    code = """if True:
        from groupdis._boundary import torch, without_tf32
        cudnn = torch.backends.cudnn
        cudnn.rnn.fp32_precision = "ieee"
        with without_tf32():
            print(cudnn.conv.fp32_precision)
        print(cudnn.conv.fp32_precision)"""
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"ieee", b"tf32"]
