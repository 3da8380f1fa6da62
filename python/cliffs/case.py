"""An op at a real size, and the modules that run it forwards and backwards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import poptile
import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Integers:
    """An operand that takes no gradient. No cost depends on its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.int64


#: A shape stands for a tensor of floats.
Operand = tuple[int, ...] | Integers


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Tensor]
    operands: Sequence[Operand]
    #: The multiply-adds of the forward pass.
    macs: int = 0
    #: The functions that each element of the largest tensor must go through, by their names in
    #: `bound.CYCLES`, each with the number of times.
    steps: tuple[tuple[str, float], ...] = ()
    #: Whether it reads only as much of its first operand as it gives, as a lookup does.
    is_sparse: bool = False
    has_gradient: bool = True
    #: Gives a result of the same type, if `function` cannot run without values.
    stand_in: Callable[..., Tensor] | None = None

    def tensors(self, dtype: torch.dtype, device: str = "cpu") -> list[Tensor]:
        return [
            torch.zeros(x.shape, dtype=x.dtype, device=device)
            if isinstance(x, Integers)
            else torch.zeros(x, dtype=dtype, device=device)
            for x in self.operands
        ]

    def result(self, dtype: torch.dtype) -> Tensor:
        """Its shape and dtype alone."""
        return (self.stand_in or self.function)(*self.tensors(dtype, "meta"))

    def report(self, dtype: torch.dtype, backward: bool, chip: str) -> dict[str, Any]:
        """Compiles it, or a step of gradient descent on all its floats."""
        options, tensors = poptile.Options().target(chip), self.tensors(dtype)
        if not backward:
            return (
                poptile.inferenceModel(_Forward(self.function), options).review(*tensors).report()
            )
        model, result = _Step(self.function, tensors), self.result(dtype)
        executor = poptile.trainingModel(model, options, torch.optim.SGD(model.parameters(), 0.1))
        integers = [x for x in tensors if not x.is_floating_point()]
        return executor.review(torch.zeros(result.shape, dtype=result.dtype), *integers).report()


class _Forward(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *operands: Tensor) -> Tensor:
        return self.function(*operands)


class _Step(nn.Module):
    def __init__(self, function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.function, self.are_floats = function, [x.is_floating_point() for x in tensors]
        self.floats = nn.ParameterList(x for x in tensors if x.is_floating_point())

    def forward(self, gradient: Tensor, *integers: Tensor) -> Tensor:
        floats, others = iter(self.floats), iter(integers)
        result = self.function(*(next(floats if x else others) for x in self.are_floats))
        return poptile.identity_loss(result * gradient, "sum")
