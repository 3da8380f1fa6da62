"""Measures a simulated training step against eager PyTorch's, in turns on the same threads."""

import argparse
import copy
import statistics
from collections.abc import Callable
from functools import partial

import poptile
import torch
from pretrained import load
from ratios import Ratios, seconds
from torch import Tensor, nn

BATCH = 4
ROUNDS = 7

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


def compare(name: str) -> tuple[float, float]:
    """The seconds of our step, and of PyTorch's."""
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
    simulated()
    eager()
    rounds = [(seconds(simulated), seconds(eager)) for _ in range(ROUNDS)]
    step, their_step = map(statistics.median, zip(*rounds, strict=True))
    return step, their_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=OPTIMIZERS)
    rows = {name: compare(name) for name in parser.parse_args().names}
    print(Ratios("Training step in `tiles` mode", "Eager", 2.5, 3, rows=rows))


if __name__ == "__main__":
    main()
