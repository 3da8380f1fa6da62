"""Writes one small model as the installed PyTorch saves it. Run it with each old release."""

from pathlib import Path
from zipfile import ZipFile

import numpy as np
import torch
from torch import Tensor, nn


class Net(nn.Module):
    """Has tied weights, a transposed one, two in one storage, and a closed-over tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.strided = nn.Parameter(torch.randn(5, 4).t())
        shared = torch.randn(12)
        self.register_buffer("even", shared[0:10:2])
        self.register_buffer("last", shared[7:])
        self.offset = torch.randn(5)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.conv(x)).relu_()
        y = self.second(self.first(y).tanh()) @ self.strided
        return (y * self.even + self.last + self.offset).flatten(1).softmax(-1)


def hide_folders(archive: str, folders: list[Path]) -> None:
    """Blanks them in stack traces. Lengths stay, since pickles and source maps count bytes."""
    with ZipFile(archive) as old:
        entries = [(entry, old.read(entry)) for entry in old.infolist()]
    with ZipFile(archive, "w") as new:
        for entry, data in entries:
            for folder in map(bytes, folders):
                data = data.replace(folder, b"." * len(folder))
            new.writestr(entry, data)


def main() -> None:
    torch.manual_seed(0)
    model, x = Net().eval(), torch.randn(2, 2, 4, 4)
    stem = Path(__file__).with_name("torch-" + ".".join(torch.__version__.split(".")[:2]))
    torch.jit.trace(model, x).save(f"{stem}.pt")
    torch.export.save(torch.export.export(model, (x,)), f"{stem}.pt2")
    for suffix in "pt", "pt2":
        hide_folders(f"{stem}.{suffix}", [Path(torch.__file__).parents[1], stem.resolve().parent])
    np.savez(f"{stem}.npz", x=x.numpy(), expected=model(x).detach().numpy())


if __name__ == "__main__":
    main()
