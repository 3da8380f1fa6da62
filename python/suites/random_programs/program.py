"""A program, and the Python source that it stands for."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

PRELUDE = '''\
import poptile
import torch
import torch.nn.functional as F


def data(seed, shape, dtype, is_noisy=False):
    generator = torch.Generator().manual_seed(seed)
    if is_noisy:
        return torch.randn(shape, generator=generator, dtype=dtype)
    whole = torch.randint(-6 if dtype.is_signed else 0, 7, shape, generator=generator)
    if dtype.is_floating_point:
        return (whole / 2).to(dtype)
    return whole > 3 if dtype is torch.bool else whole.to(dtype)


def like(source, model):
    """The elements of `source`, again and again, with the type of `model`."""
    copies = -(-model.numel() // max(source.numel(), 1))
    return source.flatten().repeat(copies)[: model.numel()].view(model.shape).to(model.dtype)


def loop(goes_on, steps, first, reads):
    """The last values of `first`. Each function takes the round's number, and the values."""

    def body(i, *values):
        for step in steps:
            values = [like(*pair) for pair in zip(step(i, *values), values)]
        return i + 1, *values

    state = torch.tensor(0), *first
    if poptile.isRunningOnIpu():
        return torch.while_loop(goes_on, body, state)[1:]
    # PyTorch's own loop would compile its body, even for no round. Its results are new tensors,
    # which give all that it `reads` a gradient, if only of zeros.
    state = [like(x, x) for x in state]
    body(*state)
    while goes_on(*state):
        state = body(*state)
    zero = sum(x.flatten()[:0].sum() for x in reads if x.requires_grad)
    return [(x + zero).to(x.dtype) if x.is_floating_point() else x for x in state[1:]]


def loss(*tensors):
    terms = torch.cat([x.flatten() for x in tensors])
    return poptile.identity_loss(terms * (torch.arange(len(terms)) % 5 - 1.5), "sum")
'''
_PRELUDE_CODE = compile(PRELUDE, "<prelude>", "exec")


class Rounding(enum.Enum):
    """What two right implementations of a step have in common."""

    MOVES = enum.auto()
    """It copies elements, so both give the same bits."""

    CHOOSES = enum.auto()
    """Likewise, but its result or its gradient jumps with its operands' values."""

    ADDS = enum.auto()
    """It adds and multiplies, which is exact on numbers of few bits."""

    TRUNCATES = enum.auto()
    """Likewise, but its result jumps with the rounding of what it computes."""

    APPROXIMATES = enum.auto()
    """The last bits may always differ."""


@dataclass(frozen=True)
class Leaf:
    """An input `x0`, a buffer `b0` or a parameter `p0`, and the expression of its first value."""

    name: str
    code: str
    requires_grad: bool = False


@dataclass(frozen=True)
class Step:
    """A statement, which defines the tensor `target` or writes to it."""

    code: str
    target: str
    rounding: Rounding
    is_write: bool

    @cached_property
    def operands(self) -> list[str]:
        return [name for name in names_in(self.code) if self.is_write or name != self.target]


@dataclass(frozen=True)
class Program:
    """It trains if it has `loss_terms`, and then returns its loss after its outputs."""

    leaves: tuple[Leaf, ...]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    loss_terms: tuple[str, ...]

    @cached_property
    def used_leaves(self) -> list[Leaf]:
        used = {*self.outputs, *(name for step in self.steps for name in step.operands)}
        return [leaf for leaf in self.leaves if leaf.name in used]

    @property
    def inputs(self) -> list[Leaf]:
        return [leaf for leaf in self.used_leaves if leaf.name[0] == "x"]

    @cached_property
    def body(self) -> str:
        """The source that follows `PRELUDE`. It defines `Model` and `inputs`."""
        held = [leaf for leaf in self.used_leaves if leaf.name[0] != "x"]
        returned = list(self.outputs)
        if self.loss_terms:
            returned.append(f"loss({', '.join(self.loss_terms)})")
        lines = [
            "class Model(torch.nn.Module):",
            "    def __init__(self):",
            "        super().__init__()",
            *(f"        self.{leaf.name} = {_held(leaf)}" for leaf in held),
            "",
            f"    def forward({', '.join(['self', *(leaf.name for leaf in self.inputs)])}):",
            *(f"        {leaf.name} = self.{leaf.name}" for leaf in held),
            *(f"        {step.code}" for step in self.steps),
            f"        return [{', '.join(returned)}]",
            "\n",
            "inputs = [",
            *(
                f"    {leaf.code},{'  # has a gradient' * leaf.requires_grad}"
                for leaf in self.inputs
            ),
            "]",
        ]
        return "\n".join(lines)

    def instantiate(self) -> tuple[nn.Module, list[Tensor]]:
        """A new module, and new inputs."""
        names = namespace()
        exec(compile(self.body, "<program>", "exec"), names)
        return names["Model"](), names["inputs"]


def names_in(code: str) -> list[str]:
    """The tensors that it mentions."""
    return list(dict.fromkeys(re.findall(r"\b[xbpv]\d+\b", code)))


def namespace() -> dict[str, Any]:
    """The names that a program's code may use."""
    names: dict[str, Any] = {"__name__": "program"}
    exec(_PRELUDE_CODE, names)
    return names


def writable_leaf(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A leaf, and a tensor laid out like `tensor` that passes it a gradient and may be written."""
    leaf = tensor.detach().clone().requires_grad_()
    return leaf, torch.empty_strided(leaf.shape, tensor.stride(), dtype=leaf.dtype).copy_(leaf)


def _held(leaf: Leaf) -> str:
    return f"torch.nn.{'Parameter' if leaf.name[0] == 'p' else 'Buffer'}({leaf.code})"
