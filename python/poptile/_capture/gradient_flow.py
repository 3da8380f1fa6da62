"""Which fake tensors require a gradient in training.

A capture runs with autograd switched off, so this tracks that instead. The compiler differentiates
whatever depends on a parameter; where PyTorch would not, an op reads its operand through `detach`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from poptile._capture.fakes import memory_of
from poptile._capture.held import HeldTensors
from poptile._capture.places import Places
from poptile._capture.saved_tensors import Reader, Readers
from poptile._errors import Error

# Their other operands lend only a shape or a dtype.
_OF_FIRST_OPERAND = {"aten.to", "aten.type_as", "aten.view_as", "aten.reshape_as", "aten.expand_as"}


@dataclass(eq=False)
class _History:
    """It is shared by a tensor and the views that its gradient passes through."""

    requires_grad: bool
    is_leaf: bool
    is_detached_view: bool = False
    # Whether `requires_grad_(False)` has hidden a gradient that the compiler still sees.
    is_frozen: bool = False
    # Whether an op has read it while it required a gradient.
    has_gradient: bool = False
    # It stands for PyTorch's version counter, which `detach` shares and `.data` does not.
    counter: object = field(default_factory=object)


class GradientFlow:
    """Follows `requires_grad` from op to op, by PyTorch's rules."""

    def __init__(self, held: HeldTensors, places: Places, refuse: Callable[[str], Error]) -> None:
        self._held, self._places, self._refuse = held, places, refuse
        # By `id`. Each entry keeps its fake tensor alive.
        self._histories: dict[int, tuple[Tensor, _History]] = {}
        # By memory: a detached view that has got a gradient of its own from a write.
        self._rewritten: dict[int, _History] = {}
        # For each parameter that was frozen after an op had read it, where that was.
        self._frozen_late: dict[str, str] = {}
        self._readers = Readers()
        self._is_in_reentrant_checkpoint = False

    def requires_grad(self, tensor: Tensor) -> bool:
        return self._history(tensor).requires_grad

    def is_leaf(self, tensor: Tensor) -> bool:
        return self._history(tensor).is_leaf or not self.requires_grad(tensor)

    def reaches(self, tensors: Sequence[Tensor]) -> bool:
        """Whether an op on `tensors` would now pass a gradient to any."""
        return torch.is_grad_enabled() and any(map(self.requires_grad, tensors))

    def read(self, tensor: Tensor) -> bool:
        """Notes that an op reads `tensor`, and tells whether it must do so through `detach`."""
        self._history(tensor).has_gradient |= self.reaches([tensor])
        return self._must_detach(tensor)

    def start(self, tensor: Tensor, requires_grad: bool) -> None:
        """Gives a fake tensor a history of its own, as the result of an op."""
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        self._histories[id(tensor)] = tensor, _History(requires_grad and is_inexact, is_leaf=False)

    def note_result(self, op: str, operands: Sequence[Tensor], result: Tensor) -> None:
        memory = memory_of(result)
        base = next((x for x in operands if memory_of(self._held.fake(x)) == memory), None)
        if base is None:
            self.start(result, self.reaches(_differentiable(op, operands)))
        elif op == "aten.detach" or self._must_detach(base):
            history = _History(
                False, False, is_detached_view=True, counter=self._history(base).counter
            )
            self._histories[id(result)] = result, history
        else:
            self._histories[id(result)] = result, self._history(base)

    def note_write(self, target: Tensor, operands: Sequence[Tensor]) -> None:
        history, memory = self._history(target), memory_of(target)
        if self._rewritten.get(memory, history) is not history:
            raise self._refuse(
                "this writes to a tensor whose detached alias has a gradient of its own; clone "
                "the result of `detach` before writing to it"
            )
        if not self.reaches(operands):
            return
        if history.is_leaf and history.requires_grad:
            raise self._refuse(
                "this writes in place to a parameter or another leaf that requires a gradient; "
                "write within torch.no_grad()"
            )
        history.requires_grad = target.is_floating_point() or target.is_complex()
        history.is_leaf = False
        if history.is_detached_view:
            self._rewritten[memory] = history

    def note_data(self, alias: Tensor) -> None:
        """`alias` is another tensor's `.data`."""
        self._history(alias).counter = object()

    def note_reader(self, reader: Reader, tensor: Tensor, is_counted: bool = True) -> None:
        """`reader` may have saved `tensor`; if `is_counted`, along with its version."""
        counter = self._history(tensor).counter if is_counted else None
        self._readers.add(reader, self._held.fake(tensor), counter)

    def take_unaware_readers(self, target: Tensor) -> list[Reader]:
        """The calls whose backward would see a write to `target`, with no error from PyTorch."""
        return self._readers.take_unaware(target, self._history(target).counter)

    @contextmanager
    def reentrant_checkpoint(self) -> Iterator[None]:
        """Within it runs the function of one, which backward runs again if gradients are on."""
        outer = self._is_in_reentrant_checkpoint
        self._is_in_reentrant_checkpoint |= torch.is_grad_enabled()
        try:
            yield
        finally:
            self._is_in_reentrant_checkpoint = outer

    @property
    def is_checkpointed(self) -> bool:
        """Whether PyTorch's backward would run the present op again."""
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        has_hooks = (
            hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
        )
        return has_hooks or self._is_in_reentrant_checkpoint

    def set_requires_grad(self, tensor: Tensor, requires_grad: bool) -> None:
        history, held = self._history(tensor), self._held.get(self._held.fake(tensor))
        if requires_grad == history.requires_grad:
            return
        if history.requires_grad and not history.is_leaf:
            raise self._refuse("only a leaf's requires_grad can be cleared; use detach()")
        if held is not None and held.kind == "parameter":
            if requires_grad and not history.is_frozen:
                raise self._refuse(_fixed(held.name))
            if requires_grad:
                self._frozen_late.pop(held.name, None)
            elif history.has_gradient:
                self._frozen_late[held.name] = self._places.here().line
        history.is_frozen = not requires_grad
        history.requires_grad, history.is_leaf = requires_grad, True

    def check_end(self) -> None:
        """PyTorch drops the gradient of a parameter that is frozen by the time of backward."""
        for name, line in self._frozen_late.items():
            raise Error(_fixed(name), location=line)

    def _must_detach(self, tensor: Tensor) -> bool:
        """Whether the compiler would pass it a gradient that PyTorch now does not."""
        history = self._history(tensor)
        return not torch.is_grad_enabled() if history.requires_grad else history.is_frozen

    def _history(self, tensor: Tensor) -> _History:
        fake = self._held.fake(tensor)
        if id(fake) not in self._histories:
            held = self._held.get(fake)
            with torch._C.DisableTorchFunction():
                requires_grad = held is not None and held.tensor.requires_grad
                if held is not None and not held.tensor.is_leaf:
                    raise self._refuse(
                        f"`{held.name}` was computed from a parameter before forward, so its "
                        "gradient cannot be followed; compute it within forward, or detach it"
                    )
            self._histories[id(fake)] = fake, _History(requires_grad, is_leaf=True)
        return self._histories[id(fake)][1]


def _fixed(parameter: str) -> str:
    return (
        f"forward changes requires_grad of `{parameter}`, but the parameters to train are fixed at "
        "compile time; set it beforehand"
    )


def _differentiable(op: str, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    if op.endswith("_like") or op.startswith("aten.new_"):
        return []
    return operands[:1] if op in _OF_FIRST_OPERAND else operands
