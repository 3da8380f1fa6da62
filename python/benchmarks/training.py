"""Measures a simulated training step against eager PyTorch's, in turns on the same threads."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import poptile
import torch
from pretrained import load
from torch import Tensor, nn

BATCH = 4
ROUNDS = 7
MAX_RATIO = 4.0

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "resnet18": partial(torch.optim.SGD, lr=1e-3, momentum=0.9),
    "minilm": partial(torch.optim.AdamW, lr=2e-5),
}


class Classifier(nn.Module):
    """Takes a model's last output as the scores of classes, and returns their loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, labels: Tensor, *inputs: Tensor) -> Tensor:
        output = self.model(*inputs)
        return nn.functional.cross_entropy(
            output[-1] if isinstance(output, tuple) else output, labels
        )


def seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def compare(name: str) -> str:
    """One row of the table."""
    model, example = load(name)
    # Batch norm is in training mode, and dropout is off.
    ours = Classifier(model).train(name == "resnet18")
    theirs = copy.deepcopy(ours)
    inputs = [
        torch.arange(BATCH),
        *(torch.cat([x.roll(i, -1) for i in range(BATCH)]) for x in example),
    ]
    optimizer = OPTIMIZERS[name](theirs.parameters())
    executor = poptile.trainingModel(ours, optimizer=OPTIMIZERS[name](ours.parameters()))

    def eager() -> None:
        optimizer.zero_grad()
        theirs(*inputs).backward()
        optimizer.step()

    simulated = partial(executor, *inputs)
    first = seconds(simulated)
    eager()
    rounds = [(seconds(simulated), seconds(eager)) for _ in range(ROUNDS)]
    step, their_step = map(statistics.median, zip(*rounds, strict=True))
    ratio = f"{step / their_step:.2f}x" + ("" if step / their_step <= MAX_RATIO else " MISSED")
    fullest = executor.report()["memory"]["max_tile_bytes"]
    times = f"{first:.1f} s | {step * 1e3:.0f} ms | {their_step * 1e3:.0f} ms"
    return f"| {name} | {times} | {ratio} | {fullest:,} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=OPTIMIZERS)
    names = parser.parse_args().names
    print(
        "\n| Model | First call | Training step | Eager | Slower by | Bytes on the fullest tile |"
    )
    print("|---" * 6 + "|")
    for name in names:
        print(compare(name), flush=True)


if __name__ == "__main__":
    main()
