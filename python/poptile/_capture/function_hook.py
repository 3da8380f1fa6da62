"""Takes the calls of `autograd.Function.apply` in a training capture.

`apply` is written in C++, and programs bind it early (`step = Step.apply`), so it cannot be
replaced. But each call looks up the class's `_backward_cls` and then its `forward`, while the
metaclass is free to answer. It answers with a `forward` that records the whole call.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionMeta
from torch.utils.checkpoint import CheckpointFunction

from poptile._capture import custom_gradients
from poptile._capture.tracer import Tracer, active


class _Pending(threading.local):
    """The class that `apply` is about to run, and the grad mode that it will switch off."""

    cls: type | None = None
    is_grad_enabled = False
    # A class whose call is recorded, `setup_context` included.
    done: type | None = None


_pending = _Pending()


@contextmanager
def taking_functions() -> Iterator[None]:
    if "__getattribute__" in vars(FunctionMeta):
        yield
        return
    FunctionMeta.__getattribute__ = _look_up  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del FunctionMeta.__getattribute__
        _pending.cls = _pending.done = None


def _look_up(cls: type, name: str) -> Any:
    tracer = active()
    if tracer is not None and tracer.flow is not None:
        if name == "_backward_cls":
            _pending.cls, _pending.done = cls, None
            _pending.is_grad_enabled = torch.is_grad_enabled()
        elif name == "forward" and cls is _pending.cls:
            _pending.cls = None
            return partial(_apply, tracer, cls, _pending.is_grad_enabled)
        elif name == "setup_context" and cls is _pending.done:
            _pending.done = None
            return lambda *_: None
    return type.__getattribute__(cls, name)


def _apply(
    tracer: Tracer, cls: type[Function], is_grad_enabled: bool, /, *args: Any, **kwargs: Any
) -> Any:
    has_setup = cls.setup_context is not Function.setup_context
    # PyTorch's own context is of no use without autograd.
    args = args if has_setup else args[1:]
    with torch.set_grad_enabled(is_grad_enabled):
        if cls is CheckpointFunction:
            return _checkpoint(tracer, args[0], args[2:])
        result = custom_gradients.function(tracer, cls, args, kwargs)
    _pending.done = cls if has_setup else None
    return result


def _checkpoint(tracer: Tracer, function: Any, args: Sequence[Any]) -> Any:
    """The reentrant form, which gives gradients only if an argument requires one."""
    assert tracer.flow is not None
    has_gradients = tracer.flow.reaches([x for x in args if isinstance(x, Tensor)])
    with torch.set_grad_enabled(has_gradients), tracer.flow.reentrant_checkpoint():
        returned = function(*args)
        # `apply` would detach a result that is one of its arguments.
        outputs = returned if isinstance(returned, tuple) else (returned,)
        views = tuple(x.view_as(x) if isinstance(x, Tensor) else x for x in outputs)
    return views if isinstance(returned, tuple) else views[0]
