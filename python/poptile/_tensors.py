"""Tensors on their way to and from the native module. Contiguous ones are never copied."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from poptile._errors import Error

if TYPE_CHECKING:
    from poptile import _native

_CPU = torch.device("cpu")

DTYPE_NAMES: dict[torch.dtype, str] = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "f8e4m3fn",
    torch.float8_e4m3fnuz: "f8e4m3fnuz",
    torch.float8_e5m2: "f8e5m2",
    torch.float8_e5m2fnuz: "f8e5m2fnuz",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "c64",
    torch.complex128: "c128",
}
DTYPES: dict[str, torch.dtype] = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def dtype_name(dtype: torch.dtype) -> str:
    """The name that stage text gives to `dtype`."""
    try:
        return DTYPE_NAMES[dtype]
    except KeyError:
        raise Error(
            f"the dtype {dtype} is not supported; no quantized, 4-bit or 32-bit complex is"
        ) from None


def to_native(tensor: Tensor) -> tuple[str, Sequence[int], memoryview]:
    """The dtype, shape and row-major bytes of `tensor`. The bytes keep their tensor alive."""
    name = dtype_name(tensor.dtype)
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise Error(f"a tensor must be dense and on the CPU, but is {kind} on {tensor.device}")
    if not is_plain(tensor):
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return name, tensor.shape, _bytes(tensor, tensor.nbytes)


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory has the elements as they are, in row-major order."""
    return tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj())


def has_memory(tensor: Tensor) -> bool:
    """Whether it has strides and an address, which sparse, fake and lazy tensors lack."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return is_dense and not is_wrapper and not torch.nn.parameter.is_lazy(tensor)


def addresses(tensor: Tensor) -> range:
    """Those that the elements lie between."""
    if not has_memory(tensor) or tensor.numel() == 0 or not (start := tensor.data_ptr()):
        return range(0)
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in axes)
    return range(start, start + span * tensor.itemsize)


def overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def memory_between(tensor: Tensor) -> memoryview:
    """The bytes from its first element to its last, which are never copied."""
    return _bytes(tensor, len(addresses(tensor)) or tensor.nbytes)


def _bytes(tensor: Tensor, size: int) -> memoryview:
    if size == 0:
        return memoryview(b"")
    # A subclass that wraps other tensors, and a tensor whose storage was freed, have no bytes.
    end = size + int(tensor.storage_offset()) * tensor.itemsize
    storage = tensor.untyped_storage()
    if storage.device != _CPU or storage.nbytes() < end or not (start := tensor.data_ptr()):
        raise Error(f"a {type(tensor).__name__} of shape {list(tensor.shape)} holds no data")
    # Unlike `Tensor.numpy`, this needs no NumPy, takes any dtype and leaves the storage resizable.
    elements = (ctypes.c_ubyte * size).from_address(start)
    elements.storage = storage  # type: ignore[attr-defined]
    return memoryview(elements)


def write(tensor: Tensor, value: Tensor) -> None:
    """Overwrites a user's tensor, whether it needs gradients or was made in inference mode."""
    with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
        tensor.copy_(value)


def from_native(array: _native.Array) -> Tensor:
    """A tensor that owns the memory of `array`."""
    dtype, shape = DTYPES[array.dtype], array.shape
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(array, dtype=dtype)
    # Reshaped in place rather than viewed, so that the result is no view of a hidden tensor.
    return flat if len(shape) == 1 else flat.resize_(shape)
