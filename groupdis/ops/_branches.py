"""Lets the independent parts of a CUDA graph run side by side.

A small kernel leaves most of a GPU idle, so a graph takes as long as its longest chain of them.
The kernels and their results stay the same. Autograd runs each backward pass where the forward
pass ran, so a branch serves both.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# Work on more values fills the GPU by itself, and a branch would keep their memory from reuse.
_MOST_VALUES = 1 << 23
_sides: dict[torch.cuda.Stream, Sequence[torch.cuda.Stream]] = {}


@contextmanager
def branching(main: torch.cuda.Stream, sides: Sequence[torch.cuda.Stream]) -> Iterator[None]:
    """Inside the block, work on the stream `main` may branch off to the first half of `sides`, and
    work on each of those to one of the second half.
    """
    firsts, seconds = sides[: len(sides) // 2], sides[len(sides) // 2 :]
    added = {main: firsts} | {a: [b] for a, b in zip(firsts, seconds, strict=True)}
    _sides.update(added)
    try:
        yield
    finally:
        for stream in added:
            del _sides[stream]


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class Branches:
    """`with Branches() as aside:` gives `aside(function, *arguments)`, whose result must not be
    used before the block ends. Outside `branching`, it is a plain call.
    """

    def __enter__(self) -> Self:
        active = not torch.compiler.is_compiling() and _sides
        self.sides: Sequence[torch.cuda.Stream] = ()
        if active:
            self.main = torch.cuda.current_stream()
            self.sides = _sides.get(self.main, ())
        self.taken = 0
        return self

    def __call__[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """`arguments` must hold every tensor that `function` reads and that the step will free."""
        if not self.sides or any(t.numel() > _MOST_VALUES for t in _tensors(arguments)):
            return function(*arguments)
        side = self.sides[self.taken % len(self.sides)]
        self.taken += 1
        side.wait_stream(self.main)
        with torch.cuda.stream(side):
            result = function(*arguments)
        for tensor in _tensors(arguments):
            tensor.record_stream(side)
        for tensor in _tensors(result):
            tensor.record_stream(self.main)
        return result

    def __exit__(self, *error: Any) -> None:
        for side in self.sides[: self.taken]:
            self.main.wait_stream(side)
