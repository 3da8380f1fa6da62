"""What a model's code and file can hold beside ops: containers, sizes, and stored tensors."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim

from cases.harness import EXPORTED, Cases, integers, normal

CASES = Cases()


class Pair(NamedTuple):
    low: Tensor
    high: Tensor


@CASES.add(lambda: (normal(2), (normal(2), normal(1)), {"b": normal(2), "a": normal(2)}))
def nested_inputs(x: Tensor, pair: tuple[Tensor, Tensor], named: dict[str, Tensor]) -> object:
    return x - pair[0], [x * pair[1], named["a"] / named["b"]], (x, (x + 1,))


@CASES.add(lambda: (normal(2),))
def dict_output(x: Tensor) -> object:
    return {"logits": x * 2, "hidden é": x + 1}


@CASES.add(lambda: (normal(2),), ["model.pt"])
def named_tuple_output(x: Tensor) -> object:
    return Pair(x - 1, x + 1)


@CASES.add(lambda: (normal(4, 6, dtype=torch.float16), integers(0, 9, 3, dtype=torch.int32)))
def size_arithmetic(x: Tensor, n: Tensor) -> object:
    rows, columns = x.shape
    half = rows * columns // 2
    half += 0
    return (
        [x.view(half, -1), x[: rows - 1, -(columns % 4) :], x.reshape(x.numel()), x[:, : 7 - rows]],
        [
            x / columns,
            x * columns**-0.5,
            n * rows,
            n + rows / 8,
            n - (1 - rows) // 2,
            n * (2 / rows),
        ],
        [torch.arange(columns), x.new_ones(rows, 2), torch.full((2,), columns)],
    )


@CASES.add(
    lambda: (normal(5, 4), normal(5)),
    EXPORTED,
    dynamic=(lambda: (normal(3, 4), normal(3)), (({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}),)),
)
def dynamic_sizes(x: Tensor, y: Tensor) -> object:
    rows = x.shape[0]
    return x.view(rows * 2, 2) / rows, y.sum() + torch.arange(y.shape[0] + 1)


@CASES.add(lambda: (normal(3),))
def without_gradients(x: Tensor) -> object:
    with torch.enable_grad():
        y = x.sin()
        with torch.no_grad():
            z, w = y * 2, y.cos()
    return z + x, w


@CASES.add(lambda: (integers(0, 5, 3),))
class StoredTensors(nn.Module):
    strided: Tensor
    window: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.project = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.project.weight = self.embed.weight
        self.unused = nn.Linear(2, 2)
        storage = normal(6, 5)
        self.register_buffer("strided", storage.t()[:3, 1:])
        self.register_buffer("window", storage[2:5])
        self.register_buffer("whole", storage)
        self.register_buffer("nothing", normal(0, 2))
        self.register_buffer("brain", normal(5, dtype=torch.bfloat16))
        self.small, self.large = normal(5), normal(8, 5)

    def forward(self, tokens: Tensor) -> object:
        y = self.project(self.embed(tokens))
        stored = [buffer * 2 for buffer in self.buffers()]
        return y + self.strided * self.window, y * self.small, y @ self.large.t(), stored


@CASES.add(lambda: (normal(2, 3),))
class SharedModule(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layer = nn.Linear(3, 3)
        self.layers = nn.ModuleList([layer, nn.Tanh(), layer])
        self.named = nn.ModuleDict({"a b": nn.Linear(3, 1)})

    def forward(self, x: Tensor) -> object:
        for layer in self.layers:
            x = layer(x)
        return self.named["a b"](x)
