"""Shows a capture the attributes that its thread reads, and keeps what it writes private.

Python tells only a class of such reads. So while a capture runs, the classes of the objects that it
watches have hooks. They do nothing for other objects or on other threads, which go on seeing the
real attributes and never a fake tensor.

Outside a capture, the same hooks let a thread redirect the methods that it looks up on modules.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from torch import nn

from poptile._capture.variables import assign
from poptile._guards import MISSING

WEIGHT_TABLES = ("_parameters", "_buffers")

# Whoever gets one of these can reach all attributes without asking for each.
_WHOLE = frozenset({"__dict__", "__getstate__", "__reduce__", "__reduce_ex__"})
# `nn.Module` uses `__dict__` only to find its tables.
_MODULE_SOURCE = nn.Module.__init__.__code__.co_filename
_IMMUTABLE_TYPE = 1 << 8


class Observer(Protocol):
    shadows: dict[int, Shadow]

    def read(self, shadow: Shadow, name: str) -> object:
        """Notes that an attribute is read. Gives its value for this capture, or else `MISSING`."""

    def wrote(self, shadow: Shadow, name: str) -> None:
        """Notes that an attribute is assigned."""

    def read_all(self, shadow: Shadow) -> None:
        """Notes that any attribute may be read or written from now on."""


class Shadow:
    """An object's attributes, as the capturing thread sees them."""

    def __init__(self, owner: object, label: str) -> None:
        self.owner, self.label = owner, label
        self.real: dict[str, Any] = object.__getattribute__(owner, "__dict__")
        self.before = dict(self.real)
        self.written: dict[str, Any] = {}
        """An attribute that is deleted is `MISSING`."""
        self.tables: dict[str, dict[str, Any]] = {}
        """Private copies of a module's tables of weights."""
        self.is_open = False
        """Whether the thread has got hold of `real`, so that its writes go there."""

    def path(self, name: str) -> str:
        return f"{self.label}.{name}" if self.label else name

    def open(self) -> None:
        self.is_open = True
        self.real.update(self.tables)
        for name, value in self.written.items():
            assign(self.real, name, value)


Redirect = Callable[[Any, str, Any], object]
"""Takes an object, the name of an attribute and its value. Gives what the thread gets instead."""


class _Current(threading.local):
    observer: Observer | None = None
    redirect: Redirect | None = None


_current = _Current()
# The shadows of all captures in progress, which may nest.
_live: list[dict[int, Shadow]] = []
# For each class that has hooks, how many need them, and what takes them away.
_hooked: dict[type, tuple[int, ExitStack]] = {}
_hooking = threading.RLock()


@contextmanager
def observed_by(observer: Observer | None) -> Iterator[None]:
    """Within it, this thread's reads and writes go to `observer`; with `None`, to the objects."""
    outer, _current.observer = _current.observer, observer
    _live.append({} if observer is None else observer.shadows)
    try:
        yield
    finally:
        _live.pop()
        _current.observer = outer


@contextmanager
def redirected(redirect: Redirect | None) -> Iterator[None]:
    """Within it, what this thread reads of modules goes through `redirect`; with `None`, not."""
    with ExitStack() as cleanup:
        if redirect is not None:
            install_hooks(nn.Module, cleanup)
        cleanup.callback(setattr, _current, "redirect", _current.redirect)
        _current.redirect = redirect
        yield


def can_be_shadowed(cls: type) -> bool:
    """Whether its instances keep their attributes in a dict, and all reads would reach the hook."""
    getter: object = cls.__getattribute__
    is_plain = getter in (object.__getattribute__, _get)
    return is_plain and bool(cls.__dictoffset__) and not cls.__flags__ & _IMMUTABLE_TYPE


def install_hooks(cls: type, cleanup: ExitStack) -> None:
    """Gives the class hooks until `cleanup` closes, unless it has or inherits them."""
    with _hooking:
        owner = next((base for base in cls.__mro__ if "__getattribute__" in vars(base)), cls)
        if owner not in _hooked:
            owner, undo = cls, ExitStack()
            replace(cls, "__getattribute__", _get, undo)
            replace(cls, "__setattr__", _setter(cls.__setattr__), undo)
            replace(cls, "__delattr__", _deleter(cls.__delattr__), undo)
            _hooked[cls] = 0, undo
        _count_users(owner, 1)
    cleanup.callback(_count_users, owner, -1)


def _count_users(cls: type, change: int) -> None:
    with _hooking:
        count, undo = _hooked.pop(cls)
        if count + change:
            _hooked[cls] = count + change, undo
        else:
            undo.close()


def replace(owner: object, name: str, value: object, cleanup: ExitStack) -> None:
    """Sets an attribute of a class or of a Python module until `cleanup` closes."""
    if name in vars(owner):
        cleanup.callback(setattr, owner, name, vars(owner)[name])
    else:
        cleanup.callback(delattr, owner, name)
    setattr(owner, name, value)


def _get(self: object, name: str) -> Any:
    observer = _current.observer
    if observer is None or (shadow := observer.shadows.get(id(self))) is None:
        found = object.__getattribute__(self, name)
        return found if _current.redirect is None else _current.redirect(self, name, found)
    if name in shadow.tables:
        return shadow.tables[name]
    if name in shadow.written:
        if shadow.is_open:
            return object.__getattribute__(self, name)
        if (value := shadow.written[name]) is MISSING:
            raise AttributeError(name)
        return value
    _current.observer = None
    try:
        value = MISSING
        if name not in _WHOLE:
            value = observer.read(shadow, name)
        elif not shadow.is_open and sys._getframe(1).f_code.co_filename != _MODULE_SOURCE:
            observer.read_all(shadow)
            shadow.open()
    finally:
        _current.observer = observer
    if value is not MISSING:
        return value
    for table in shadow.tables.values():
        if name in table and not hasattr(type(self), name):
            return table[name]
    return object.__getattribute__(self, name)


def _setter(original: Callable[..., None]) -> Callable[[object, str, object], None]:
    def set_attribute(self: object, name: str, value: object) -> None:
        observer = _current.observer
        if observer is None or (shadow := observer.shadows.get(id(self))) is None:
            original(self, name, value)
            _note_foreign_write(self, name)
            return
        # The class decides where the value goes. If that is the object's dict, it moves on at once.
        observer.wrote(shadow, name)
        old = shadow.real.get(name, MISSING)
        original(self, name, value)
        if (new := shadow.real.get(name, MISSING)) is not old or value is old:
            shadow.written[name] = new
            if not shadow.is_open:
                assign(shadow.real, name, old)

    return set_attribute


def _deleter(original: Callable[..., None]) -> Callable[[object, str], None]:
    def delete_attribute(self: object, name: str) -> None:
        observer = _current.observer
        shadow = None if observer is None else observer.shadows.get(id(self))
        if shadow is None:
            original(self, name)
            _note_foreign_write(self, name)
        elif shadow.is_open or (name not in shadow.real and name not in shadow.written):
            original(self, name)
        else:
            # This fails, as `del` does, if the attribute has been deleted already.
            getattr(self, name)
            shadow.written[name] = MISSING

    return delete_attribute


def _note_foreign_write(owner: object, name: str) -> None:
    """What another thread assigns meanwhile is not the doing of `forward`, and must stay."""
    for shadows in list(_live):
        if (shadow := shadows.get(id(owner))) is not None:
            assign(shadow.before, name, shadow.real.get(name, MISSING))
