"""Functions that are called around every compile."""

from collections import OrderedDict
from collections.abc import Callable

from torch.utils.hooks import RemovableHandle

from poptile._errors import Error


class Hooks:
    """Functions without arguments, which are called in the order in which they were added."""

    def __init__(self) -> None:
        # A handle refers to this weakly, which a plain dict does not allow.
        self._functions: OrderedDict[int, Callable[[], object]] = OrderedDict()

    def add(self, hook: Callable[[], object]) -> RemovableHandle:
        if not callable(hook):
            raise Error(f"a compile hook must be callable, but is {hook!r}")
        handle = RemovableHandle(self._functions)
        self._functions[handle.id] = hook
        return handle

    def call(self) -> None:
        # A hook may remove itself.
        for hook in list(self._functions.values()):
            hook()


pre_compile = Hooks()
post_compile = Hooks()


def registerPreCompileHook(hook: Callable[[], object]) -> RemovableHandle:
    """Calls `hook()` before each compile, until the handle's `remove()`."""
    return pre_compile.add(hook)


def registerPostCompileHook(hook: Callable[[], object]) -> RemovableHandle:
    """Calls `hook()` after each compile that succeeds, until the handle's `remove()`."""
    return post_compile.add(hook)
