"""What `as_strided` and its like need of the caller's tensors.

They address memory rather than elements, and on the device every input and weight is contiguous and
starts its memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from poptile._errors import Error


@dataclass(frozen=True)
class LayoutNeeds:
    """Every input must be contiguous, since an op passes its operands' strides to its result."""

    op: str
    at_start: frozenset[int]
    """The inputs that the op addresses from the start of their storage."""

    def check(self, names: Sequence[str], tensors: Sequence[Tensor]) -> None:
        for position, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
            if not tensor.is_contiguous():
                raise Error(
                    f"{self.op} depends on strides, but `{name}` is not contiguous; "
                    "pass it through contiguous()"
                )
            if position in self.at_start and tensor.storage_offset():
                raise Error(not_at_start(self.op, name))


def not_at_start(op: str, name: str) -> str:
    return f"{op} is given a storage offset, but `{name}` does not start its storage; use a clone"
