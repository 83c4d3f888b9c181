"""The ops as PyTorch sees them: gradcheck, opcheck, autocast, torch.compile, errors and modules."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from groupdis import doctor, nn, ops
from groupdis.ops._cases import CASES
from groupdis.ops._native import instruction_set
from tests.conftest import needs_gpu
from tests.ops.cases import MATRIX_CASES, assert_near, random_operands

every_op = pytest.mark.parametrize("case", MATRIX_CASES, ids=str)
GROUPS = torch.tensor([2, 0, 2, 3, 0])


@every_op
def test_gradcheck(case, device):
    assert torch.autograd.gradcheck(
        partial(case, GROUPS.to(device), 5), random_operands(case, 5, 3, device=device)
    )


def layers(x, *weights):
    x = ops.halving_conv(x, weights[0], weights[1], "silu")
    x = ops.doubling_conv(x, weights[0], weights[2], "leaky_relu", (1, 0))
    x = ops.bias_activation(x, weights[2], "silu").flatten(1)
    return ops.mlp(
        x, [(weights[3], weights[2], "relu", 0.0), (weights[3][:, :2], weights[2], "none", 0.0)]
    )


def layer_inputs(dtype, device):
    shapes = [(2, 2, 3, 2), (5, 2, 4, 4), (5,), (2,), (2, 12)]
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def test_gradcheck_of_layers(device):
    assert torch.autograd.gradcheck(layers, layer_inputs(torch.float64, device), nondet_tol=1e-12)


@every_op
def test_second_derivatives_are_right_or_refused(case, device):
    function, inputs = (
        partial(case, GROUPS.to(device), 5),
        random_operands(case, 5, 3, device=device),
    )
    if case.twice_differentiable:
        assert torch.autograd.gradgradcheck(function, inputs)
        return
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(function(*inputs)[0].sum(), inputs[0], create_graph=True)
    with ops.backend("torch"):
        assert torch.autograd.gradgradcheck(function, inputs, nondet_tol=1e-12)


class KernelCalls(TorchDispatchMode):
    """Keeps the first call of each of our kernels."""

    def __init__(self):
        super().__init__()
        self.first = {}

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        if kernel.namespace == "groupdis" and kernel not in self.first:
            self.first[kernel] = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), args)
        return kernel(*args, **(kwargs or {}))


def calls_made_by(case, device):
    with KernelCalls() as calls:
        doctor.results(case, *doctor.sample(case, torch.float32, device))
    return calls.first


def test_every_kernel_has_a_fake_and_is_reached_by_a_case():
    names = {
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("groupdis::")
    }
    faked = {name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, "Meta")}
    reached = {kernel.name() for case in CASES for kernel in calls_made_by(case, "cpu")}
    assert names - faked == set(), "these have no fake kernel"
    assert names == reached, "no sample case reaches these"
    assert len(set(map(str, CASES))) == len(CASES), "two cases have one name"


@pytest.mark.parametrize("case", CASES, ids=str)
def test_schemas_and_fakes_describe_the_calls_of(case, device):
    calls = calls_made_by(case, device)
    assert calls
    for kernel, arguments in calls.items():
        torch.library.opcheck(kernel, arguments, test_utils=("test_schema", "test_faketensor"))


def kernel_calls(device):
    """Arguments that the cases do not make: keys, odd strides, absent gradients."""
    x, y, z = torch.randn(3, 5, 4, device=device)
    groups, key = GROUPS.to(device), torch.tensor([7], device=device)
    index = torch.ops.groupdis.group_mean(x, groups, 5, False)[1]
    one = torch.ones((), device=device)
    images = torch.randint(256, (4, 1, 3, 3), dtype=torch.uint8, device=device)
    dense = [y[:4], z[0], z[:3], z[4, :3]], [-1.0, 0.5, 0.0, 0.0], [key]
    return {
        "group_mean": (x, groups, -1, False),
        "group_mean_backward": (x, index, True),
        "pool_gaussians": (x.bfloat16(), y.bfloat16(), groups, 5, True),
        "pool_gaussians_backward": (x, y, x, y, groups, index, y, z, False),
        "sample": (x, y, key, z, z, groups, 2, 5, True),
        "sample_backward": (x, y[:, 0], one, None, x, y, z, y, z, index, 2, True, True, True),
        "reconstruction_loss": (x.T, y.T, False, one, True),
        "adversarial_loss": (x[:, ::2], y, None, True),
        "bias_activation_": (x.clone(), y, z[0], -1.0, 0.5, key),
        "bias_activation_backward": (x, y, z[0], 0.2, 0.5, key, True),
        "dense_layers": (x, *dense, True, True, True),
        "dense_layers_backward": (x[:, :3], y[:, :3], x, x.new_ones(55), *dense, True, True),
        "adversarial_game": ([x.view(-1, 1), y.view(-1, 1)], None, one),
        "scale_": (x.clone(), 2 * one),
        "pair_loss": (x, y, groups, 1, 0.5, False, True, one, False, True),
        "compare_fellows": (x, groups, 0.2, -1),
        "compare_fellows_backward": (y, one, x, index, 0.2),
        "standardize": (x, 0.1),
        "standardize_backward": (y, x, 0.1),
        "track_signal_": (*(row.exp() for row in z[:3]), x, y, [1, 3], 0.1, 0.5, 2.0),
        "adam_": (
            [x.clone()],
            [y],
            [],
            [z.clone()],
            [z.square()],
            one,
            [one],
            0.9,
            0.99,
            1e-8,
            0.0,
        ),
        "gather_images_": (
            torch.zeros(5, 1, 3, 3, device=device),
            images,
            groups,
            None,
            None,
            False,
        ),
    }


@pytest.mark.parametrize("name", kernel_calls("cpu"))
def test_opcheck(name, device):
    results = torch.library.opcheck(
        getattr(torch.ops.groupdis, name).default, kernel_calls(device)[name]
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("rows", [False, True])
def test_opcheck_of_convolutions(rows):
    x, parameters = torch.randn(2, 3, 2, 1), [torch.randn(3, 3, 4, 4), torch.randn(3)] * 2
    stack = parameters, [-1.0, 1.0], [2, 1, 5, 2, 10, 5]
    forward = x, *stack, rows, not rows, True
    out, tape = torch.ops.groupdis.conv_layers(*forward)
    calls = {"conv_layers": forward, "conv_layers_backward": (out, x, tape, *stack, True, True)}
    for name, arguments in calls.items():
        results = torch.library.opcheck(getattr(torch.ops.groupdis, name).default, arguments)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("compiler", "num_groups"), [("inductor", 5), ("aot_eager", None)])
def test_one_compiled_graph_of_every_op(compiler, num_groups, device):
    groups = GROUPS.to(device)

    def everything(x, y, z, *weights):
        operands = [x, y, z, y * 0.5, x * 0.5] * 2
        outputs = [
            out for c in MATRIX_CASES for out in c(groups, num_groups, *operands[: c.operands])
        ]
        return sum(out.square().sum() for out in outputs) + layers(*weights).sum()

    inputs = [torch.randn(5, 3).to(device).requires_grad_() for _ in range(3)]
    inputs += layer_inputs(torch.float32, device)
    compiled = torch.compile(everything, fullgraph=True, backend=compiler)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        results = [
            [loss := f(*inputs), *torch.autograd.grad(loss, inputs)] for f in (compiled, everything)
        ]
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, 1e-3 if device.type == "cuda" else 1e-5)


def test_compiled_noise_is_fresh_and_shapes_may_vary(device):
    def draw(mu, groups, count):
        z = ops.sample_pool(mu, mu, groups, 2, count)[0]
        return ops.bias_activation(z, mu[0], "none", 0.5)

    compiled = torch.compile(draw, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows in (12, 20):
        mu = torch.zeros(rows, 4, device=device, requires_grad=True)
        groups = torch.arange(rows, device=device) // 2
        first, second = compiled(mu, groups, rows // 2), compiled(mu, groups, rows // 2)
        assert not torch.equal(first, second)
        first.sum().backward()
        assert mu.grad.isfinite().all()


@every_op
def test_autocast_mixes_dtypes(case, device):
    inputs = random_operands(case, 5, 3, torch.float32, device)
    with torch.autocast(device.type, torch.bfloat16):
        outputs = case(GROUPS.to(device), 5, inputs[0].bfloat16(), *inputs[1:])
    sum(out.float().sum() for out in outputs).backward()
    for actual, expected in zip(outputs, case(GROUPS.to(device), 5, *inputs), strict=True):
        assert_near(actual, expected, 2e-2)
    assert all(x.grad.dtype is torch.float32 for x in inputs)


def test_layers_follow_autocast(device):
    inputs = layer_inputs(torch.float32, device)
    with torch.autocast(device.type, torch.bfloat16):
        out = layers(*inputs)
    out.sum().backward()
    assert out.dtype is torch.bfloat16
    assert_near(out, layers(*inputs), 5e-2)


X, IDS = torch.zeros(3, 2), torch.tensor([0, 1, 1])
BYTES = torch.zeros(2, 1, 4, 4, dtype=torch.uint8)
TAPS = torch.zeros(2, 1, 4, 4)
MISTAKES = [
    (lambda: ops.group_mean(X[0], IDS), r"z must have shape \(N, D\), got \(2,\)"),
    (lambda: ops.group_mean(X.long(), IDS), "z must have dtype .* got torch.int64"),
    (lambda: ops.group_mean(X.tolist(), IDS), "z must be a tensor, got list"),
    (lambda: ops.group_mean(X, IDS[:2]), r"groups must have shape \(3,\)"),
    (lambda: ops.group_mean(X, IDS.float()), "groups must have an integer dtype"),
    (lambda: ops.group_mean(X, IDS.to("meta")), "groups is on device meta"),
    (lambda: ops.group_mean(X, IDS, -1), "num_groups must not be negative"),
    (lambda: ops.reparameterize(X, X[:2]), r"logvar must have shape \(3, 2\)"),
    (lambda: ops.reparameterize(X, X, X.double()), "noise is torch.float64"),
    (lambda: ops.reparameterize(X, X, prior_mu=X), "both prior_mu and prior_logvar"),
    (lambda: ops.sample_pool(X, X, IDS, 3), r"group_dims must lie in \[0, 2\], got 3"),
    (lambda: ops.pool_gaussians(X, X, IDS, "sum"), "rule must be one of"),
    (lambda: ops.reconstruction_loss(X, X.T), "target must have shape"),
    (lambda: ops.reconstruction_loss(X, X.byte()), "target must have dtype"),
    (lambda: ops.discriminator_loss(X, X.to("meta")), "fake_logits is on device meta"),
    (lambda: ops.linear(X, X.T, X[0]), r"weight must have shape \(out, 2\)"),
    (lambda: ops.linear(X, X, None), "bias must be a tensor, got NoneType"),
    (lambda: ops.linear(X, X.double(), X[:, 0].double()), "x is torch.float32, weight is .*64"),
    (lambda: ops.linear(X, X, X[:, 0].half()), "bias is torch.float16"),
    (lambda: ops.linear(X, X.to("meta"), X[:, 0]), "weight is on device meta"),
    (lambda: ops.halving_conv(BYTES / 1, TAPS[:, :0], X[0]), r"shape \(out, 1, 4, 4\)"),
    (lambda: ops.halving_conv(BYTES[:, :, :1] / 1, TAPS, X[0]), "1 x 4 are too small"),
    (lambda: ops.doubling_convs(X, [(TAPS, X[0, :1], "none", (0, 0))], (2, 1, 2)), "as rows"),
    (lambda: ops.pair_loss(X, X, IDS, "angle"), "similarity must be one of"),
    (lambda: ops.pair_loss(X, X[:2], IDS), r"keys must have shape \(3, 2\)"),
    (lambda: ops.compare_fellows(X, IDS, 0), "near must be positive"),
    (lambda: ops.adversarial_losses([(X, X)]), r"shape \(2 N, 1\), got \(3, 2\)"),
    (lambda: ops.track_signal_(*X, X, X, [1], 0.1, 0.1, 2), "add up to 2"),
    (lambda: ops.bias_activation(X, X[0], dropout=1), "dropout must lie in"),
    (lambda: ops.gather_images(BYTES.float(), IDS), "dtype uint8, got torch.float32"),
    (lambda: ops.gather_images(BYTES, IDS, X), r"maps must have shape \(3, 2, 3\)"),
]


@pytest.mark.parametrize("backend", ops.BACKENDS)
@pytest.mark.parametrize(("call", "message"), MISTAKES)
def test_mistakes_are_named(backend, call, message):
    with ops.backend(backend), pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("bad", [-1, 2, 2**40])
def test_an_id_out_of_range_is_named(bad):
    ids = torch.tensor([0, bad, 1])
    calls = {
        "group_mean": lambda: ops.group_mean(X, ids, 2),
        "sample_pool": lambda: ops.sample_pool(X, X, ids, 1, 2),
        "pool_gaussians": lambda: ops.pool_gaussians(X, X, ids, "product", 2),
        "compare_fellows": lambda: ops.compare_fellows(X, ids, 1, 2),
        "gather_images": lambda: ops.gather_images(BYTES, ids),
    }
    for name, call in calls.items():
        with pytest.raises(IndexError, match=rf"{name}.* row 1 has {bad}, outside \[0, 2\)"):
            call()


@needs_gpu
def test_on_cuda_a_bad_id_trips_an_assert():
    code = "import torch, groupdis; ids = torch.tensor([0, 2]).cuda()\n"
    code += "groupdis.ops.group_mean(torch.ones(2, 3).cuda(), ids, 2).cpu()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode != 0
    assert "group_mean: group id out of range" in result.stdout + result.stderr


def test_the_kernels_guard_their_own_memory():
    with pytest.raises(RuntimeError, match="wrong shape"):
        torch.ops.groupdis.sample(X, X[:1], X, None, None, None, 0, -1, False)
    with pytest.raises(RuntimeError, match="wrong dtype"):
        torch.ops.groupdis.group_mean(X, IDS.int(), 2, False)


def test_modules_match_their_functions():
    mu, logvar, noise = torch.randn(3, 5, 4)
    pairs = [
        (nn.GroupMean()(mu, GROUPS), ops.group_mean(mu, GROUPS)),
        (nn.GroupMean(True)(mu, GROUPS), ops.group_mean(mu, GROUPS, leave_out=True)),
        (
            nn.SamplePool(2, True)(mu, logvar, GROUPS, 4, noise),
            ops.sample_fellows(mu, logvar, GROUPS, 2, 4, noise)[:2],
        ),
        (nn.Reparameterize()(mu, logvar, noise), ops.reparameterize(mu, logvar, noise)),
        (
            nn.SamplePool(2)(mu, logvar, GROUPS, 4, noise),
            ops.sample_pool(mu, logvar, GROUPS, 2, 4, noise),
        ),
        (
            nn.PoolGaussians("average")(mu, logvar, GROUPS),
            ops.pool_gaussians(mu, logvar, GROUPS, "average"),
        ),
        (
            nn.ReconstructionLoss("gaussian")(mu, noise),
            ops.reconstruction_loss(mu, noise, "gaussian"),
        ),
        (nn.DiscriminatorLoss()(mu, noise), ops.discriminator_loss(mu, noise)),
        (nn.GeneratorLoss()(mu), ops.generator_loss(mu)),
    ]
    for module, function in pairs:
        torch.testing.assert_close(module, function, rtol=0, atol=0)


@every_op
def test_the_bits_do_not_depend_on_the_number_of_threads(case, device):
    inputs = random_operands(case, 3000, 40, torch.float32, device)
    groups = torch.rand(3000, device=device).pow(4).mul(50).long()
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            outputs = case(groups, 50, *inputs)
            results.append([*outputs, *torch.autograd.grad(outputs, inputs, outputs)])
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    "lower", {"avx512": ["avx2", "default"], "avx2": ["default"]}.get(instruction_set, [])
)
def test_lower_instruction_sets(lower):
    code = f"import groupdis, pytest; assert groupdis.ops._native.instruction_set == {lower!r}\n"
    code += "raise SystemExit(pytest.main(['-qx', 'tests/ops', '-k', 'not cuda']))"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": lower}
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
