"""The module that scripts train: a little of each kind of state."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

WIDTH = 4


@dataclass
class Settings:
    shift: float = 0.0
    unread: int = 0


class Halve(nn.Module):
    """Like dropout, it acts only in training mode. Unlike it, it draws nothing."""

    def forward(self, x: Tensor) -> Tensor:
        return x * 0.5 if self.training else x


class Model(nn.Module):
    calls: Tensor

    def __init__(self, keeps_state: bool) -> None:
        super().__init__()
        self.a: nn.Module = nn.Linear(WIDTH, WIDTH)
        self.norm, self.halve = nn.BatchNorm1d(WIDTH), Halve()
        self.b: nn.Module = nn.Linear(WIDTH, WIDTH)
        self.scale, self.settings, self.mask = 1.0, Settings(), torch.ones(WIDTH)
        self.keeps_state = keeps_state
        self.register_buffer("calls", torch.zeros(()))
        self.memory, self.last = torch.zeros(WIDTH), torch.zeros(())

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        hidden = self.halve(self.norm(self.a(x).tanh() + x)) * self.mask
        if self.keeps_state:
            hidden = hidden + self.memory
            self.memory = 0.5 * self.memory + hidden.detach()[0] * 0.1
            self.calls = self.calls + 1
        loss = nn.functional.mse_loss(self.b(hidden) * self.scale + self.settings.shift, target)
        self.last = loss.detach()
        return loss
