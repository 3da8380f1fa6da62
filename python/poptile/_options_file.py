"""Reads setter calls from a file or from the environment.

They are parsed and never evaluated, so they can run nothing else.
"""

import ast
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path

import torch

from poptile import enums
from poptile._errors import Error, error_context, suggestion
from poptile._locations import TensorLocationSettings
from poptile._option_group import OptionGroup

_DEFAULTS = "POPTORCH_DEFAULT_OPTIONS"
_PACKAGES = ("poptorch", "poptile")
_NOT_SETTERS = ("clone", "loadFromFile", "toDict")
_CONSTANTS: dict[str, object] = {
    **{f"torch.{name}": x for name, x in vars(torch).items() if isinstance(x, torch.dtype)},
    **{
        f"{kind}.{name}": member
        for kind in enums.__all__
        for name, member in getattr(enums, kind).__members__.items()
    },
}


def apply_file(options: OptionGroup, path: str | os.PathLike[str]) -> None:
    """Makes each call of the file on `options`."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        statements = ast.parse("\n".join(line.lstrip() for line in text.splitlines())).body
    except SyntaxError as error:
        raise Error(error.msg, location=f"{path}:{error.lineno}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise Error(f"cannot read options from {path}: {error}") from None
    for statement in statements:
        with error_context(f"{path}:{statement.lineno}"):
            if not isinstance(statement, ast.Expr) or not isinstance(statement.value, ast.Call):
                raise Error("a line must call a setter, as in `deviceIterations(4)`")
            _call(options, statement.value)


def apply_environment(options: OptionGroup) -> None:
    """Makes the calls that POPTORCH_DEFAULT_OPTIONS lists on `options`.

    It holds a JSON object. A key is a setter, after its group and a dot if it has one. The value
    is the setter's argument, or a list of its arguments.
    """
    with error_context(_DEFAULTS):
        try:
            calls = json.loads(os.environ.get(_DEFAULTS) or "{}")
        except (ValueError, RecursionError) as error:
            raise Error(f"the default options are not JSON: {error}") from None
        if not isinstance(calls, dict):
            raise Error('the default options must be a JSON object, as in {"deviceIterations": 4}')
        for path, given in calls.items():
            *owners, name = path.split(".")
            group = functools.reduce(_inner_group, owners, options)
            values = given if isinstance(given, list) else [given]
            args = [
                _CONSTANTS.get(_without_package(x), x) if isinstance(x, str) else x for x in values
            ]
            _apply(_setter(group, name), args, {})


def _call(options: OptionGroup, call: ast.Call) -> OptionGroup:
    function = call.func
    is_location = _without_package(ast.unparse(function)) == "TensorLocationSettings"
    if is_location and not call.args + call.keywords:
        return TensorLocationSettings()
    if isinstance(function, ast.Name):
        group, name = options, function.id
    elif isinstance(function, ast.Attribute):
        group, name = _group(options, function.value), function.attr
    else:
        raise Error(f"`{ast.unparse(function)}` is not a setter")
    setter = _setter(group, name)
    args = [_value(node) for node in call.args]
    kwargs = {keyword.arg or "**": _value(keyword.value) for keyword in call.keywords}
    _apply(setter, args, kwargs)
    return group


def _setter(group: OptionGroup, name: str) -> Callable[..., object]:
    public = (key for key in dir(group) if not key.startswith("_") and key not in _NOT_SETTERS)
    setters = [key for key in public if callable(getattr(group, key))]
    if name not in setters:
        raise Error(f"`{name}` is not a setter{suggestion(name, setters)}")
    setter: Callable[..., object] = getattr(group, name)
    return setter


def _apply(setter: Callable[..., object], args: list[object], kwargs: dict[str, object]) -> None:
    try:
        setter(*args, **kwargs)
    except TypeError as error:
        raise Error(str(error)) from None


def _group(options: OptionGroup, node: ast.expr) -> OptionGroup:
    if isinstance(node, ast.Call):
        return _call(options, node)
    if isinstance(node, ast.Attribute):
        return _inner_group(_group(options, node.value), node.attr)
    return _inner_group(options, ast.unparse(node))


def _inner_group(outer: OptionGroup, name: str) -> OptionGroup:
    group = vars(outer).get(name)
    if not isinstance(group, OptionGroup):
        raise Error(f"`{name}` is not a group of options")
    return group


def _value(node: ast.expr) -> object:
    if isinstance(node, ast.Call):
        return _call(OptionGroup(), node)
    text = ast.unparse(node)
    if (name := _without_package(text)) in _CONSTANTS:
        return _CONSTANTS[name]
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise Error(f"`{text}` is not a literal, an enum's member or a dtype") from None


def _without_package(text: str) -> str:
    package, _, rest = text.partition(".")
    return (rest if package in _PACKAGES else text).removeprefix("enums.")
