"""An optimizer's settings, in the form that the compiler takes."""

import inspect
import json
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from poptile import optim
from poptile._errors import Error, not_built
from poptile._logging import logger
from poptile._options import Options
from poptile._tensors import dtype_name
from poptile.enums import ReductionType

_Settings = dict[str, Any]
_OWN_STEP = optim._Extended.step


class TrainingPlan:
    """What an optimizer asks for at one moment. Later changes to it do not show here."""

    def __init__(self, module: nn.Module, optimizer: Optimizer, options: Options) -> None:
        self.kind, read = _reader(optimizer)
        self.optimizer = optimizer
        named = list(module.named_parameters())
        names = {id(parameter): name for name, parameter in named}
        self.parameters: dict[str, Tensor] = {}
        """Those to train, by name."""
        self.settings: dict[str, _Settings] = {}
        """Those of each parameter's group."""
        self._groups: list[tuple[list[str], _Settings]] = []
        for group in optimizer.param_groups:
            for key in ("maximize", "differentiable"):
                if group.get(key):
                    raise not_built(f"the optimizer's setting `{key}`")
            for key in ("loss_scaling", "max_grad_norm"):
                if key in group:
                    raise Error(f"`{key}` belongs to a poptile.optim optimizer, not to a group")
            own = {names[id(p)]: p for p in group["params"] if id(p) in names and p.requires_grad}
            settings = read(group, optimizer)
            self._groups.append((list(own), settings))
            self.parameters |= own
            self.settings |= dict.fromkeys(own, settings)

        self._lacking = [
            name
            for name, parameter in named
            if parameter.requires_grad and name not in self.parameters
        ]
        everyone = (p for group in optimizer.param_groups for p in group["params"])
        self._strangers = {id(p) for p in everyone if id(p) not in names and p.requires_grad}
        is_clipped = getattr(optimizer, "max_grad_norm", None) not in (None, float("inf"))
        reduction = options.Training.accumulation_and_replication_reduction_type
        self._shared = {
            "optimizer": None,
            "objective": None,
            "accumulation": options.Training.gradient_accumulation,
            "sum_gradients": reduction is ReductionType.Sum,
            "accumulator_type": _dtype(optimizer, "accum_type"),
            "loss_scaling": _number(vars(optimizer), "loss_scaling", 1),
            "max_grad_norm": _number(vars(optimizer), "max_grad_norm") if is_clipped else None,
        }

    def is_like(self, other: "TrainingPlan") -> bool:
        """Whether both ask for the same of the same tensors."""
        return (
            self.optimizer is other.optimizer
            and (self._groups, self._shared) == (other._groups, other._shared)
            and self._strangers == other._strangers
            and all(map(operator.is_, self.parameters.values(), other.parameters.values()))
        )

    def json(self, weights: Collection[str]) -> str:
        """The native module's `Training`, for a graph with these weights."""
        groups = [
            ([name for name in names if name in weights], {self.kind: settings})
            for names, settings in self._groups
        ]
        return json.dumps({**self._shared, "groups": groups})

    def ensure_none_is_missed(self, weights: Mapping[str, Tensor]) -> None:
        """Refuses a tensor that PyTorch would train, but that is no parameter of the model."""
        for name, tensor in weights.items():
            if id(tensor) in self._strangers:
                raise Error(
                    f"forward reads `{name}`, which the optimizer has, but which is no parameter "
                    "of the model and so cannot be trained; register it with the module"
                )

    def warn_of_lacking(self, weights: Collection[str]) -> None:
        """Names those of `weights` that require a gradient, but are not in the optimizer."""
        if lacking := [name for name in self._lacking if name in weights]:
            count = len(self._strangers)
            logger.warning(
                "The optimizer lacks the parameters %s, so they are not trained.%s Make the "
                "optimizer after the last change to the model, or set requires_grad to False",
                ", ".join(lacking),
                f" It has {count} that the model lacks." * bool(count),
            )


def algorithm_of(optimizer: Optimizer) -> str:
    """Its name in the compiler."""
    return _reader(optimizer)[0]


def _sgd(group: Mapping[str, Any], optimizer: Optimizer) -> _Settings:
    return {
        **_numbers(group, "lr", "momentum", "dampening", "weight_decay"),
        "nesterov": bool(group["nesterov"]),
        "velocity_scaling": _number(group, "velocity_scaling", 1),
        "velocity_type": _dtype(optimizer, "velocity_accum_type"),
    }


def _adam(group: Mapping[str, Any], optimizer: Optimizer) -> _Settings:
    is_decoupled = isinstance(optimizer, torch.optim.AdamW) or group.get("decoupled_weight_decay")
    return {
        **_moments(group, optimizer),
        "decoupled_weight_decay": bool(is_decoupled),
        "amsgrad": bool(group["amsgrad"]),
    }


def _rms_prop(group: Mapping[str, Any], optimizer: Optimizer) -> _Settings:
    return {
        **_numbers(group, "lr", "alpha", "eps", "weight_decay", "momentum"),
        "centered": bool(group["centered"]),
        "tf_variant": bool(getattr(optimizer, "use_tf_variant", False)),
        "moment_types": _moment_types(optimizer),
    }


def _lamb(group: Mapping[str, Any], optimizer: Optimizer) -> _Settings:
    return {**_moments(group, optimizer), "max_weight_norm": _number(group, "max_weight_norm")}


def _moments(group: Mapping[str, Any], optimizer: Optimizer) -> _Settings:
    return {
        **_numbers(group, "lr", "eps", "weight_decay"),
        "betas": [_number({"betas": beta}, "betas") for beta in group["betas"]],
        "bias_correction": bool(getattr(optimizer, "bias_correction", True)),
        "moment_types": _moment_types(optimizer),
    }


_Reader = Callable[[Mapping[str, Any], Optimizer], _Settings]
# A subclass comes before its base.
_READERS: list[tuple[type[Optimizer], str, _Reader]] = [
    (torch.optim.SGD, "Sgd", _sgd),
    (torch.optim.AdamW, "Adam", _adam),
    (torch.optim.Adam, "Adam", _adam),
    (torch.optim.RMSprop, "RmsProp", _rms_prop),
    (optim.LAMB, "Lamb", _lamb),
]


def _reader(optimizer: Optimizer) -> tuple[str, _Reader]:
    name = type(optimizer).__name__
    for base, kind, read in _READERS:
        if not isinstance(optimizer, base):
            continue
        # PyTorch wraps the `step` of each class when it makes the first instance.
        if inspect.unwrap(type(optimizer).step) not in (inspect.unwrap(base.step), _OWN_STEP):
            raise Error(
                f"{name} has a `step` of its own, which the device would not run; "
                f"use {base.__name__} itself"
            )
        own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
        if any((*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks)):
            raise Error("the optimizer has hooks on its step, which the device would not run")
        return kind, read
    raise Error(
        f"the optimizer must be SGD, Adam, AdamW or RMSprop of torch.optim or poptile.optim, or "
        f"poptile.optim.LAMB, but is {name}"
    )


def _numbers(group: Mapping[str, Any], *keys: str) -> _Settings:
    return {key: _number(group, key) for key in keys}


def _number(values: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value: Any = values.get(key, default)
    try:
        if abs(number := float(value)) < float("inf"):
            return number
    except (TypeError, ValueError):
        pass
    raise Error(f"the optimizer's `{key}` must be a finite number, but is {value!r}")


def _moment_types(optimizer: Optimizer) -> list[str]:
    return [_dtype(optimizer, f"{n}_order_momentum_accum_type") for n in ("first", "second")]


def _dtype(optimizer: Optimizer, attribute: str) -> str:
    dtype = getattr(optimizer, attribute, torch.float32)
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise Error(f"the optimizer's `{attribute}` must be a float dtype, but is {dtype!r}")
    return dtype_name(dtype)
