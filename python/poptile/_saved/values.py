"""Options and optimizers as JSON. Only Poptile's and PyTorch's classes are ever made from it."""

import enum
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from poptile import enums, optim
from poptile._locations import TensorLocationSettings
from poptile._option_group import OptionGroup
from poptile._tensors import DTYPE_NAMES, DTYPES

# A subclass comes before its base.
_OPTIMIZERS: Mapping[str, Any] = {
    **{f"poptile.{name}": getattr(optim, name) for name in ("LAMB", "SGD", "AdamW", "Adam")},
    "poptile.RMSprop": optim.RMSprop,
    **{f"torch.{name}": getattr(torch.optim, name) for name in ("SGD", "AdamW", "Adam", "RMSprop")},
}

# They name places on the machine that saved the file.
_LOCAL_OPTIONS = ("cache_path", "profile_dir", "target_name", "_is_frozen")


def encode(value: object) -> Any:
    """Plain data stays as it is, and the rest is tagged. An unknown object becomes None."""
    match value:
        case enum.Enum() if type(value).__name__ in enums.__all__:
            return {"enum": [type(value).__name__, value.name]}
        case float() if not math.isfinite(value):
            return {"float": repr(value)}
        case bool() | int() | float() | str():
            return value
        case torch.dtype() if value in DTYPE_NAMES:
            return {"dtype": DTYPE_NAMES[value]}
        case Tensor() if value.numel() == 1:
            return encode(value.item())
        case list():
            return [encode(item) for item in value]
        case tuple():
            return {"tuple": encode(list(value))}
        case Mapping():
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        case TensorLocationSettings():
            return {"location": describe_options(value)}
    return None


def decode(value: Any) -> Any:
    match value:
        case list():
            return [decode(item) for item in value]
        case {"enum": [kind, member]} if kind in enums.__all__:
            return getattr(enums, kind)[member]
        case {"float": text}:
            return float(text)
        case {"dtype": name}:
            return DTYPES[name]
        case {"tuple": items}:
            return tuple(decode(items))
        case {"dict": pairs}:
            return dict(decode(pairs))
        case {"location": described}:
            location = TensorLocationSettings()
            restore_options(described, location)
            return location
    return value


def describe_options(group: OptionGroup) -> dict[str, Any]:
    """The values that differ from the defaults."""
    own = {name: value for name, value in vars(group).items() if name not in _LOCAL_OPTIONS}
    return {
        name: encode(value) if hasattr(type(group), name) else describe_options(value)
        for name, value in own.items()
        if hasattr(type(group), name) or isinstance(value, OptionGroup)
    }


def restore_options(described: Mapping[str, Any], group: OptionGroup) -> None:
    for name, value in described.items():
        if name in _LOCAL_OPTIONS or name.startswith("__"):
            continue
        if hasattr(type(group), name):
            if not callable(getattr(group, name)):
                group._set(**{name: decode(value)})
        elif isinstance(inner := vars(group).get(name), OptionGroup):
            restore_options(value, inner)


def describe_optimizer(
    optimizer: Optimizer, module: nn.Module, store: Callable[[Tensor], str]
) -> dict[str, Any]:
    """Its class, settings and state, for the parameters that `module` has."""
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    groups = [
        {**group, "params": [names[id(p)] for p in group["params"] if id(p) in names]}
        for group in optimizer.param_groups
    ]
    states = {
        names[id(parameter)]: {
            key: {"tensor": store(value)} if isinstance(value, Tensor) else {"value": encode(value)}
            for key, value in state.items()
        }
        for parameter, state in optimizer.state.items()
        if id(parameter) in names
    }
    return {
        "class": next(name for name, kind in _OPTIMIZERS.items() if isinstance(optimizer, kind)),
        "own": encode({name: getattr(optimizer, name) for name in getattr(optimizer, "_OWN", ())}),
        "groups": encode(groups),
        "states": states,
    }


def restore_optimizer(
    described: Mapping[str, Any], module: nn.Module, tensors: Mapping[str, Tensor]
) -> Optimizer:
    parameters, groups = dict(module.named_parameters()), decode(described["groups"])
    for group in groups:
        group["params"] = [parameters[name] for name in group["params"]]
        # PyTorch takes the names from pairs, and refuses a group that has them already.
        group.pop("param_names", None)
    kind = _OPTIMIZERS[described["class"]]
    optimizer: Optimizer = kind(groups, lr=groups[0]["lr"], **decode(described["own"]))
    for name, state in described["states"].items():
        optimizer.state[parameters[name]] = {
            key: tensors[entry["tensor"]] if "tensor" in entry else decode(entry["value"])
            for key, entry in state.items()
        }
    return optimizer
