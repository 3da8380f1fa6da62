"""Measures how long simulating a model takes in f16, against f32. The two take turns."""

import copy
import statistics
import time

import poptile
import pretrained
import torch

ROUNDS = 9
MAX_RATIO = 1.3


def seconds(name: str) -> list[float]:
    """The median time of a call in f32, and in f16."""
    module, inputs = pretrained.load(name)
    options = poptile.Options().showCompilationProgressBar(False)
    runs = []
    for dtype in (torch.float32, torch.float16):
        model = poptile.inferenceModel(copy.deepcopy(module).to(dtype), options)
        arguments = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
        model(*arguments)
        runs.append((model, arguments))
    times: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for (model, arguments), taken in zip(runs, times, strict=True):
            start = time.perf_counter()
            model(*arguments)
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in times]


def main() -> None:
    print("\n| Model | `f32` | `f16` | Ratio |\n|---|---|---|---|")
    for name in ("resnet50", "bert"):
        single, half = seconds(name)
        ratio = f"{half / single:.2f}x" + ("" if half / single <= MAX_RATIO else " MISSED")
        print(f"| {name} | {single * 1e3:.0f} ms | {half * 1e3:.0f} ms | {ratio} |")


if __name__ == "__main__":
    main()
