"""Writes executables in the current format, with PyTorch's results. Run it once for each format.

Between them they hold every kind of step, kernel and op that a file can.
"""

import copy
import sys
import tempfile
from pathlib import Path

import numpy as np
import poptile
import torch
from torch import Tensor, nn

UNARY = """neg abs sign floor ceil round trunc sqrt exp expm1 log log1p log2 log10 sin cos tan asin
    acos atan sinh cosh tanh asinh atanh erf erfc lgamma"""
BINARY = "add sub mul div fmod pow atan2 hypot maximum minimum eq ne lt le gt ge"
BITWISE = "gcd bitwise_left_shift bitwise_right_shift bitwise_and bitwise_or bitwise_xor"


class Ops(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 2, 3, padding=1), nn.BatchNorm1d(2)
        self.cell = nn.RNN(4, 4)

    def forward(self, x: Tensor, index: Tensor) -> dict[str, Tensor]:
        row, other = x[0], x[1].flip(0)
        floats = sum(getattr(torch, name)(row) for name in UNARY.split()) + (row + 1).acosh()
        floats = sum((getattr(torch, name)(row, other) for name in BINARY.split()), floats)
        integers = sum(getattr(torch, name)(index + 5, ~-index + 1) for name in BITWISE.split())
        layers = nn.functional.max_pool1d(self.norm(self.conv(x[None])), 2)
        moved = x.index_add(1, index, x[:, index]).cumsum(1).sort().values
        moved[0, :2] = row.prod()
        (chosen,) = poptile.cond(row.sum() > 0, lambda a: a * 2, [row], lambda a: a - 1, [row])
        padded = nn.functional.pad(self.cell(x)[0].t(), (0, 1), value=-1.5)
        parts = [floats, integers, layers, moved, chosen, padded]
        return {"all": torch.cat([part.flatten().float() for part in parts])}


class Stages(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        with poptile.Block(ipu_id=0):
            x = self.first(x).tanh()
        with poptile.Block(ipu_id=1):
            return nn.functional.mse_loss(self.second(x), y)


def small_chip() -> poptile.Options:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "chip.toml").write_text("tiles = 2")
        return poptile.Options().target(Path(folder, "chip.toml"))


def inference(stem: Path) -> None:
    model, x, index = Ops().eval(), torch.rand(2, 4) * 0.8 + 0.1, torch.tensor([3, 0, 3])
    executor = poptile.inferenceModel(model, small_chip().finestSplit())
    executor.compileAndExport(f"{stem}.ptile", x, index, export_model=False)
    np.savez(f"{stem}.npz", x=x, index=index, expected=model(x, index)["all"].detach())


def training(stem: Path) -> None:
    """It is saved after one step. The loss of the third depends on the optimizer's state."""
    model, x, y = Stages(), torch.randn(6, 4), torch.randn(6, 4)
    twin, options = copy.deepcopy(model), small_chip().replicationFactor(2)
    options.outputMode(poptile.OutputMode.All).Training.gradientAccumulation(3)
    off_chip = poptile.TensorLocationSettings().useOnChipStorage(False).minElementsForOffChip(16)
    options.TensorLocations.setOptimizerLocation(off_chip)
    executor = poptile.trainingModel(model, options, torch.optim.Adam(model.parameters(), 0.1))
    executor(x, y)
    executor.save(f"{stem}.ptile", export_model=False)
    optimizer = torch.optim.Adam(twin.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        twin(x, y).backward()
        optimizer.step()
    losses = torch.stack([twin(*pair) for pair in zip(x, y, strict=True)])
    np.savez(f"{stem}.npz", x=x, y=y, expected=losses.detach())


if __name__ == "__main__":
    torch.manual_seed(0)
    for write in (inference, training):
        write(Path(__file__).with_name(f"format-{sys.argv[1]}-{write.__name__}"))
