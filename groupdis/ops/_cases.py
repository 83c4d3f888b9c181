"""Sample calls of every op, which `groupdis doctor` and the generic op tests both run.

Each family's file adds its own with `add_cases`. They draw no noise, so that a kernel and its twin
can be compared.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor


@dataclass
class Case:
    """An op as a function `call(groups, num_groups, *operands)` of float tensors.

    `operands` is the number of matrices (N, D) that it takes. It is then tested at every size,
    layout and dtype, and must be differentiable in each. Any other op gives its operands' shapes.
    `groups` holds an id for each row of the first operand.
    """

    name: str
    operands: int | Sequence[tuple[int, ...]]
    call: Callable[..., Any]
    _: KW_ONLY
    heading: str = ""  # the doctor's line that it counts toward, if that is not `name`
    measures: int = 0  # how many results, at the end, have no gradient
    grouped: bool = False  # it is worth trying with every kind of ids
    quadratic: bool = False  # it costs the square of N
    cancels: bool = False  # terms of size 1 cancel when rows, or their gradients, are all alike
    mixes_groups: bool = False  # a row of a result depends on the rows of other groups
    twice_differentiable: bool = False

    def __str__(self) -> str:
        return self.name

    def shapes(self, rows: int, width: int) -> Sequence[tuple[int, ...]]:
        """Return the operands' shapes, which are (rows, width) unless the case has its own."""
        return [(rows, width)] * self.operands if isinstance(self.operands, int) else self.operands

    def results(self, groups: Tensor, num_groups: int | None, *operands: Tensor) -> tuple:
        result = self.call(groups, num_groups, *operands)
        return tuple(result) if isinstance(result, tuple) else (result,)

    def __call__(self, groups: Tensor, num_groups: int | None, *operands: Tensor) -> tuple:
        """Return the results without the measures."""
        results = self.results(groups, num_groups, *operands)
        return results[: len(results) - self.measures]


CASES: list[Case] = []


def add_cases(*cases: Case) -> None:
    CASES.extend(cases)
