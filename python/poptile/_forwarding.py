"""Looks attributes up on the user's module, and says when that runs the model on the host."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from poptile._logging import log_once


def forwarded(executor: object, module: nn.Module, name: str) -> Any:
    """The attribute `name` of `module`, as `executor` offers it."""
    value = getattr(module, name)
    if not inspect.ismethod(value):
        return value

    def warn() -> None:
        log_once(
            f"`{name}` is a method of {type(module).__name__}, so it runs the model on the host, "
            "with PyTorch. Only a call of the executor itself runs on the device"
        )

    @functools.wraps(value)
    def method(*args: object, **kwargs: object) -> object:
        if name == "forward":
            warn()
        with _on_any_forward(module, warn):
            result = value(*args, **kwargs)
        # Otherwise `inferenceModel(model).float()` would quietly be a model on the host.
        return executor if result is module else result

    return method


def _on_any_forward(module: nn.Module, action: Callable[[], None]) -> Any:
    """A context in which this thread's calls of `module` or of its parts cause `action`."""
    parts = {id(part) for part in module.modules()}
    thread = threading.get_ident()

    def hook(called: nn.Module, args: object) -> None:
        if id(called) in parts and threading.get_ident() == thread:
            action()

    # A hook on the module itself would be there for its methods to copy or to save.
    return register_module_forward_pre_hook(hook)
