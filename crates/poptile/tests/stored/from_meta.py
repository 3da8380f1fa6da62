"""Writes a model with an open batch size from the `meta` device, so that it has no weights."""

from pathlib import Path

import torch
from from_pytorch import hide_folders
from torch import Tensor, nn


class Squares(nn.Module):
    """Its loss is the sum of (w·x)² over the batch."""

    def __init__(self) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.empty(2))

    def forward(self, x: Tensor) -> Tensor:
        return (x @ self.w).square().sum()


def main() -> None:
    with torch.device("meta"):
        model, x = Squares(), torch.empty(2, 2)
    path = Path(__file__).resolve().with_name("meta.pt2")
    batch = torch.export.Dim("batch")
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=[{0: batch}]), path)
    hide_folders(str(path), [Path(torch.__file__).parents[1], path.parent])


if __name__ == "__main__":
    main()
