"""Tensors without elements."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from poptile._errors import Error
from poptile._tensors import dtype_name

_CPU = torch.device("cpu")

NOT_FIXED = (
    "a tensor whose shape depends on data cannot be kept, nor passed to or from a loop, a branch, "
    "a backward or the host; use all the elements and a mask there"
)


class _Mode(FakeTensorMode):
    """An op on a fake tensor enters its mode, on whichever thread it runs."""

    def __init__(self) -> None:
        # A fallback kernel would find an op's types by running it on zeros.
        super().__init__(allow_fallback_kernels=False)
        self._thread = threading.get_ident()
        self.has_other_threads = False

    def __enter__(self) -> Any:
        self.has_other_threads |= threading.get_ident() != self._thread
        return super().__enter__()


class Fakes:
    """Makes fake tensors. While `mode` is on, PyTorch infers the types of ops on them."""

    def __init__(self) -> None:
        self.mode = _Mode()

    def new(
        self,
        dtype: torch.dtype,
        shape: Sequence[int | torch.SymInt],
        strides: Sequence[int] | None = None,
    ) -> Tensor:
        """It is contiguous unless it is given strides."""
        with on_host():
            if strides is None:
                meta = torch.empty(shape, dtype=dtype, device="meta")
            else:
                meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            return FakeTensor(self.mode, meta, _CPU)

    def like(self, tensor: Tensor) -> Tensor:
        """One with the type and strides of `tensor`, in memory of its own."""
        is_dense = tensor.layout is torch.strided
        return self.new(tensor.dtype, tensor.shape, tensor.stride() if is_dense else None)


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


def is_wrapper(value: object) -> bool:
    """Whether it is a frozen tensor that turns its ops into those of other tensors that it holds,
    as a quantized weight does."""
    if not is_traceable_wrapper_subclass(value) or is_fake(value):
        return False
    with on_host():
        return isinstance(value, Tensor) and not value.requires_grad


def type_of(tensor: Tensor) -> tuple[str, Sequence[int]]:
    """As the native module takes it."""
    if tensor._has_symbolic_sizes_strides:
        raise Error(NOT_FIXED)
    return dtype_name(tensor.dtype), tensor.shape


def describe(tensor: Tensor) -> str:
    """As stage text has it: `f32[2, 3]`."""
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def memory_of(tensor: Tensor) -> int:
    """A key that is the same for tensors that may alias, for as long as one of them lives."""
    return int(getattr(tensor, "_viewed", tensor).untyped_storage()._cdata)


def share_memory(view: Tensor, base: Tensor) -> None:
    """Lets a new fake tensor count as a view, where PyTorch has not made it."""
    vars(view)["_viewed"] = getattr(base, "_viewed", base)


@contextmanager
def on_host() -> Iterator[None]:
    """Within it, real tensors behave as if no capture were running."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield
