"""Where in the user's program an op is called: its module, its line and its attributes."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from types import FrameType
from typing import NamedTuple

from torch import nn

from poptile._capture.functions import Origin, origin_of_file

ENTRY = os.path.join(os.path.dirname(__file__), "run.py")


class Place(NamedTuple):
    scope: str
    line: str
    attributes: tuple[tuple[str, str], ...]


class Places:
    """Reads places off the Python stack, so the module needs no hooks."""

    def __init__(self, root: nn.Module) -> None:
        self._paths = {id(module): path for path, module in root.named_modules()}
        # Each name scope, outermost first, with the path of the module that opened it.
        self._names: list[tuple[str, str]] = []
        self._attributes: dict[str, str] = {}
        self._block: dict[str, str] = {}
        self._fixed: tuple[str, str] | None = None

    def here(self) -> Place:
        path, line = self._fixed or self._inspect_stack()
        return Place(self._scope(path), line, tuple((self._attributes | self._block).items()))

    def begin_block(self, stage: int, ipu: int) -> None:
        self._block = {"stage": str(stage), "ipu": str(ipu)}

    @contextmanager
    def named(self, name: str) -> Iterator[None]:
        self._names.append((self._inspect_stack()[0], name))
        try:
            yield
        finally:
            self._names.pop()

    @contextmanager
    def attributed(self, attributes: dict[str, str]) -> Iterator[None]:
        outer = self._attributes
        self._attributes = outer | attributes
        try:
            yield
        finally:
            self._attributes = outer

    @contextmanager
    def fixed(self, path: str, line: str) -> Iterator[None]:
        """For replaying a graph, whose nodes know their places better than the stack does."""
        outer, self._fixed = self._fixed, (path, line)
        try:
            yield
        finally:
            self._fixed = outer

    def _inspect_stack(self) -> tuple[str, str]:
        """The innermost module's path, and the user's innermost line or else that module's."""
        path = line = module_line = None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and (path is None or line is None):
            code = frame.f_code
            if code.co_filename == ENTRY:
                break
            if line is None and not is_library(code.co_filename):
                line = source_line(code.co_filename, frame.f_lineno)
            # A module's hooks run outside its `forward`, but within `_call_impl`.
            if path is None and code.co_name in ("forward", "_call_impl"):
                path = self._paths.get(id(frame.f_locals.get("self")))
                module_line = module_line or source_line(code.co_filename, frame.f_lineno)
            frame = frame.f_back
        return path or "", line or module_line or ""

    def _scope(self, path: str) -> str:
        """`path`, with each name scope after the part that leads to the module that opened it."""
        if not self._names:
            return path
        parts = path.split(".") if path else []
        scope: list[str] = []
        done = 0
        for opener, name in self._names:
            pairs = zip(parts, opener.split("."), strict=False)
            shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            scope += [*parts[done:shared], name]
            done = max(done, shared)
        return ".".join(scope + parts[done:])


def is_library(filename: str) -> bool:
    """Whether the file is Python's, PyTorch's or Poptile's, rather than the model's."""
    return origin_of_file(filename) in (Origin.PYTHON, Origin.FRAMEWORK)


def source_line(filename: str, number: int) -> str:
    """Folders are left out, so that no graph depends on where its model is installed."""
    return f"{os.path.basename(filename)}:{number}"
