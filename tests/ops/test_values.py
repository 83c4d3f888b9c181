"""What every op has in common: agreement with float64 over dtypes, sizes, layouts and groupings."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from groupdis import doctor, ops
from tests.ops.cases import (
    DTYPES,
    MATRIX_CASES,
    affordable_rows,
    assert_matches_float64,
    random_operands,
)

every_op = pytest.mark.parametrize("case", MATRIX_CASES, ids=str)
SHAPES = [(0, 5), (4, 0), (1, 1), (31, 33), (33, 31), (1025, 3), (3, 1025), (70, 16)]


@every_op
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sizes(case, dtype, device):
    for rows, width in SHAPES:
        rows = affordable_rows(case, rows)
        groups = torch.randint(5, (rows,), device=device)
        assert_matches_float64(
            partial(case, groups, 7), random_operands(case, rows, width, dtype, device)
        )


LAYOUTS = {
    "transposed": lambda x: x.T.contiguous().T,
    "column_slice": lambda x: torch.cat([x, x], 1)[:, 3 : 3 + x.shape[1]],
    "aligned_slice": lambda x: torch.cat([x, x], 1)[:, :16].contiguous()[:, : x.shape[1]],
    "every_other": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "expanded_rows": lambda x: x[:1].expand_as(x),
    "expanded_columns": lambda x: x[:, :1].expand_as(x),
}


@every_op
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(case, layout, device):
    groups = torch.randint(4, (38,), device=device)[::2]
    for changed in range(case.operands):
        inputs = random_operands(case, 19, 11, torch.float32, device)
        inputs[changed] = LAYOUTS[layout](inputs[changed].detach()).requires_grad_()
        typical = float(case.cancels and layout == "expanded_rows")
        assert_matches_float64(partial(case, groups, 4), inputs, least_typical=typical)


@every_op
def test_gradient_of_a_plain_sum(case, device):
    """Such a gradient arrives expanded from one number, and leaves the other outputs unused."""
    groups = torch.randint(3, (9,), device=device)
    inputs = random_operands(case, 9, 5, torch.float32, device)
    for used in range(len(case(groups, 3, *inputs))):

        def total(*operands, used=used):
            return (case(groups, 3, *operands)[used].sum() + 0 * sum(x.sum() for x in operands),)

        assert_matches_float64(total, inputs, least_typical=float(case.cancels))


GROUPINGS = {
    "one_huge_group": lambda n: (torch.zeros(n, dtype=torch.long), 1),
    "a_group_per_row": lambda n: (torch.randperm(n), n),
    "sorted": lambda n: (torch.arange(n) // 128, n // 128 + 1),
    "unequal_and_empty": lambda n: (torch.rand(n).pow(6).mul(20).long() * 3 + 1, 70),
    "sorted_but_for_the_last": lambda n: ((torch.arange(n) + 1) % max(n, 1) // 16, None),
    "negative_ids": lambda n: (torch.randint(-4, 3, (n,)), None),
    "extreme_ids": lambda n: (torch.tensor([-(2**63), 2**63 - 1, 0])[torch.arange(n) % 3], None),
    "int32": lambda n: (torch.randint(9, (n,), dtype=torch.int32), 9),
}


@pytest.mark.parametrize("case", [case for case in MATRIX_CASES if case.grouped], ids=str)
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_groupings(case, grouping, device):
    for rows in (0, 40, affordable_rows(case, 700)):
        groups, num_groups = GROUPINGS[grouping](rows)
        inputs = random_operands(case, rows, 9, torch.float32, device)
        assert_matches_float64(partial(case, groups.to(device), num_groups), inputs)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_long_batch_of_rows_that_cuda_moves_in_packs(dtype, device):
    """It is also too long for CUDA's own sort."""
    groups = torch.rand(4100, device=device).pow(4).mul(9).long()
    z = torch.randn(4100, 8).to(device, dtype).requires_grad_()
    assert_matches_float64(lambda z: (ops.group_mean(z, groups, 9, leave_out=True),), [z])


@given(
    case=st.sampled_from(MATRIX_CASES),
    ids=st.lists(st.integers(-3, 40), max_size=300),
    width=st.integers(1, 70),
    seed=st.integers(0, 99),
)
def test_any_ids_and_width(case, ids, width, seed):
    torch.manual_seed(seed)
    groups = torch.tensor(ids, dtype=torch.long)
    assert_matches_float64(partial(case, groups, None), random_operands(case, len(ids), width))


@every_op
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_goes_through(case, dtype, device):
    groups = torch.tensor([0, 1, 0, 1], device=device)
    for poisoned in range(case.operands):
        inputs = random_operands(case, 4, 9, dtype, device)
        inputs[poisoned].data[2, 8] = torch.nan
        outputs = case(groups, 2, *inputs)
        assert any(out.isnan().any() for out in outputs)
        apart = all(out[1].isfinite().all() for out in outputs if out.ndim)
        assert apart or case.mixes_groups, "it crossed groups"


def test_the_doctor_finds_every_case_right(device):
    assert [line for line, passed in doctor.check_on(device) if not passed] == []
