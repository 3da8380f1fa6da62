"""The process-wide settings that PyTorch has during a capture."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def for_capture() -> Iterator[None]:
    with ExitStack() as stack:
        # `torch.cond`, and any compiled part of the model, then run as plain Python.
        stack.enter_context(torch.compiler.set_stance("force_eager"))

        # The fast path of the Transformer layers reads their masks, and is one opaque op.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)

        # A cached cast would outlive the capture, or the region that made it.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        stack.callback(torch.clear_autocast_cache)

        # Fake tensors log the traceback of each exception that they then raise.
        log = logging.getLogger("torch._subclasses.fake_tensor")
        log.addFilter(_has_no_exception)
        stack.callback(log.removeFilter, _has_no_exception)
        yield


def _has_no_exception(record: logging.LogRecord) -> bool:
    return not record.exc_info
