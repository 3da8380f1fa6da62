"""Measures how a training compile grows with a model's depth, and how soon Ctrl-C stops it."""

import os
import signal
import threading
import time

import poptile
import torch
from torch import Tensor, nn

DEPTHS = (10, 100, 1000)
# Into the deepest compile, as shares of its time.
INTERRUPTIONS = (0.2, 0.5, 0.7, 0.9)


class Blocks(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        blocks = ((nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)) for _ in range(depth))
        self.blocks = nn.Sequential(*(nn.Sequential(*block, nn.ReLU()) for block in blocks))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.mse_loss(self.blocks(x), x)


def compile_seconds(model: Blocks) -> float:
    start = time.perf_counter()
    poptile.trainingModel(model).compile(torch.zeros(2, 4, 8, 8))
    return time.perf_counter() - start


def seconds_to_stop(model: Blocks, delay: float) -> float | None:
    """From a Ctrl-C after `delay` until the compile ends, unless it ended before."""
    timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
    start = time.perf_counter()
    timer.start()
    try:
        compile_seconds(model)
        timer.cancel()
    except KeyboardInterrupt:
        return time.perf_counter() - start - delay
    return None


def main() -> None:
    # A job that a shell starts in the background ignores the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    compile_seconds(Blocks(1))
    print("\n| Blocks | Capture and compile | Per block |\n|---|---|---|")
    for depth in DEPTHS:
        model = Blocks(depth)
        seconds = compile_seconds(model)
        print(f"| {depth} | {seconds:.2f} s | {seconds / depth * 1e3:.1f} ms |", flush=True)
    stops = [seconds_to_stop(model, share * seconds) for share in INTERRUPTIONS]
    slowest = max(stop for stop in stops if stop is not None)
    print(f"\nCtrl-C stops the deepest within {slowest:.2f} s" + " MISSED" * (slowest > 1))


if __name__ == "__main__":
    main()
