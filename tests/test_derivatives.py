"""No kernel hides anything from autograd."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

from groupdis import GroupAAE, data, nn, ops
from groupdis.models import base
from tests.ops.cases import MATRIX_CASES, assert_near, random_operands
from tests.test_op_integration import GROUPS, layer_inputs, layers
from tests.trainers import CNN, IMAGES, LABELS, MLP


def as_one_function(case):
    if case == "layers":
        x, *rest = layer_inputs(torch.float64, "cpu")
        return lambda x: layers(x, *rest), x.detach()
    x, *rest = random_operands(case, 5, 3)
    return lambda x: case(GROUPS, 5, x, *rest)[0], x.detach()


@pytest.mark.parametrize("case", [*MATRIX_CASES, "layers"], ids=str)
def test_forward_mode_and_transforms_agree_with_the_kernels_backward_pass(case):
    function, x = as_one_function(case)
    jacobian, tangent = torch.autograd.functional.jacobian(function, x), torch.randn_like(x)
    expected = torch.tensordot(jacobian, tangent, x.ndim)
    assert_near(torch.func.jacrev(function)(x), jacobian, 1e-9)
    with torch.no_grad():
        assert_near(torch.func.jvp(function, (x,), (tangent,))[1], expected, 1e-9)
        with forward_ad.dual_level():
            dual = function(forward_ad.make_dual(x, tangent))
            assert_near(forward_ad.unpack_dual(dual).tangent, expected, 1e-9)


@pytest.mark.parametrize("network", [CNN, MLP])
def test_encode_and_decode_are_differentiable_in_an_input_that_asks(network, monkeypatch):
    monkeypatch.setitem(base._RUN_VALUES, "cpu", 1)  # each image in a run of its own
    model = GroupAAE((1, 4, 4), 3, 2, network=network).double().eval()
    images = (0.1 + 0.8 * torch.rand(2, 1, 4, 4, dtype=torch.float64)).requires_grad_()
    instance, group = model.encode(images.detach())
    assert not instance.requires_grad
    assert not model.decode(instance, group).requires_grad
    assert torch.autograd.gradcheck(model.encode, images)
    assert torch.autograd.gradcheck(partial(model.decode, group=group), instance.requires_grad_())


@pytest.mark.parametrize(
    "normalise", [torch.nn.utils.spectral_norm, torch.nn.utils.parametrizations.spectral_norm]
)
def test_a_reparametrised_layer_of_a_stack_trains(normalise):
    mlp = nn.MLP(4, 1, nn.Network(hidden=(8,)))
    normalise(mlp[0])
    mlp(torch.randn(5, 4)).sum().backward()
    assert all(parameter.grad.any() for parameter in mlp.parameters())


def test_a_batch_that_was_overwritten_is_not_differentiated():
    feed, weight = data.Feed(data.GroupedImages(IMAGES, LABELS)), torch.ones(1, requires_grad=True)
    loss = sum((feed.load(step).images * weight).sum() for step in range(2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_optimisers_state_is_marked_as_written():
    weight, grad, mean, square = (torch.ones(3) for _ in range(4))
    ops.adam_([weight], [grad], [], [mean], [square], torch.ones(()), torch.ones(()))
    assert [tensor._version for tensor in (weight, grad, mean, square)] == [1, 0, 1, 1]
