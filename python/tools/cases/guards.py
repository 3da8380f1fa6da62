"""Programs whose inputs have names that are alike.

Each takes vectors of any length, and was exported with 5 elements in each. `NAME.AT.pt2` guards the
input at position `AT`, whose length must not be 7.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


class Guarded(nn.Module):
    def __init__(self, at: int) -> None:
        super().__init__()
        self.at = at

    def doubled(self, *arguments: object) -> list[Tensor]:
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
        assert tensors[self.at].shape[0] % 3 != 1
        return [tensor * 2 for tensor in tensors]


class Capitals(Guarded):
    def forward(self, X: Tensor, x: Tensor) -> list[Tensor]:
        return self.doubled(X, x)


class Nested(Guarded):
    def forward(self, x_1: Tensor, x: list[Any], keys: dict[str, Tensor]) -> list[Tensor]:
        return self.doubled(x_1, x, keys)


class Variadic(Guarded):
    def forward(self, *rest: Tensor, k: Tensor, **more: Tensor) -> list[Tensor]:
        return self.doubled(rest, more, k)


def save_all(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    a, b, c, d = (torch.randn(5) for _ in range(4))
    calls: list[tuple[type[Guarded], tuple[Any, ...], dict[str, Any], bool]] = [
        (Capitals, (a, b), {}, False),
        (Nested, (a, [3, b], {"A": c, "a": d}), {}, False),
        (Variadic, (a, b), {"K": c, "k": d}, False),
        (Nested, (a, [3, b], {"A": c, "a": d}), {}, True),
    ]
    for kind, args, kwargs, strict in calls:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        shapes = torch.export.ShapesCollection()
        for tensor in tensors:
            shapes[tensor] = {0: torch.export.Dim.AUTO}
        name = kind.__name__.lower() + "_strict" * strict
        for at in range(len(tensors)):
            program = torch.export.export(
                kind(at), args, kwargs, dynamic_shapes=shapes, strict=strict
            )
            torch.export.save(program, folder / f"{name}.{at}.pt2")
