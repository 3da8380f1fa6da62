"""Host tensors whose values are on a device, and are copied when something looks at them.

A stale tensor is the user's own object, with its class swapped for a subclass that notices use.
The first use fetches its values and swaps the class back, so what is used is never special.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from poptile._tensors import write

# What a training loop may ask of each parameter in each step, and what tells nothing of its values.
_METADATA = frozenset(
    {"device", "dim", "dtype", "element_size", "grad", "is_cpu", "is_cuda", "is_floating_point"}
    | {"is_leaf", "layout", "ndim", "nelement", "numel", "requires_grad", "requires_grad_"}
    | {"shape", "size", "__torch_function__", "_fix_weakref", "_is_param"}
)

_LOCK = threading.RLock()
_SOURCES: Any = WeakIdKeyDictionary()


def mark(tensors: Iterable[tuple[Tensor, Callable[[], Tensor]]]) -> None:
    """Says of each tensor that its values are now what its function gives."""
    with _LOCK:
        for tensor, source in tensors:
            _SOURCES[tensor] = source
            if not is_stale(tensor):
                tensor.__class__ = _stale_class(type(tensor))


def is_stale(value: object) -> bool:
    return issubclass(type(value), _Stale)


def refresh(tensors: Iterable[Tensor]) -> None:
    """Fetches the values of those that are stale."""
    with _LOCK, _unobserved():
        for tensor in filter(is_stale, tensors):
            source = _SOURCES[tensor]
            value = source()
            forget([tensor])
            try:
                write(tensor, value)
            except BaseException:
                mark([(tensor, source)])
                raise


def forget(tensors: Iterable[Tensor]) -> None:
    """Leaves them with the values that they have."""
    with _LOCK:
        for tensor in filter(is_stale, tensors):
            tensor.__class__ = type(tensor).__bases__[1]
            del _SOURCES[tensor]


class _Stale:
    __slots__ = ()

    def __getattribute__(self: Any, name: str) -> Any:
        if name not in _METADATA:
            refresh([self])
        return object.__getattribute__(self, name)

    @classmethod
    def __torch_function__(
        cls,
        function: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Any:
        is_property = getattr(function, "__name__", "") in ("__get__", "__set__")
        if getattr(function.__self__ if is_property else function, "__name__", "") in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        # One that hides in an unknown container would bring the call back here for ever.
        refresh(list(filter(is_stale, tree_leaves((args, kwargs)))) or list(_SOURCES))
        return function(*args, **kwargs or {})


@functools.cache
def _stale_class(original: type[Tensor]) -> type[Tensor]:
    return type(original.__name__, (_Stale, original), {"__slots__": ()})


@contextmanager
def _unobserved() -> Iterator[None]:
    """The look may come from a trace or an export, of which the copy is no part."""
    tracing = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            yield
    finally:
        torch._C._set_tracing_state(tracing)  # type: ignore[attr-defined]
