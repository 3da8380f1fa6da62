"""Finds the Python state that `forward` reads and changes.

What it reads becomes the program's guards. What it changes is undone, since a capture is no call,
and becomes the program's effects.

Reads of attributes are seen as they happen. Reads of containers, globals and closures are not. So a
container that `forward` reaches counts whole, and a function counts with each name in its code.
"""

from __future__ import annotations

import argparse
import array
import functools
import io
import pickle
import random
import sys
import threading
import types
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as nn_module

from poptile._capture import shadows, variables
from poptile._capture.fakes import is_fake
from poptile._capture.functions import Names, Origin, names_in, origin_of_file, origin_of_module
from poptile._capture.shadows import WEIGHT_TABLES, Shadow
from poptile._capture.variables import Change, assign, refill
from poptile._guards import MISSING, Binding, Contents, Guards, Probe, Slot, is_equal, items_of

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype})
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
# The standard library's classes that hold a user's values. Its others, such as loggers and locks,
# keep state that is none of the model's.
_HOLDERS = (types.SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap)
_GLOBAL_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
# The methods that run without their name in the caller's code.
_IMPLICIT = frozenset({"__init__", "__post_init__", "forward", "backward", "setup_context"})
_OPERATORS = frozenset(
    {"__call__", "__getattr__", "__getitem__", "__iter__", "__len__", "__bool__", "__next__"}
    | {"__enter__", "__exit__", "__float__", "__int__", "__index__", "__mul__", "__rmul__"}
)


class Watch:
    """The Python state of one capture."""

    def __init__(self, root: nn.Module, modes: Mapping[int, bool]) -> None:
        """`modes` has the mode that each module is to run in, by its `id`."""
        self.shadows: dict[int, Shadow] = {}
        self.bindings: dict[int, Binding] = {}
        self.modes_read: dict[int, tuple[str, nn.Module]] = {}
        self.attributes_read: dict[str, object] = {}
        """By path, the value that each had at first. Parameters and buffers are among them."""
        self.arrays: list[np.ndarray[Any, Any]] = []
        self.builtins: dict[int, str] = {}
        """By `id`, the label of each function of Python or PyTorch that a variable holds."""
        self.volatile: str | None = None
        """The label of state that changes in ways that cannot be seen or undone."""
        self.reads_clock = False
        self.on_update: Callable[[str], None] = lambda _: None
        """It gets the path of an attribute that is assigned after it has been read."""
        self._root, self._modes = root, modes
        self._slots: dict[Hashable, Slot] = {}
        self._assigned: dict[Hashable, tuple[Slot, Callable[[Any], None]]] = {}
        self._contents: dict[int, Contents] = {}
        # The lists that code only appends to, each with its label and its length at first.
        self._logs: dict[int, tuple[str, list[object], int]] = {}
        self._fixed_contents: list[Contents] = []
        self._probes: list[Probe] = []
        self._generators: list[Probe] = []
        self._seen: dict[Hashable, object] = {}
        self._pending: list[tuple[str, object]] = []
        self._cleanup = ExitStack()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """On exit, all that was changed within it is put back."""
        with self._cleanup:
            shadows.install_hooks(nn.Module, self._cleanup)
            with shadows.observed_by(None):
                self._add_model()
            try:
                with shadows.observed_by(self):
                    yield
            finally:
                with shadows.observed_by(None):
                    self._undo()

    def visit(self, label: str, value: object) -> None:
        """Watches what can be reached from a value that `forward` may use."""
        self._pending.append((label, value))
        with shadows.observed_by(None):
            self._drain()

    def knows(self, value: object) -> bool:
        """Whether it has been reached, and so is older than the capture."""
        return id(value) in self._seen

    def bind(self, label: str, tensor: Tensor) -> Binding:
        if id(tensor) not in self.bindings:
            self.bindings[id(tensor)] = Binding(label, tensor, is_replaceable=True)
        return self.bindings[id(tensor)]

    def probe(self, label: str, read: Callable[[], object]) -> None:
        self._probes.append(Probe(label, read, read()))

    def attribute(self, label: str, owner: object, name: str) -> None:
        """Guards one attribute of an object whose other reads are not seen."""
        self._variable(label, owner, name, is_read=True, is_written=False)

    def holders(self, tensor: Tensor) -> int:
        """In how many of the watched places the tensor was."""
        values = [slot.value for slot in self._slots.values()]
        values += [each.items for each in (*self._contents.values(), *self._fixed_contents)]
        return _count(tensor, tuple(values))

    def read(self, shadow: Shadow, name: str) -> object:
        if name == "training" and id(shadow.owner) in self._modes:
            assert isinstance(shadow.owner, nn.Module)
            self.modes_read[id(shadow.owner)] = shadow.label, shadow.owner
            return self._modes[id(shadow.owner)]
        if (key := (id(shadow.real), name)) not in self._slots and not shadow.is_open:
            value = shadow.before.get(name, MISSING)
            self._slots[key] = Slot(shadow.path(name), shadow.real.get, name, value)
            self._pending.append((shadow.path(name), value))
            weights = (shadow.before[table].get(name) for table in shadow.tables)
            found = next((weight for weight in weights if weight is not None), value)
            self.attributes_read[shadow.path(name)] = found
        self._class_attribute(type(shadow.owner), name)
        self._drain()
        return MISSING

    def wrote(self, shadow: Shadow, name: str) -> None:
        if shadow.path(name) in self.attributes_read:
            self.on_update(shadow.path(name))

    def read_all(self, shadow: Shadow) -> None:
        for name in list(shadow.before):
            if name not in shadow.tables:
                self.read(shadow, name)
        self.probe(shadow.label or "self", partial(list, shadow.real))

    def changes(self) -> list[Change]:
        """What has been written so far, apart from the model's tables of weights."""
        with shadows.observed_by(None):
            found = [*self._attribute_changes(), *self._other_changes(), *self._appends()]
        return [it for it in found if not (it.was_read and is_equal(it.old, it.new))]

    def drawn_generator(self) -> str | None:
        """The label of a random generator whose state has changed."""
        return next((it.label for it in self._generators if it.read() != it.value), None)

    def guards(self, with_gradients: bool) -> Guards:
        """It is for after the capture, when the tensors can be looked at."""
        for probe in self._probes:
            if (value := probe.read()) != probe.value:
                self.volatile, probe.value = probe.label, value
        contents = [*self._fixed_contents, *self._contents.values()]
        slots = list(self._slots.values())
        return Guards(slots, contents, self._probes, self.bindings.values(), with_gradients)

    def _add_model(self) -> None:
        self._slot("the default dtype", lambda *_: torch.get_default_dtype(), torch, "dtype")
        for name in _GLOBAL_HOOKS:
            self._fixed("the hooks of all modules", getattr(nn_module, f"_global_{name}"))
        modules = list(self._root.named_modules())
        self._seen |= {id(module): module for _, module in modules}
        for path, module in modules:
            if (shadow := self._module(path, module)) is not None:
                for name in WEIGHT_TABLES:
                    self._fixed(shadow.path(name), shadow.real[name], prefix=shadow.path(""))
                    shadow.tables[name] = dict(shadow.real[name])
        self._drain()

    def _fixed(self, label: str, table: dict[Any, Any], prefix: str = "") -> None:
        """A table that is guarded, but that only other threads write to."""
        self._seen[id(table)] = table
        self._fixed_contents.append(Contents(label, table, items_of(table)))
        self._pending += [(f"{prefix}{key}", value) for key, value in list(table.items())][::-1]

    def _drain(self) -> None:
        while self._pending:
            label, value = self._pending.pop()
            if type(value) not in _SCALARS and value is not MISSING and not self.knows(value):
                self._seen[id(value)] = value
                self._enter(label, value)

    def _enter(self, label: str, value: Any) -> None:
        if isinstance(value, Tensor):
            if not is_fake(value):
                self.bind(label, value)
                # Libraries tag their weights with attributes.
                self._pending.append((label, vars(value)))
        elif isinstance(value, nn.Module):
            if (shadow := self._module(label, value)) is not None:
                self._pending += [(shadow.path(name), shadow.real[name]) for name in WEIGHT_TABLES]
        elif isinstance(value, dict | list | set | deque | tuple | frozenset):
            self._container(label, value)
        elif isinstance(value, types.FunctionType):
            self._function(label, value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self.builtins[id(value)] = label
            self._pending += [(label, value.__self__), (label, getattr(value, "__func__", None))]
            if isinstance(value, types.MethodType) and id(value.__self__) in self.shadows:
                self._class_attribute(type(value.__self__), value.__name__)
        elif isinstance(value, np.ndarray | bytearray | array.array):
            self.arrays.append(elements := np.asarray(value))
            self.probe(label, lambda: (elements.dtype, elements.shape, elements.tobytes()))
        elif isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            self._generators.append(Probe(label, partial(pickle.dumps, value), pickle.dumps(value)))
        elif isinstance(value, ContextVar):
            found = self._slot(label, lambda _, default: value.get(default), value, "value")
            self._pending.append((label, found))
        elif isinstance(value, threading.local):
            self.attribute(label, value, "__dict__")
        elif isinstance(value, Synchronized | threading.Event):
            self.probe(label, getattr(value, "is_set", None) or partial(getattr, value, "value"))
        elif isinstance(value, partial):
            self._pending += [(label, each) for each in (value.func, value.args, value.keywords)]
        elif isinstance(value, property | functools.cached_property | staticmethod | classmethod):
            inner = (getattr(value, name, None) for name in ("fget", "func", "__func__"))
            self._pending += [(label, each) for each in inner]
        elif not isinstance(value, type | types.ModuleType):
            self._object(label, value)

    def _container(self, label: str, value: Any) -> None:
        items = items_of(value)
        if id(value) in self._logs:
            items = items[: self._logs.pop(id(value))[2]]
        if not isinstance(value, tuple | frozenset):
            self._contents[id(value)] = Contents(label, value, items)
        if not _SCALARS.issuperset(map(type, items)):
            is_dict = isinstance(value, dict)
            keys = [*items[: len(value)]] * 2 if is_dict else range(len(items))
            named = zip(
                (key if type(key) in _SCALARS else ... for key in keys), items, strict=False
            )
            self._pending += [(f"{label}[{key!r}]", item) for key, item in named]
        if type(value).__module__ not in ("builtins", "collections"):
            self._object(label, value)

    def _module(self, label: str, module: nn.Module) -> Shadow | None:
        self._slot(label or "self", partial(getattr, module), module, "__class__")
        if isinstance(module, torch.jit.ScriptModule):
            self._script_module(label, module)
            return None
        shadow = self.shadows[id(module)] = Shadow(module, label)
        self._pending.append((shadow.path("_modules"), shadow.real["_modules"]))
        self._class(type(module), _OPERATORS)
        return shadow

    def _script_module(self, label: str, module: Any) -> None:
        """TorchScript keeps its attributes in C++, and reads them there."""
        attributes = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
        for name, value in attributes:
            path = f"{label}.{name}".lstrip(".")
            if name == "training" and id(module) in self._modes:
                self.modes_read[id(module)] = label, module
                self._cleanup.callback(setattr, module, name, value)
                module.training = self._modes[id(module)]
            elif isinstance(value, Tensor):
                self._pending.append(
                    (path, self._slot(path, partial(getattr, module), module, name))
                )
            elif not isinstance(value, torch._C.ScriptModule):
                self.probe(path, lambda name=name: repr(getattr(module, name)))  # type: ignore[misc]

    def _object(self, label: str, value: object) -> None:
        cls = type(value)
        origin = origin_of_module(cls.__module__)
        if origin is Origin.PYTHON and not isinstance(value, _HOLDERS):
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                self.volatile = label
            return
        is_of_models = cls.__module__.startswith(
            ("torch.nn.", "torch.distributions.", "torch.ao.", "torch.optim.")
        )
        if origin is Origin.FRAMEWORK and not is_of_models:
            return
        self._class(cls, _OPERATORS)
        for name, member in (pair for base in cls.__mro__[:-1] for pair in vars(base).items()):
            if isinstance(member, types.MemberDescriptorType):
                self._variable(f"{label}.{name}", value, name, is_read=True, is_written=True)
        if shadows.can_be_shadowed(cls):
            shadows.install_hooks(cls, self._cleanup)
            self.shadows[id(value)] = Shadow(value, label)
        elif cls.__dictoffset__:
            self._pending.append((label, vars(value)))

    def _function(self, label: str, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        origin, cells = origin_of_file(code.co_filename), function.__closure__ or ()
        if origin in (Origin.PYTHON, Origin.FRAMEWORK):
            # It may be a decorator's wrapper around the user's function.
            self.builtins[id(function)] = label
            inner = (variables.cell_value(cell, "", MISSING) for cell in cells)
            kinds = types.FunctionType, types.MethodType, nn.Module
            self._pending += [(label, each) for each in inner if isinstance(each, kinds)]
            return
        names = names_in(code)
        self._pending += [(label, function.__defaults__), (label, function.__kwdefaults__)]
        places: dict[str, object] = dict.fromkeys(
            sorted(names.read_variables | names.written_variables | names.appended_variables), scope
        )
        places |= zip(code.co_freevars, cells, strict=True)
        for name, place in places.items():
            is_read, is_written = name in names.read_variables, name in names.written_variables
            value = variables.getter_of(place)(name, MISSING)
            is_log = type(value) is list and not (is_read or self.knows(value))
            if name in names.appended_variables and is_log:
                self._slot(name, variables.getter_of(place), place, name)
                self._logs.setdefault(id(value), (name, value, len(value)))
            else:
                is_read |= name in names.appended_variables
            # An installed package's other functions and classes are taken as they are.
            is_code = isinstance(value, types.FunctionType | type | types.ModuleType)
            if not (origin is Origin.INSTALLED and place is scope and is_code):
                self._variable(name, place, name, is_read or name == "__class__", is_written)
                self._namespace(name, value, names)
        for name in names.imports:
            self._namespace(name, sys.modules.get(name), names)

    def _namespace(self, label: str, value: object, names: Names) -> None:
        """The attributes that the code names, of one of the user's Python modules or classes."""
        if not isinstance(value, type | types.ModuleType) or (id(value), id(names)) in self._seen:
            return
        self._seen[id(value), id(names)] = names
        is_class = isinstance(value, type)
        if origin_of_module(value.__module__ if is_class else value.__name__) is not Origin.OWN:
            return
        if isinstance(value, type):
            self._class(value, names.read_attributes | _IMPLICIT | _OPERATORS)
        for name in sorted((names.read_attributes | names.written_attributes) & vars(value).keys()):
            is_read, is_written = name in names.read_attributes, name in names.written_attributes
            self._variable(f"{label}.{name}", value, name, is_read, is_written)
            self._namespace(f"{label}.{name}", vars(value)[name], names)

    def _class(self, cls: type, names: frozenset[str]) -> None:
        for name in sorted(names.intersection(dir(cls))):
            self._class_attribute(cls, name)

    def _class_attribute(self, cls: type, name: str) -> None:
        """Each base's counts, since a method may call the one that it overrides."""
        if (id(cls), name, "class") in self._seen:
            return
        self._seen[id(cls), name, "class"] = cls
        for base in cls.__mro__[:-1]:
            is_framework = origin_of_module(base.__module__) is Origin.FRAMEWORK
            if is_framework and (name not in vars(base) or base is nn.Module):
                continue
            self._variable(f"{base.__name__}.{name}", base, name, is_read=True, is_written=False)
            # A method reaches its class as `type(self)`.
            if isinstance(method := vars(base).get(name), types.FunctionType) and not is_framework:
                names = names_in(method.__code__)
                if "type" in names.read_variables or "__class__" in names.read_attributes:
                    self._namespace(cls.__name__, cls, names)

    def _variable(self, label: str, place: Any, name: str, is_read: bool, is_written: bool) -> None:
        """`place` is a dict of globals, a closure's cell, or an object with the attribute."""
        get = variables.getter_of(place)
        if is_read:
            self._pending.append((label, self._slot(label, get, place, name)))
        if is_written and (key := (id(place), name)) not in self._assigned:
            slot = Slot(label, get, name, get(name, MISSING))
            self._assigned[key] = slot, partial(variables.put, place, name)

    def _slot(self, label: str, get: Callable[[Any, Any], Any], place: object, name: str) -> object:
        key = id(place), name
        if key not in self._slots:
            value = self._assigned[key][0].value if key in self._assigned else get(name, MISSING)
            self._slots[key] = Slot(label, get, name, value)
        return self._slots[key].value

    def _attribute_changes(self) -> Iterator[Change]:
        for shadow in self.shadows.values():
            written = {} if shadow.is_open else dict(shadow.written)
            # These went past the hook, or came after `open`.
            for name in [*shadow.before, *shadow.real]:
                new = shadow.real.get(name, MISSING)
                is_new = new is not shadow.before.get(name, MISSING)
                if (is_new or name in shadow.written) and name not in (*written, *shadow.tables):
                    written[name] = new
            for name, new in written.items():
                old = shadow.before.get(name, MISSING)
                was_read = (id(shadow.real), name) in self._slots or shadow.is_open
                if name == "training" and id(shadow.owner) in self.modes_read:
                    old, was_read = self._modes[id(shadow.owner)], True
                put = partial(assign, shadow.real, name)
                yield Change(shadow.path(name), old, new, put, was_read)

    def _other_changes(self) -> Iterator[Change]:
        for key, (slot, put) in self._assigned.items():
            if (new := slot.get(slot.key, MISSING)) is not slot.value:
                yield Change(slot.label, slot.value, new, put, key in self._slots)
        for each in self._contents.values():
            items = items_of(each.container)
            if len(items) != len(each.items) or not all(map(is_equal, items, each.items)):
                yield Change(each.label, each.items, items, partial(refill, each.container), True)

    def _appends(self) -> Iterator[Change]:
        for label, log, length in self._logs.values():
            if len(log) > length:
                yield Change(label, MISSING, tuple(log[length:]), log.extend, False, is_append=True)

    def _undo(self) -> None:
        for _, log, length in self._logs.values():
            del log[length:]
        for change in list(self._other_changes()):
            change.put(change.old)
        for shadow in self.shadows.values():
            for name in [*shadow.before, *shadow.real]:
                if shadow.real.get(name, MISSING) is not (old := shadow.before.get(name, MISSING)):
                    assign(shadow.real, name, old)


def _count(tensor: Tensor, value: object) -> int:
    return sum(_count(tensor, it) for it in value) if isinstance(value, tuple) else value is tensor
