"""Scripted modules, and programs with nested graphs. Here they run in every mode."""

import torch
from torch import Tensor, nn
from torch._higher_order_ops.scan import scan
from torch.export import Dim

from cases.harness import EXPORTED, SCRIPTED, Cases, normal

CASES = Cases()


@CASES.add(lambda: (normal(3, 4),), SCRIPTED)
class ScriptedPython(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        self.scales, self.names = {"a": 0.5, "b": 2.0}, ["b", "a"]

    def forward(self, x: Tensor, repeats: int = 2) -> dict[str, Tensor]:
        assert x.dim() == 2, f"{x.shape} is no matrix"
        rows: list[Tensor] = []
        for name in self.names[::-1] * repeats:
            if name.upper() != "C" and name in self.scales:
                rows.insert(0, self.layers(x) * self.scales[name] ** 2)
        return {
            "all": torch.cat(rows).view(-1, x.shape[-1]),
            "last": rows.pop() + torch.tensor([1]),
        }


@CASES.add(lambda: (normal(3, 4),), SCRIPTED)
class ScriptedBranches(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        y, parts = x * 2, [x, x + 1]
        if x.max() > 100:
            raise ValueError("too large")
        if x.abs().sum() > 1:
            y += x.max().item()
            parts[0] = x[int(x.sum(1).argmax())].expand_as(x)
        else:
            y = y - 1
        return y.to(x.half()), parts


@CASES.add(lambda: (normal(4),), SCRIPTED)
class ScriptedLoop(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        history = torch.zeros(8, 4)
        for step in range(8):
            if x.abs().max() < 0.2:
                break
            history[step] = x
            x = x / 2
        return history


@CASES.add(lambda: (normal(4),), SCRIPTED)
class ScriptedState(nn.Module):
    """It replaces its buffers, where other modules write to them."""

    last: Tensor
    before_last: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("last", normal(4))
        self.register_buffer("before_last", normal(4))

    def forward(self, x: Tensor) -> Tensor:
        oldest = self.before_last
        self.before_last = self.last
        if x.abs().sum() > 0:
            self.last = self.last + x
        return oldest


@CASES.add(
    lambda: (normal(5, 4),),
    EXPORTED,
    dynamic=(lambda: (normal(6, 4),), (({0: Dim.AUTO},),)),
)
def nested_graphs(x: Tensor) -> object:
    y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    halved = torch.while_loop(lambda z: z.abs().max() > 0.1, lambda z: (z / 2,), (y,))
    with torch.autocast("cpu", enabled=False):
        part = x[: x.shape[0] >> 1] * x.max().item()
    return halved, part, scan(lambda total, row: (total + row, total * row), x[0].clone(), x)
