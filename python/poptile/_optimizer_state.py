"""Pairs the optimizer's state on the device with `optimizer.state`, which has PyTorch's format."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from poptile._errors import Error
from poptile._homes import Home, Reader
from poptile._program import Program
from poptile._tensors import DTYPES, write
from poptile._training_plan import TrainingPlan

_LOSS_SCALE = "poptile.loss_scale"
_NO, _YES = (torch.tensor(flag, dtype=torch.float64, device="cpu") for flag in (0, 1))


def homes_in_optimizer(program: Program, plan: TrainingPlan) -> list[Home]:
    """One for each of the program's weights that is the optimizer's state."""
    homes: list[Home] = []
    types = program.executable.weight_types
    for name in program.updated_weights:
        key, _, owner = name.removeprefix("poptile.").partition(".")
        if name == _LOSS_SCALE:
            homes.append(_LossScale(plan))
        elif name not in program.weights and owner in plan.parameters:
            if key == "step" and plan.kind == "Sgd":
                homes.append(_FirstStep(name, plan.optimizer, plan.parameters[owner]))
            else:
                homes.append(_Entry(name, plan, DTYPES[types[name][0]], types[name][1]))
    return homes


def _in_64_bits(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


class _Entry(Home):
    """The weight `poptile.KEY.PARAMETER`."""

    def __init__(self, name: str, plan: TrainingPlan, dtype: torch.dtype, shape: list[int]) -> None:
        super().__init__(name, self._find)
        self._key, _, owner = name.removeprefix("poptile.").partition(".")
        self._optimizer, self._parameter = plan.optimizer, plan.parameters[owner]
        self._dtype, self._shape, self._step = dtype, torch.Size(shape), f"poptile.step.{owner}"
        # What the device holds it multiplied by.
        self._scaling = (
            1 if self._key == "step" else plan.settings[owner].get("velocity_scaling", 1)
        )
        # This is wide enough for a checkpoint to give the device its own bits back.
        least = self._parameter.dtype.to_real() if self._scaling == 1 else torch.float64
        is_step = self._key == "step"
        self._host_dtype = torch.float32 if is_step else torch.promote_types(dtype, least)

    def for_device(self, host: Tensor) -> Tensor:
        return (host if self._scaling == 1 else _in_64_bits(host) * self._scaling).to(self._dtype)

    def takes_bytes(self, host: Tensor) -> bool:
        is_alike = self._scaling == 1 and host.dtype == self._dtype == self._host_dtype
        return is_alike and host.shape == self._shape and super().takes_bytes(host)

    def store(self, read: Reader) -> None:
        host = self._optimizer.state.get(self._parameter, {}).get(self._key)
        # PyTorch gives a parameter its state at its first step.
        if host is None and not read(self._step):
            return
        value = read(self.name)
        value = value if self._scaling == 1 else _in_64_bits(value) / self._scaling
        if isinstance(host, Tensor) and (host.dtype, host.shape) == (self._host_dtype, self._shape):
            write(host, value)
        else:
            # The copy has memory of PyTorch's own, which can be moved and resized.
            value = value.to(self._host_dtype, copy=True)
            self._optimizer.state[self._parameter][self._key] = value

    def _find(self) -> Tensor | None:
        found = self._optimizer.state.get(self._parameter, {}).get(self._key)
        if found is None or isinstance(found, Tensor):
            return found
        return torch.tensor(found, device="cpu")


class _FirstStep(Home):
    """PyTorch's SGD counts no steps. It tells the first by the lack of a velocity."""

    def __init__(self, name: str, optimizer: Optimizer, parameter: Tensor) -> None:
        def find() -> Tensor:
            velocity = optimizer.state.get(parameter, {}).get("momentum_buffer")
            return _NO if velocity is None else _YES

        super().__init__(name, find)

    def takes_bytes(self, host: Tensor) -> bool:
        return False

    def store(self, read: Reader) -> None:
        pass


class _LossScale(Home):
    """The automatic loss scale and its count of steps, in the state of one parameter.

    They are Python's floats, which `load_state_dict` does not round to the parameter's dtype.
    """

    _KEY = "loss_scale"

    def __init__(self, plan: TrainingPlan) -> None:
        super().__init__(_LOSS_SCALE, self._find)
        self._optimizer, self._holder = plan.optimizer, next(iter(plan.parameters.values()))

    def takes_bytes(self, host: Tensor) -> bool:
        return False

    def store(self, read: Reader) -> None:
        for state in self._optimizer.state.values():
            state.pop(self._KEY, None)
        self._optimizer.state[self._holder][self._KEY] = read(self.name).tolist()

    def _find(self) -> Tensor | None:
        states = self._optimizer.state.values()
        saved = next((state[self._KEY] for state in states if self._KEY in state), None)
        if saved is None:
            return None
        value = torch.tensor(saved, dtype=torch.float64, device="cpu")
        if value.shape != (2,) or not (value.isfinite().all() and value[0] > 0):
            raise Error(
                f"`{self._KEY}` must be a positive scale and a count of steps, but is {saved!r}"
            )
        return value


def hand_over(old: Optimizer, new: Optimizer) -> None:
    """Shares the state of `old` with `new`, for each parameter of which that has none."""
    for parameter in (p for group in new.param_groups for p in group["params"]):
        if old.state.get(parameter) and not new.state.get(parameter):
            new.state[parameter] = dict(old.state[parameter])
