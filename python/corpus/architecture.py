"""What the corpus knows of an architecture, and how it draws weights and inputs for one."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from suites.case import seed
from torch import Tensor, nn

Sizes = Mapping[str, int]
Inputs = dict[str, Tensor]

VOCABULARY = 96


class Port(NamedTuple):
    """An input. An axis with a name is left open in the files."""

    name: str
    shape: tuple[int | str, ...]
    holds: Literal["signal", "tokens", "mask"] = "signal"

    @property
    def open_axes(self) -> dict[int, str]:
        return {axis: size for axis, size in enumerate(self.shape) if isinstance(size, str)}


@dataclass(frozen=True, eq=False)
class Architecture:
    name: str
    build: partial[nn.Module]
    ports: tuple[Port, ...]

    sizes: Mapping[str, tuple[int, int, int]]
    """For each open axis but the batch: its size in the example, and two others."""

    takes_keywords: bool = False

    def recipe(self) -> str:
        """A text that changes whenever the model or its inputs do."""
        build = inspect.getsource(self.build.func), self.build.args, self.build.keywords
        return repr((build, self.ports, self.sizes, self.takes_keywords))

    def sizes_at(self, choice: int, batch: int) -> Sizes:
        return {"batch": batch, **{axis: sizes[choice] for axis, sizes in self.sizes.items()}}

    @property
    def example_sizes(self) -> Sizes:
        return self.sizes_at(0, batch=2)

    def inputs(self, sizes: Sizes, draw: int) -> Inputs:
        generator = torch.Generator().manual_seed(draw)
        return {port.name: _draw_input(port, sizes, generator) for port in self.ports}

    def model(self) -> nn.Module:
        """With seeded weights, with which every layer has a say in the output."""
        seed(self.name)
        model = self.build().eval()
        with torch.no_grad():
            for module in model.modules():
                for name, parameter in module.named_parameters(recurse=False):
                    _draw_parameter(module, name, parameter)
            self._fit_statistics(model)
        return model

    def _fit_statistics(self, model: nn.Module) -> None:
        norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        if not norms:
            return
        for norm in norms:
            norm.train().momentum = 1.0
        inputs = self.inputs(self.sizes_at(0, batch=16), draw=0)
        model(**inputs) if self.takes_keywords else model(*inputs.values())
        model.eval()


def _draw_parameter(module: nn.Module, name: str, parameter: Tensor) -> None:
    """Libraries start heads and layer scales at 0, and attention so small that it is uniform."""
    is_vector = parameter.squeeze().dim() <= 1
    if isinstance(module, nn.Embedding):
        parameter.normal_(0, 0.5)
    elif "weight" in name and not is_vector:
        # A ReLU follows most convolutions, and halves the variance.
        gain = 2 if parameter.dim() > 2 else 1
        parameter.normal_(0, math.sqrt(gain / parameter[0].numel()))
    elif any(word in name for word in ("weight", "gamma", "scale", "gain", "lambda")):
        parameter.uniform_(0.5, 1.0)
    elif isinstance(module, nn.modules.batchnorm._BatchNorm):
        # With half of the ReLUs shut, a deep random network would amplify every rounding.
        parameter.uniform_(0.5, 1.0)
    elif parameter.abs().max() < 0.5:
        parameter.normal_(0, 0.2)


def _draw_input(port: Port, sizes: Sizes, generator: torch.Generator) -> Tensor:
    shape = [sizes[size] if isinstance(size, str) else size for size in port.shape]
    if port.holds == "tokens":
        # The first few are the libraries' marks for padding and for the ends of a text.
        return torch.randint(4, VOCABULARY, shape, generator=generator)
    if port.holds == "mask":
        lengths = shape[1] - 1 - torch.arange(shape[0]) % 3
        return (torch.arange(shape[1]) < lengths[:, None]).long()
    # Each channel has a level of its own, or a mean over positions would be alike for all inputs.
    levels = torch.randn(shape[:2] + [1] * (len(shape) - 2), generator=generator)
    return torch.randn(shape, generator=generator) + levels / 2
