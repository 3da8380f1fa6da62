"""Whose code a function or a class is, and the names that a function's code mentions."""

from __future__ import annotations

import dis
import enum
import itertools
import os
import site
import sys
import sysconfig
from dataclasses import dataclass, fields
from functools import cache, lru_cache
from types import CodeType

import numpy
import torch


class Origin(enum.Enum):
    PYTHON = enum.auto()
    """The standard library, and NumPy."""
    FRAMEWORK = enum.auto()
    """PyTorch and Poptile."""
    INSTALLED = enum.auto()
    OWN = enum.auto()
    """The user's program."""


def _folders(*paths: str) -> tuple[str, ...]:
    return tuple(os.path.join(path, "") for path in paths)


_POPTILE = os.path.dirname(os.path.dirname(__file__))
# The first that matches counts, since some lie within others.
_FOLDERS = [
    (_folders(os.path.dirname(torch.__file__), _POPTILE), Origin.FRAMEWORK),
    (_folders(os.path.dirname(numpy.__file__)), Origin.PYTHON),
    (_folders(*site.getsitepackages(), site.getusersitepackages()), Origin.INSTALLED),
    ((*_folders(sysconfig.get_path("stdlib")), "<frozen "), Origin.PYTHON),
]


@cache
def origin_of_file(filename: str) -> Origin:
    return next((it for folders, it in _FOLDERS if filename.startswith(folders)), Origin.OWN)


def origin_of_module(name: object) -> Origin:
    """For a Python module's name, such as a class's `__module__`."""
    if str(name).partition(".")[0] in sys.stdlib_module_names - {"__main__"}:
        return Origin.PYTHON
    module = sys.modules.get(str(name))
    filename = vars(module).get("__file__") if module else None
    if filename is None and (parent := str(name).rpartition(".")[0]):
        return origin_of_module(parent)
    return origin_of_file(filename or "")


@dataclass(frozen=True)
class Names:
    """Those in a function's code, and in the code of the functions that it defines."""

    read_variables: frozenset[str]
    """Globals and variables of enclosing functions, which are all that outlive a call."""
    written_variables: frozenset[str]
    read_attributes: frozenset[str]
    written_attributes: frozenset[str]
    imports: frozenset[str]
    appended_variables: frozenset[str]
    """Those in `NAME.append(...)`, which does not count as a read."""


_KINDS = {
    **dict.fromkeys(["LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"], "read_variables"),
    **dict.fromkeys(["STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF"], "written_variables"),
    **dict.fromkeys(["LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"], "read_attributes"),
    **dict.fromkeys(["STORE_ATTR", "DELETE_ATTR"], "written_attributes"),
    "IMPORT_FROM": "read_attributes",
    "IMPORT_NAME": "imports",
}


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    found: dict[str, set[str]] = {field.name: set() for field in fields(Names)}
    stack = [code]
    while stack:
        own = stack.pop()
        stack += [each for each in own.co_consts if isinstance(each, CodeType)]
        for step, after in itertools.pairwise(dis.get_instructions(own)):
            is_local = step.opname.endswith("DEREF") and step.argval not in code.co_freevars
            if is_local or (kind := _KINDS.get(step.opname)) is None:
                continue
            following = _KINDS.get(after.opname), after.argval
            if kind == "read_variables" and following == ("read_attributes", "append"):
                kind = "appended_variables"
            found[kind].add(step.argval)
        # `getattr(settings, "scale")` has the name as a constant.
        found["read_attributes"].update(each for each in own.co_consts if isinstance(each, str))
    return Names(**{kind: frozenset(names) for kind, names in found.items()})
