"""Reads a file of setter calls. It is parsed and never evaluated, so it can run nothing else."""

import ast
import enum
import os
from pathlib import Path

import torch

from poptile import enums
from poptile._errors import Error, error_context, suggestion
from poptile._locations import TensorLocationSettings
from poptile._option_group import OptionGroup

_PACKAGES = ("poptorch", "poptile")
_NOT_SETTERS = ("clone", "loadFromFile", "toDict")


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


def _call(options: OptionGroup, call: ast.Call) -> OptionGroup:
    function = call.func
    if _without_package(function) == "TensorLocationSettings" and not call.args + call.keywords:
        return TensorLocationSettings()
    if isinstance(function, ast.Name):
        group, name = options, function.id
    elif isinstance(function, ast.Attribute):
        group, name = _group(options, function.value), function.attr
    else:
        raise Error(f"`{ast.unparse(function)}` is not a setter")

    public = (key for key in dir(group) if not key.startswith("_") and key not in _NOT_SETTERS)
    setters = [key for key in public if callable(getattr(group, key))]
    if name not in setters:
        raise Error(f"`{name}` is not a setter{suggestion(name, setters)}")
    args = [_value(node) for node in call.args]
    kwargs = {keyword.arg or "**": _value(keyword.value) for keyword in call.keywords}
    try:
        getattr(group, name)(*args, **kwargs)
    except TypeError as error:
        raise Error(str(error)) from None
    return group


def _group(options: OptionGroup, node: ast.expr) -> OptionGroup:
    if isinstance(node, ast.Call):
        return _call(options, node)
    group = None
    if isinstance(node, ast.Name):
        group = vars(options).get(node.id)
    elif isinstance(node, ast.Attribute):
        group = vars(_group(options, node.value)).get(node.attr)
    if not isinstance(group, OptionGroup):
        raise Error(f"`{ast.unparse(node)}` is not a group of options")
    return group


def _value(node: ast.expr) -> object:
    if isinstance(node, ast.Call):
        return _call(OptionGroup(), node)
    if isinstance(node, ast.Attribute):
        owner = _without_package(node.value).removeprefix("enums.")
        if owner == "torch" and isinstance(dtype := vars(torch).get(node.attr), torch.dtype):
            return dtype
        if owner in enums.__all__:
            kind: type[enum.Enum] = getattr(enums, owner)
            if node.attr in kind.__members__:
                return kind[node.attr]
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise Error(
            f"`{ast.unparse(node)}` is not a literal, an enum's member or a dtype"
        ) from None


def _without_package(node: ast.expr) -> str:
    text = ast.unparse(node)
    package, _, rest = text.partition(".")
    return rest if package in _PACKAGES else text
