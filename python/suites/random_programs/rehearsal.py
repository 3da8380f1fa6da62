"""Runs steps in PyTorch one at a time, and rejects those that have no one right result.

It also follows which tensors are *exact*: the same to the bit in every right implementation. Only
those may be compared, rounded or chosen from, since there a last bit would change the result.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from suites.random_programs.program import Leaf, Rounding, Step, namespace, writable_leaf

_LARGEST = 10_000
_MOST_ELEMENTS = 6_000
_MOST_AXES = 6


class Rejected(Exception):
    """PyTorch refuses the code, or does not specify its result."""


class Rehearsal:
    def __init__(self, is_training: bool) -> None:
        self.is_training = is_training
        self.tensors: dict[str, Tensor] = {}
        self._names = namespace()
        self._like, self._names["like"] = self._names["like"], self._checked_like
        self._must_be_exact = True
        self._differentiated: list[Tensor] = []
        # For each storage that is not exact, the coarsest precision that has gone into it.
        self._epsilons: dict[int, float] = {}

    def add_leaf(self, leaf: Leaf) -> None:
        tensor = eval(leaf.code, self._names)
        if leaf.requires_grad and leaf.name[0] == "p":
            self._differentiated.append(tensor.requires_grad_())
        elif leaf.requires_grad:
            source, tensor = writable_leaf(tensor)
            self._differentiated.append(source)
        self.tensors[leaf.name] = self._names[leaf.name] = tensor

    def add_step(self, step: Step) -> None:
        """After a write is rejected, the tensors are of no more use."""
        if not self.tensors.keys() >= set(step.operands):
            raise Rejected("an operand is not defined")
        operands = [self.tensors[name] for name in step.operands]
        floats = [x.detach().clone() for x in operands if x.is_floating_point()]
        self._must_be_exact = step.rounding is not Rounding.APPROXIMATES
        try:
            exec(step.code, self._names)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            raise Rejected(str(error)) from None
        result = self._names[step.target]
        _check_range(result.detach(), floats)
        epsilon = max(map(self.epsilon, operands), default=0.0)
        if epsilon or not _keeps_exact(step.rounding, floats, result.detach()):
            jumps = step.rounding in (Rounding.CHOOSES, Rounding.TRUNCATES)
            if jumps or not result.is_floating_point():
                raise Rejected("the result depends on a rounding")
            epsilon = max(epsilon, coarsest([*floats, result]))
            if epsilon > torch.finfo(torch.float32).eps:
                raise Rejected("16-bit floats are too coarse to show a fault")
            self._epsilons[memory_of(result)] = epsilon
        self.tensors[step.target] = result
        if step.is_write and self.is_training:
            self._check_backward()

    def epsilon(self, tensor: Tensor) -> float:
        """0 if it is exact."""
        return self._epsilons.get(memory_of(tensor), 0.0)

    def _checked_like(self, source: Tensor, model: Tensor) -> Tensor:
        """Each value within a loop passes through here, so it is held to the rules of a step."""
        result: Tensor = self._like(source, model)
        floats = [x.detach() for x in (source, result) if x.is_floating_point()]
        _check_range(source.detach(), [])
        _check_range(result.detach(), floats)
        if self._must_be_exact and not all(is_short(x).all() for x in floats):
            raise Rejected("a round of the loop may have rounded")
        return result

    def _check_backward(self) -> None:
        """Autograd finds out only then that a write has destroyed what it needs."""
        try:
            if totals := [x.sum() for x in self.tensors.values() if x.requires_grad]:
                torch.autograd.grad(
                    totals, self._differentiated, retain_graph=True, allow_unused=True
                )
        except RuntimeError as error:
            raise Rejected(str(error)) from None


def memory_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def coarsest(tensors: Iterable[Tensor]) -> float:
    """The largest epsilon of the floats among them."""
    return max((torch.finfo(x.dtype).eps for x in tensors if x.is_floating_point()), default=0.0)


def is_short(tensor: Tensor) -> Tensor:
    """For each element, whether it has so few bits that sums of products of such do not round."""
    largest = 32 if tensor.dtype is torch.float16 else 256
    wide = tensor.double()
    return ((wide * 16).frac() == 0) & (wide.abs() <= largest)


def _keeps_exact(rounding: Rounding, float_operands: list[Tensor], result: Tensor) -> bool:
    if rounding in (Rounding.MOVES, Rounding.CHOOSES) or not result.is_floating_point():
        return True
    if rounding is Rounding.APPROXIMATES:
        return False
    return all(is_short(x).all() for x in [*float_operands, result])


def _check_range(result: Tensor, float_operands: list[Tensor]) -> None:
    if result.numel() > _MOST_ELEMENTS or result.dim() > _MOST_AXES:
        raise Rejected("the result is too large")
    if not (result.double().abs() <= _LARGEST).all():
        raise Rejected("an element is too large, or not a number")
    if result.dtype is torch.uint8 and any(((x < 0) | (x > 255)).any() for x in float_operands):
        raise Rejected("C++ does not define the conversion of a float that is out of range")
