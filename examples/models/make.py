"""Makes the example models in this folder, each with an input and PyTorch's output for it."""

import pickle
import re
import zipfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

FOLDER = Path(__file__).resolve().parent


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.output = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x: Tensor) -> Tensor:
        x = self.hidden(x).relu()
        return F.softmax(self.output(x), dim=-1)


class ConvBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(4)
        self.norm.running_mean, self.norm.running_var = torch.randn(4), torch.rand(4) + 0.5

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.conv(x))
        y += x
        return F.max_pool2d(y.relu_(), 2)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.output, self.norm = nn.Linear(8, 24), nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        result: Tensor = self.norm(x + self.output(mixed.transpose(1, 2).flatten(2)))
        return result


@torch.library.custom_op("quant::snap", mutates_args=())
def snap(x: Tensor, step: float) -> Tensor:
    return (x / step).round() * step


snap.register_fake(lambda x, step: torch.empty_like(x))


class Snapped(nn.Module):
    """The loss of weights that are rounded to a grid, by an op that Poptile lacks."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([0.1, 0.4, 0.9, 1.6]))

    def forward(self, x: Tensor) -> Tensor:
        error: Tensor = snap(self.weight, 0.5) - x
        return error.square().sum()


def without_folders(text: str) -> str:
    """Stack traces name the folders of this script and of Python's packages."""
    text = re.sub(r'[^"\n]*[/\\](?=(site|dist)-packages)', "", text)
    return text.replace(f"{FOLDER}/", "")


def tidy(path: Path) -> None:
    """Compresses the archive, and takes this machine's folders out of it."""
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in entries.items():
            if name.endswith(".json"):
                data = without_folders(data.decode()).encode()
            elif name.endswith(".debug_pkl"):
                version, strings, ranges = pickle.loads(data)
                data = pickle.dumps((version, tuple(map(without_folders, strings)), ranges), 2)
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)


def save(name: str, model: nn.Module, x: Tensor) -> None:
    path = FOLDER / name
    if path.suffix == ".pt":
        torch.jit.trace(model.eval(), x).save(path)
    else:
        torch.export.save(torch.export.export(model.eval(), (x,)), path)
    tidy(path)
    loaded = torch.jit.load(path) if path.suffix == ".pt" else torch.export.load(path).module()
    torch.testing.assert_close(loaded(x), model(x))
    np.save(path.with_suffix(".input.npy"), x.numpy())
    np.save(path.with_suffix(".expected.npy"), model(x).numpy())


def main() -> None:
    torch.manual_seed(0)
    with torch.no_grad():
        save("mlp.pt2", Mlp(), torch.randn(2, 8))
        save("conv_block.pt", ConvBlock(), torch.randn(1, 4, 8, 8))
        save("attention.pt2", Attention(), torch.randn(1, 6, 8))
        save("snapped.pt2", Snapped(), torch.randn(4))


if __name__ == "__main__":
    main()
