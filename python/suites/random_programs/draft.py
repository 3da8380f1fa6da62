"""A program while it is being written: its tensors so far, and ways to get one of a given type."""

from __future__ import annotations

import math
from collections.abc import Sequence
from random import Random

import torch
from torch import Tensor

from suites.random_programs.program import Leaf, Rounding, Step
from suites.random_programs.rehearsal import Rehearsal, Rejected

_FLOATS = [torch.float32, torch.float32, torch.float64]
_OTHERS = [torch.bool, torch.uint8, torch.int32, torch.int64]


class Draft:
    def __init__(self, random: Random, is_training: bool) -> None:
        self.random, self.is_training = random, is_training
        self.leaves: list[Leaf] = []
        self.steps: list[Step] = []
        self.rehearsal = Rehearsal(is_training)
        # The tensors that a step may take, oldest first. Indices are not among them.
        self.pool: list[str] = []
        # Those whose shapes depend on data, which only the steps of their own chain take.
        self.counted: list[str] = []
        # The results of PyTorch's losses. Training needs each to reach the program's own loss, so
        # no step may take or overwrite one.
        self.losses: list[str] = []
        self._dtypes = [*_FLOATS, *_OTHERS, *(_FLOATS if is_training else [torch.float16])]
        # A program has few sizes, so that its tensors often fit each other.
        self._sizes = [1, *random.choices([2, 2, 3, 3, 4, 5, 6, 7], k=4)]
        self._sizes += [0] * (random.random() < 0.2)
        self._sizes += [random.choice([11, 13, 16, 31, 67, 257])] * random.choice([0, 0, 2])

    def __getitem__(self, name: str) -> Tensor:
        return self.rehearsal.tensors[name]

    def size(self) -> int:
        return self.random.choice(self._sizes)

    def shape(self) -> list[int]:
        rank = self.random.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4])
        shape = [self.size() for _ in range(rank)]
        return shape if math.prod(shape) <= 3_000 else self.shape()

    def dtype(self) -> torch.dtype:
        return self.random.choice(self._dtypes)

    def recent(self) -> str:
        """A tensor, most likely one of the last, so that steps form chains."""
        back = int(self.random.expovariate(0.5))
        return self.pool[-1 - back] if back < len(self.pool) else self.random.choice(self.pool)

    def new_leaf(self, shape: Sequence[int], dtype: torch.dtype, role: str | None = None) -> str:
        random, is_float = self.random, dtype.is_floating_point
        if math.prod(shape) > 20_000:
            raise Rejected("an operand is too large")
        role = role or random.choice("xxxbp" if is_float else "xxxb")
        noise = ", True" * (dtype in _FLOATS and random.random() < 0.1)
        is_transposed = len(shape) > 1 and random.random() < 0.05
        stored = [*shape[:-2], shape[-1], shape[-2]] if is_transposed else list(shape)
        code = f"data({random.randrange(1000)}, {stored}, {dtype}{noise}){'.mT' * is_transposed}"
        has_gradient = role == "p" or (role == "x" and is_float and random.random() < 0.8)
        self.pool.append(self._add_leaf(role, code, self.is_training and has_gradient))
        # It is not what the last step made, which the next should take.
        self.pool.insert(random.randrange(len(self.pool)), name := self.pool.pop())
        return name

    def new_indices(self, indices: Tensor) -> str:
        """Code for them: a constant, an input or a buffer, which nothing writes to."""
        code = f"torch.tensor({indices.flatten().tolist()}, dtype={indices.dtype})"
        code += f".view({list(indices.shape)})" * (indices.dim() != 1)
        role = self.random.choice(["x", "b", None])
        return self._add_leaf(role, code, False) if role else code

    def definition(self, code: str, rounding: Rounding) -> Step:
        """The next step, if it gives a new name to this expression."""
        target = f"v{len(self.steps)}"
        return Step(f"{target} = {code}", target, rounding, is_write=False)

    def add(self, step: Step, to: list[str] | None = None) -> None:
        """What it defines goes `to` that list, or else to the pool."""
        try:
            self.rehearsal.add_step(step)
        except Rejected:
            if step.is_write:
                self.rehearsal = rehearsed(self.leaves, self.steps, self.is_training)
            raise
        self.steps.append(step)
        if not step.is_write:
            (self.pool if to is None else to).append(step.target)

    def _add_leaf(self, role: str, code: str, requires_grad: bool) -> str:
        self.leaves.append(leaf := Leaf(f"{role}{len(self.leaves)}", code, requires_grad))
        self.rehearsal.add_leaf(leaf)
        return leaf.name


def rehearsed(leaves: Sequence[Leaf], steps: Sequence[Step], is_training: bool) -> Rehearsal:
    rehearsal = Rehearsal(is_training)
    for leaf in leaves:
        rehearsal.add_leaf(leaf)
    for step in steps:
        rehearsal.add_step(step)
    return rehearsal
