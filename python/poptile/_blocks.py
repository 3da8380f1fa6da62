"""Marks where a model goes on to another chip. On the CPU they do nothing."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch import nn

from poptile._capture.tracer import active
from poptile._errors import Error
from poptile._strategies import checked_ipu

_Module = TypeVar("_Module", bound=nn.Module)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Block:
    """A context in which a block begins. It holds for all later ops, until the next begins."""

    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        if user_id is not None and not isinstance(user_id, str):
            raise Error(f"a block's id must be a string, but is {user_id!r}; pass a chip as ipu_id")
        self._user_id = user_id
        self._ipu_id = None if ipu_id is None else checked_ipu(ipu_id)

    @staticmethod
    def useAutoId() -> None:
        """Numbers the blocks without an id from "0" again, as each capture does at its start."""
        if (tracer := active()) is not None:
            tracer.placer.next_id = 0

    def __enter__(self) -> None:
        if (tracer := active()) is not None:
            try:
                tracer.places.begin_block(*tracer.placer.place(self._user_id, self._ipu_id))
            except Error as error:
                raise tracer.refuse(error.message) from None

    def __exit__(self, *exception: object) -> None:
        pass


class _Hook:
    """Begins a block before a module runs. Unlike a closure, it can be copied and pickled."""

    def __init__(self, block: Block) -> None:
        self._block = block

    def __call__(self, module: nn.Module, arguments: object) -> None:
        self._block.__enter__()


def BeginBlock(
    layer_to_call: _Module, user_id: str | None = None, ipu_id: int | None = None
) -> _Module:
    """Makes a block begin whenever this module is called, and returns the same module."""
    if not isinstance(layer_to_call, nn.Module):
        kind = type(layer_to_call).__name__
        raise Error(f"BeginBlock takes a torch.nn.Module, not a {kind}; use BlockFunction")
    hook = _Hook(Block(user_id, ipu_id))
    _remove_own_block(layer_to_call)
    layer_to_call.register_forward_pre_hook(hook, prepend=True)
    return layer_to_call


def BlockFunction(
    user_id: str | None = None, ipu_id: int | None = None
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """A decorator that makes a block begin whenever the function is called."""
    block = Block(user_id, ipu_id)

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def in_block(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with block:
                return function(*args, **kwargs)

        return in_block

    return decorate


def removeBlocks(module: nn.Module) -> None:
    """Undoes `BeginBlock` on a module and on all within it."""
    for part in module.modules():
        _remove_own_block(part)


def _remove_own_block(module: nn.Module) -> None:
    hooks = module._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if isinstance(hook, _Hook)]:
        del hooks[key]
