"""Measures the least that a model can cost, and how the cost grows with batch and length."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import poptile
import torch
from command import run
from models import load
from ratios import seconds, verdict

ROUNDS = 5
MAX_ONE_OP_SECONDS = 0.005
MAX_LATER_CALL_SECONDS = 200e-6
MAX_CHAIN_RATIO = 15


def one_op(command: Path, folder: Path) -> str:
    model = folder / "relu.pt2"
    relu, x = torch.nn.ReLU(), torch.randn(32, 32)
    torch.export.save(torch.export.export(relu, (x,)), model)
    runs = [run(command, model) for _ in range(21)]
    first = statistics.median(own.compile_seconds + own.run_seconds for own in runs)
    later = seconds(partial(poptile.inferenceModel(relu), x), 5000)
    return (
        f"One op, compiled and run once in a new process: {first * 1e3:.2f} ms"
        f"{verdict(first < MAX_ONE_OP_SECONDS)}\nOne op, called again from Python: "
        f"{later * 1e6:.0f} µs{verdict(later < MAX_LATER_CALL_SECONDS)}"
    )


def chain(command: Path, folder: Path) -> str:
    """Products do not fuse."""
    (folder := folder / "chain").mkdir()
    np.save(folder / "input0.npy", np.eye(4, dtype=np.float32))
    taken = []
    for length in (10_000, 100_000):
        ops = (f"%v{i + 1} = aten.mm(%v{i}, %v{i})" for i in range(length))
        lines = ["aten {", "input %v0: f32[4,4]", *ops, f"return %v{length}", "}"]
        (model := folder / f"{length}.txt").write_text("\n".join(lines))
        taken.append(statistics.median(run(command, model).compile_seconds for _ in range(3)))
    short, long = taken
    ratio = f"{long / short:.1f}x{verdict(long / short <= MAX_CHAIN_RATIO)}"
    return f"Compiling a chain of 10,000 ops: {short:.2f} s; of 100,000: {long:.2f} s, {ratio}"


def batches(name: str) -> str:
    model, inputs = load(name)
    calls = []
    for size in (1, 10):
        calls.append(
            partial(poptile.inferenceModel(model), *(torch.cat([x] * size) for x in inputs))
        )
        calls[-1]()
    rounds = [[seconds(call) for call in calls] for _ in range(ROUNDS)]
    one, ten = map(statistics.median, zip(*rounds, strict=True))
    ratio = f"{ten / one:.1f}x{verdict(ten / one <= 10)}"
    return f"{name} at batch 1: {one * 1e3:.0f} ms; at batch 10: {ten * 1e3:.0f} ms, {ratio}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--poptile", type=Path, required=True, help="a release build")
    command = parser.parse_args().poptile
    with tempfile.TemporaryDirectory() as folder:
        print("", one_op(command, Path(folder)), chain(command, Path(folder)), sep="\n")
    for name in ("resnet18", "resnet50", "minilm"):
        print(batches(name), flush=True)


if __name__ == "__main__":
    main()
