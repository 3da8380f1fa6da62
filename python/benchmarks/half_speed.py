"""Measures how long simulating a model takes in f16, against f32. The two take turns."""

import copy
import statistics
from functools import partial

import poptile
import pretrained
import torch
from ratios import seconds, verdict

ROUNDS = 9
MAX_RATIO = 1.3


def compare(name: str) -> list[float]:
    """The median time of a call in f32, and in f16."""
    module, inputs = pretrained.load(name)
    options = poptile.Options().showCompilationProgressBar(False)
    runs = []
    for dtype in (torch.float32, torch.float16):
        model = poptile.inferenceModel(copy.deepcopy(module).to(dtype), options)
        arguments = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
        model(*arguments)
        runs.append(partial(model, *arguments))
    rounds = [[seconds(run) for run in runs] for _ in range(ROUNDS)]
    return [statistics.median(taken) for taken in zip(*rounds, strict=True)]


def main() -> None:
    print("\n| Model | `f32` | `f16` | Ratio |\n|---|---|---|---|")
    for name in ("resnet50", "bert"):
        single, half = compare(name)
        ratio = f"{half / single:.2f}x" + verdict(half / single <= MAX_RATIO)
        print(f"| {name} | {single * 1e3:.0f} ms | {half * 1e3:.0f} ms | {ratio} |")


if __name__ == "__main__":
    main()
