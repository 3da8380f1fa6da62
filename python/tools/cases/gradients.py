"""Models whose gradients are not those of the ops in their files.

Each has a folder with its files and `step.safetensors`: the input `x`, and each parameter after one
step of SGD at a rate of 1 and a weight decay of 0.25 in eager PyTorch. A file that must be refused
has `refused` in its name.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cases.harness import save_tensors


class Through(torch.autograd.Function):
    """Its gradient is the opposite of an identity's, whatever it computes."""

    @staticmethod
    def forward(context: Any, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return function(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, -gradients[0]


def through(function: Callable[[Tensor], Tensor], x: Tensor) -> Any:
    return Through.apply(function, x)


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x: Tensor) -> Any:
        y = self.first(x)
        return self.second(self.middle(x, y) + y).square().mean()

    def middle(self, x: Tensor, y: Tensor) -> Any:
        return y


class Rounding(Net):
    def middle(self, x: Tensor, y: Tensor) -> Any:
        return through(torch.round, y)


class Comparing(Net):
    def middle(self, x: Tensor, y: Tensor) -> Any:
        return through(lambda z: (z > 0).float(), y)


class Reversing(Net):
    def forward(self, x: Tensor) -> Any:
        y = Through.apply(lambda z: z, self.first(x))
        return self.second(y).square().mean()


class Checkpointed(Net):
    def middle(self, x: Tensor, y: Tensor) -> Any:
        y = checkpoint(self.second, y, use_reentrant=True)
        with torch.enable_grad():
            return y + self.second(x)


class OnInputs(Net):
    def middle(self, x: Tensor, y: Tensor) -> Any:
        return through(torch.round, x)


class Block(Net):
    def middle(self, x: Tensor, y: Tensor) -> Any:
        with torch.no_grad():
            return y.sin()


class Decorated(Net):
    @torch.no_grad()
    def middle(self, x: Tensor, y: Tensor) -> Any:
        return y.sin()


class Teacher(Net):
    def middle(self, x: Tensor, y: Tensor) -> Any:
        with torch.no_grad():
            return through(torch.round, y).sin()


class Measured(Net):
    def forward(self, x: Tensor) -> Any:
        loss = super().forward(x)
        with torch.no_grad():
            return loss, loss.exp()


class Wrapper(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return torch.sin(*args, **kwargs)


class Unregistered(Net):
    """Its `forward` frames outnumber its modules, though it has no function."""

    def middle(self, x: Tensor, y: Tensor) -> Any:
        return nn.Tanh()(Wrapper()(y))


class Branching(Net):
    """The side that is not taken gets gradients of zeros, so its weights decay."""

    def __init__(self) -> None:
        super().__init__()
        self.spare = nn.Linear(2, 2)

    def middle(self, x: Tensor, y: Tensor) -> Any:
        return torch.cond(y.sum() > 100, lambda z: self.spare(z), torch.sin, (y,))


class Scripted(nn.Module):
    """The side that is not taken gets no gradients."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.spare = (nn.Linear(2, 2) for _ in range(3))

    def forward(self, x: Tensor) -> Any:
        y = self.first(x)
        with torch.no_grad():
            y.add_(1)
            scale = y.sin()
        if y.sum() < 100:  # noqa: SIM108
            y = self.second(y * scale) / y.abs().max().item()
        else:
            y = self.spare(y)
        return y.square().mean()


class Frozen(Net):
    def __init__(self) -> None:
        super().__init__()
        self.first.bias.requires_grad_(False)


# Each with the forms that train as it does, and those that are refused. PyTorch cannot save the
# trace of a function, and a trace does not show a block.
MODELS: list[tuple[type[nn.Module], str, str]] = [
    (Rounding, "", "model core strict"),
    (Comparing, "", "model core strict"),
    (Reversing, "", "model core strict"),
    (Checkpointed, "", "model core"),
    (OnInputs, "model core strict", ""),
    (Block, "model strict", "core"),
    (Decorated, "model", "core trace"),
    (Teacher, "model", "core"),
    (Measured, "model core strict trace", ""),
    (Unregistered, "model core", ""),
    (Branching, "model core", ""),
    (Scripted, "script", ""),
    (Frozen, "model core strict trace", ""),
]


def save_all(root: Path) -> None:
    for kind, followed, refused in MODELS:
        torch.manual_seed(0)
        model, x, folder = kind(), torch.randn(3, 2), root / kind.__name__.lower()
        folder.mkdir(parents=True, exist_ok=True)
        for form in followed.split() + refused.split():
            stem = folder / (f"{form}_refused" if form in refused else form)
            if form == "trace":
                torch.jit.trace(model, (x,), check_trace=False).save(f"{stem}.pt")
                continue
            if form == "script":
                torch.jit.script(model).save(f"{stem}.pt")
                continue
            program = torch.export.export(model, (x,), strict=form == "strict")
            program = program.run_decompositions() if form == "core" else program
            torch.export.save(program, f"{stem}.pt2")
        results = model(x)
        (results[0] if isinstance(results, tuple) else results).backward()
        torch.optim.SGD(model.parameters(), 1, weight_decay=0.25).step()
        save_tensors({"x": x, **model.state_dict()}, folder / "step.safetensors")
