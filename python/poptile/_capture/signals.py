"""Lets a signal handler use the real module while a capture runs.

Python runs a handler on the main thread, between any two steps of what that is doing. If it is
capturing, the handler's own ops would be recorded, and its `state_dict()` would hold fake tensors.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch.utils._python_dispatch import _disable_current_modes

from poptile._capture.shadows import observed_by
from poptile._capture.tracer import activated


@contextmanager
def handled_outside() -> Iterator[None]:
    """Within it, handlers run under PyTorch's settings for this thread as they are now."""
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    is_grad_enabled = torch.is_grad_enabled()

    def outside(handler: Callable[..., object], *arguments: object) -> None:
        with (
            activated(None),
            observed_by(None),
            _disable_current_modes(),
            torch._C._ForceDispatchKeyGuard(*keys),
            torch._C.DisableTorchFunction(),
            torch.set_grad_enabled(is_grad_enabled),
        ):
            handler(*arguments)

    def restore(number: int, wrapper: object, handler: Callable[..., object]) -> None:
        # A handler may have put another in its place.
        if signal.getsignal(number) is wrapper:
            signal.signal(number, handler)

    with ExitStack() as cleanup:
        is_main = threading.current_thread() is threading.main_thread()
        for number in signal.valid_signals() if is_main else ():
            handler = signal.getsignal(number)
            if callable(handler) and handler is not signal.default_int_handler:
                wrapper = partial(outside, handler)
                cleanup.callback(restore, number, wrapper, handler)
                signal.signal(number, wrapper)
        yield
