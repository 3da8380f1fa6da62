"""PopTorch's optimizers: PyTorch's with more settings, and LAMB.

A training model runs them on the device. Their `step` does the same on the CPU, where loss scaling
and the types of accumulators play no part. An argument that is None has its default.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from poptile._errors import Error
from poptile._logging import log_no_effect

__all__ = ["LAMB", "SGD", "Adam", "AdamW", "RMSprop"]

_SHARED = {"loss_scaling": 1.0, "max_grad_norm": None, "accum_type": torch.float32}
_MOMENTS = {
    "first_order_momentum_accum_type": torch.float32,
    "second_order_momentum_accum_type": torch.float32,
}


class _VariableAttributes:
    """Which settings PopTorch would compile in. Marks only read back: here any may change."""

    def __init__(self, names: Iterable[str], variable: Iterable[str]) -> None:
        self._is_constant = dict.fromkeys(names, True) | dict.fromkeys(variable, False)

    def isConstant(self, attr: str) -> bool:
        """At first, whether the constructor was not given it."""
        if attr not in self._is_constant:
            raise Error(f"`{attr}` is none of the settings {', '.join(self._is_constant)}")
        return self._is_constant[attr]

    def markAsConstant(self, attr: str) -> None:
        """Says that it will not change."""
        self.isConstant(attr)
        self._is_constant[attr] = True

    def markAsVariable(self, attr: str) -> None:
        """Says that it may change."""
        self.isConstant(attr)
        self._is_constant[attr] = False


class _Extended(torch.optim.Optimizer):
    """Adds settings to the next class in the order of bases."""

    # Each with its default: those that are attributes of the optimizer, and those of each group.
    _OWN: dict[str, Any]
    _OF_GROUPS: dict[str, Any] = {}  # noqa: RUF012

    loss_scaling: float
    max_grad_norm: float | None
    accum_type: torch.dtype

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        positional = list(inspect.signature(super().__init__).parameters)[1 : 1 + len(args)]
        if len(positional) < len(args) or kwargs.keys() & positional:
            raise TypeError(f"{type(self).__name__} got too many positional arguments")
        given = dict(zip(positional, args, strict=True)) | kwargs
        given = {name: value for name, value in given.items() if value is not None}
        extra = {**self._OWN, **self._OF_GROUPS}
        super().__init__(params, **{k: v for k, v in given.items() if k not in extra})
        vars(self).update({name: given.get(name, value) for name, value in self._OWN.items()})
        for name, default in self._OF_GROUPS.items():
            self.defaults[name] = given.get(name, default)
            for group in self.param_groups:
                group.setdefault(name, self.defaults[name])
        self.variable_attrs = _VariableAttributes([*self.defaults, *self._OWN], ["lr", *given])

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in [*self._OWN, "variable_attrs"]}
        return super().__getstate__() | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike PyTorch's, this does not round the state to the dtype of its parameter."""
        super().load_state_dict(state_dict)
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for name in self._OF_GROUPS:
                group.setdefault(name, self.defaults[name])
            for parameter, index in zip(group["params"], saved["params"], strict=True):
                for key, value in state_dict["state"].get(index, {}).items():
                    if isinstance(value, Tensor) and value.itemsize > parameter.itemsize:
                        self.state[parameter][key] = value.to(parameter.device)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have a gradient, on the CPU."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self.max_grad_norm is not None:
            parameters = [parameter for _, parameter, _ in self._with_gradients()]
            torch.nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
        for _, parameter, _ in self._with_gradients():
            for key, value in self.state.get(parameter, {}).items():
                # The device may have kept it wider.
                if key not in ("step", "momentum_scale") and isinstance(value, Tensor):
                    self.state[parameter][key] = value.to(parameter.dtype)
        self._update()
        return loss

    def _update(self) -> None:
        super().step()

    def _with_gradients(self) -> Iterator[tuple[dict[str, Any], Tensor, Tensor]]:
        for group in self.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    yield group, parameter, -gradient if group.get("maximize") else gradient

    def _count_step(self, parameter: Tensor) -> float:
        state = self.state[parameter]
        state["step"] = state.get("step", torch.zeros(())) + 1
        return float(state["step"])

    def _moment(self, parameter: Tensor, key: str, first: float = 0) -> Tensor:
        if key not in self.state[parameter]:
            self.state[parameter][key] = torch.full_like(parameter, first)
        moment: Tensor = self.state[parameter][key]
        return moment

    def _decoupled_direction(
        self, group: dict[str, Any], parameter: Tensor, gradient: Tensor, is_corrected: bool
    ) -> Tensor:
        """The gradient's mean over its root mean square, plus the decay."""
        step, (beta1, beta2) = self._count_step(parameter), group["betas"]
        mean = self._moment(parameter, "exp_avg").lerp_(gradient, 1 - beta1)
        square = self._moment(parameter, "exp_avg_sq").lerp_(gradient.square(), 1 - beta2)
        if group.get("amsgrad"):
            square = self._moment(parameter, "max_exp_avg_sq").clamp_(min=square)
        if is_corrected:
            mean, square = mean / (1 - beta1**step), square / (1 - beta2**step)
        direction: Tensor = mean / (square.sqrt() + group["eps"])
        return direction.add(parameter, alpha=group["weight_decay"])


class SGD(_Extended, torch.optim.SGD):
    """`torch.optim.SGD`, with these keywords too.

    `loss_scaling`, `max_grad_norm`, `accum_type`, `velocity_accum_type`, `velocity_scaling` and
    `use_combined_accum`.
    """

    _OWN = _SHARED | {"velocity_accum_type": torch.float32, "use_combined_accum": False}
    _OF_GROUPS = {"velocity_scaling": 1.0}  # noqa: RUF012

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(params, *args, **kwargs)
        if kwargs.get("use_combined_accum"):
            log_no_effect("use_combined_accum", "gradients and velocity are always kept apart")


class Adam(_Extended, torch.optim.Adam):
    """`torch.optim.Adam`, with these keywords too.

    `loss_scaling`, `max_grad_norm`, `accum_type`, `first_order_momentum_accum_type` and
    `second_order_momentum_accum_type`.
    """

    _OWN = _SHARED | _MOMENTS


class AdamW(_Extended, torch.optim.AdamW):
    """`torch.optim.AdamW`, with the keywords of `Adam`, and `bias_correction`."""

    _OWN = _SHARED | _MOMENTS | {"bias_correction": True}
    bias_correction: bool

    def _update(self) -> None:
        if self.bias_correction:
            return super()._update()
        with torch.no_grad():
            for group, parameter, gradient in self._with_gradients():
                direction = self._decoupled_direction(group, parameter, gradient, False)
                parameter.sub_(group["lr"] * direction)


class RMSprop(_Extended, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, with the keywords of `Adam`, and `use_tf_variant`.

    That is TensorFlow's form: the mean square starts at 1, `eps` goes under the root, and each step
    enters the velocity with the rate that it had. The velocity is then the state's
    `momentum_buffer` times its `momentum_scale`, the greatest rate so far.
    """

    _OWN = _SHARED | _MOMENTS | {"use_tf_variant": False}
    use_tf_variant: bool

    def _update(self) -> None:
        if not self.use_tf_variant:
            return super()._update()
        with torch.no_grad():
            for group, parameter, gradient in self._with_gradients():
                self._count_step(parameter)
                gradient, share = gradient + group["weight_decay"] * parameter, 1 - group["alpha"]
                variance = self._moment(parameter, "square_avg", 1).lerp_(gradient.square(), share)
                if group["centered"]:
                    mean = self._moment(parameter, "grad_avg").lerp_(gradient, share)
                    variance = variance - mean.square()
                direction = gradient / (variance + group["eps"]).sqrt()
                if group["momentum"]:
                    parameter.sub_(self._velocity(group, parameter, direction))
                else:
                    parameter.sub_(group["lr"] * direction)

    def _velocity(self, group: dict[str, Any], parameter: Tensor, direction: Tensor) -> Tensor:
        """`momentum * velocity + lr * direction`. A buffer without a scale takes this rate."""
        state, lr = self.state[parameter], float(group["lr"])
        before = float(state.get("momentum_scale", 0))
        scale = max(before, lr)
        state["momentum_scale"] = torch.tensor(scale, dtype=torch.float64)
        buffer = self._moment(parameter, "momentum_buffer")
        buffer.mul_(group["momentum"] * (before / scale if before else 1))
        return scale * buffer.add_(direction, alpha=lr / scale if scale else 0)


class _LambSettings(torch.optim.Optimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        if min(lr, eps, weight_decay) < 0 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError("lr, eps and weight_decay cannot be negative, and betas lie in [0, 1)")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)


class LAMB(_Extended, _LambSettings):
    """LAMB, of You et al. (2019): AdamW's step `u`, times min(|w|, `max_weight_norm`) / |u|.

    It takes `lr`, `betas`, `eps`, `weight_decay`, the keywords of `AdamW`, and `max_weight_norm`.
    """

    _OWN = AdamW._OWN
    _OF_GROUPS = {"max_weight_norm": 65500.0}  # noqa: RUF012
    bias_correction: bool

    @torch.no_grad()
    def _update(self) -> None:
        for group, parameter, gradient in self._with_gradients():
            direction = self._decoupled_direction(group, parameter, gradient, self.bias_correction)
            size, length = parameter.norm().clamp(max=group["max_weight_norm"]), direction.norm()
            trust = size / length if size > 0 and length > 0 else 1
            parameter.sub_(group["lr"] * trust * direction)
