"""The models whose stages are kept as snapshots.

Each shows one pattern, and is just large enough to need several tiles.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cases.harness import Cases, flags, integers, normal

CASES = Cases()


def batch_norm(channels: int) -> nn.BatchNorm2d:
    """With statistics that are not the identity."""
    norm = nn.BatchNorm2d(channels)
    norm.running_mean, norm.running_var = normal(channels), normal(channels).abs() + 0.5
    return norm


@CASES.add(lambda: (normal(16, 64),))
class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.output = nn.Linear(64, 64), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> object:
        return self.output(F.relu(self.hidden(x)))


@CASES.add(lambda: (normal(1, 8, 12, 12),))
class ConvBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 16, 3, padding=1), batch_norm(16)
        self.act, self.pool = nn.ReLU(inplace=True), nn.MaxPool2d(2)

    def forward(self, x: Tensor) -> object:
        return self.pool(self.act(self.norm(self.conv(x))))


@CASES.add(lambda: (normal(1, 16, 8, 8),))
class SkipBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(16, 16, 1, bias=False), batch_norm(16)

    def forward(self, x: Tensor) -> object:
        y = self.norm(self.conv(x))
        y += x
        return y.relu().mean((2, 3))


@CASES.add(lambda: (normal(1, 8, 15, 15),))
class DepthwisePool(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, stride=2, padding=1, groups=8, bias=False)
        self.pool = nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False)

    def forward(self, x: Tensor) -> object:
        return self.pool(self.conv(x))


@CASES.add(lambda: (normal(1, 16, 32), flags(16)))
class AttentionBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.norm = nn.Linear(32, 96, bias=False), nn.LayerNorm(32)

    def forward(self, x: Tensor, mask: Tensor) -> object:
        query, key, value = self.qkv(x).view(1, 16, 3, 2, 16).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, mask.view(1, 1, 1, 16))
        return self.norm(x + mixed.transpose(1, 2).flatten(2))


@CASES.add(lambda: (integers(0, 2000, 4),))
class TiedEmbedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(2000, 8), nn.Linear(8, 2000, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids: Tensor) -> object:
        return self.head(self.embed(ids))


@CASES.add(lambda: (normal(32, 32), normal(32)))
def write_through_view(x: Tensor, column: Tensor) -> object:
    y = x * 2
    y.t()[3].add_(column)
    return y


@CASES.add(lambda: (normal(64, 32),))
class RunningTotal(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.total = nn.Buffer(normal(32))

    def forward(self, x: Tensor) -> object:
        self.total.add_(x.relu_().mean(0))
        return self.total * 0.5


@CASES.add(lambda: (integers(-9, 9, 32, 32, dtype=torch.int8), normal(32), flags(32, 1)))
def mixed_dtypes(small: Tensor, scale: Tensor, keep: Tensor) -> object:
    return torch.where(keep, small * scale, 0.5), (small + 120) > keep


@CASES.add(lambda: (normal(8, 64, dtype=torch.float16),))
class HalfLinear(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(64, 32, dtype=torch.float16)

    def forward(self, x: Tensor) -> object:
        return torch.sigmoid(self.layer(x))


@CASES.add(lambda: (normal(24, 30), normal(32, 10)))
def pad_and_concat(x: Tensor, y: Tensor) -> object:
    return torch.cat([F.pad(x, (1, 1), value=-1.0), y.t()[::2].flip(1)])


@CASES.add(lambda: (normal(), normal(0, 3)))
def scalar_and_empty(number: Tensor, nothing: Tensor) -> object:
    return number.exp() + torch.arange(3) * 2, nothing.sum(0), nothing * number
