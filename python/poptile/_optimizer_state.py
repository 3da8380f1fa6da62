"""Pairs the optimizer's state on the device with `optimizer.state`, which has PyTorch's format."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from poptile._program import Program
from poptile._tensors import DTYPES
from poptile._training_plan import TrainingPlan


@dataclass(frozen=True, eq=False)
class _Entry:
    """The weight `poptile.KEY.PARAMETER`."""

    parameter: Tensor
    key: str
    dtype: torch.dtype
    shape: list[int]
    scaling: float

    def found_in(self, optimizer: Optimizer) -> Any:
        return optimizer.state.get(self.parameter, {}).get(self.key)

    @property
    def host_dtype(self) -> torch.dtype:
        """Wide enough for a checkpoint to give the device its own bits back."""
        if self.key == "step":
            return torch.float32
        least = self.parameter.dtype if self.scaling == 1 else torch.float64
        return torch.promote_types(self.dtype, least)


class OptimizerState:
    """The state of one program, as the optimizer had it when that was loaded."""

    def __init__(self, program: Program, plan: TrainingPlan) -> None:
        self._entries: dict[str, _Entry] = {}
        types = program.executable.weight_types
        for name in program.executable.updated_weights:
            key, _, owner = name.removeprefix("poptile.").partition(".")
            if name not in program.weights and owner in plan.parameters:
                dtype, shape = types[name]
                scaling = plan.settings[owner].get("velocity_scaling", 1) if key != "step" else 1
                parameter = plan.parameters[owner]
                self._entries[name] = _Entry(parameter, key, DTYPES[dtype], shape, scaling)
        self.step_names = [name for name, entry in self._entries.items() if entry.key == "step"]
        # PyTorch's SGD counts no steps. It tells the first by the lack of a velocity.
        uncounted = self.step_names if plan.kind == "Sgd" else []
        self._uncounted = {name: self._entries.pop(name).parameter for name in uncounted}
        self._hosts = {name: e.found_in(plan.optimizer) for name, e in self._entries.items()}
        self.is_created = False

    def first_values(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """What to upload. The program has first values for the rest."""
        values = {n: self.for_device(n) for n, host in self._hosts.items() if host is not None}
        for name, parameter in self._uncounted.items():
            has_stepped = optimizer.state.get(parameter, {}).get("momentum_buffer") is not None
            values[name] = torch.tensor(has_stepped, dtype=torch.float64, device="cpu")
        return values

    def for_device(self, name: str) -> Tensor:
        entry, host = self._entries[name], torch.as_tensor(self._hosts[name], device="cpu")
        return (host if entry.scaling == 1 else host.double() * entry.scaling).to(entry.dtype)

    def scaling(self, name: str) -> float:
        """What the device holds the weight multiplied by. It need not be state."""
        return self._entries[name].scaling if name in self._entries else 1

    def is_replaced_in(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer has other state now, as after its `load_state_dict`."""
        entries = self._entries.items()
        return any(entry.found_in(optimizer) is not self._hosts[name] for name, entry in entries)

    def tensors(self) -> dict[str, Tensor]:
        """The host's tensors so far, by the name of the weight."""
        return {name: host for name, host in self._hosts.items() if isinstance(host, Tensor)}

    def create_in(self, optimizer: Optimizer) -> None:
        """Gives the optimizer a tensor for each entry, as its first step would."""
        for name, entry in self._entries.items():
            host = self._hosts[name]
            if not isinstance(host, Tensor) or host.dtype != entry.host_dtype:
                with torch.inference_mode(False):
                    host = torch.zeros(entry.shape, dtype=entry.host_dtype, device="cpu")
                optimizer.state[entry.parameter][entry.key] = self._hosts[name] = host
        self.is_created = True

    def drop_from(self, optimizer: Optimizer) -> None:
        """Makes the optimizer start afresh, unless it has been given other state."""
        if not self.is_replaced_in(optimizer):
            for entry in self._entries.values():
                optimizer.state.pop(entry.parameter, None)


def hand_over(old: Optimizer, new: Optimizer) -> None:
    """Shares the state of `old` with `new`, for each parameter of which that has none."""
    for parameter in (p for group in new.param_groups for p in group["params"]):
        if old.state.get(parameter) and not new.state.get(parameter):
            new.state[parameter] = dict(old.state[parameter])
