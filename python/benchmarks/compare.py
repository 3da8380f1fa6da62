"""Measures compiling and inference against PyTorch and ONNX Runtime, on the same threads.

They take turns, so that a slow spell of the machine falls on all, and each figure is the median of
the rounds. This process imports no PyTorch: a child's peak memory starts from its parent's.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
from command import run
from ratios import THREADS, Ratios, hardware, verdict

CALLS = 5
MIN_THREAD_GAIN = 1.7
HERE = Path(__file__).parent


class Peer:
    """PyTorch, in a process of its own whose compiler has empty caches."""

    def __init__(self, name: str) -> None:
        self.cache = tempfile.TemporaryDirectory()
        folders = dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], self.cache.name)
        self.process = subprocess.Popen(
            [sys.executable, HERE / "peer.py", name, str(CALLS)],
            env=os.environ | folders | {"POPTORCH_CACHE_DIR": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.weight_bytes = self.answer()

    def close(self) -> None:
        self.process.communicate()
        self.cache.cleanup()

    def answer(self) -> float:
        assert self.process.stdout is not None
        return float(self.process.stdout.readline() or sys.exit("PyTorch failed"))

    def ask(self, request: str) -> float:
        print(request, file=self.process.stdin, flush=True)
        return self.answer()


def check(poptile: Path, folder: Path) -> None:
    """Speed counts only if the numbers are PyTorch's. This also brings the files into memory."""
    expected = np.load(folder / "expected.npy", mmap_mode="r")
    for file, mode in ("model.pt2", "tiles"), ("model.pt2", "evaluate"), ("model.onnx", "tiles"):
        with tempfile.TemporaryDirectory() as out:
            run(poptile, folder / file, f"--mode={mode}", f"--out={out}")
            error = np.abs(np.load(Path(out, "0.npy")) - expected).max() / np.abs(expected).max()
        if not error <= 1e-4:
            sys.exit(f"{folder / file} is off by {error:.1e} of its largest output in {mode} mode")


def on_one_thread(poptile: Path, model: Path, copies: int) -> float:
    """The time of a call, while so many processes make it side by side."""

    def call(_: int) -> float:
        return run(poptile, model, f"--repeat={CALLS}", threads=1).run_seconds

    with ThreadPoolExecutor(copies) as pool:
        return statistics.harmonic_mean(list(pool.map(call, range(copies))))


def one_round(poptile: Path, folder: Path, peer: Peer) -> dict[str, float]:
    model, repeat = folder / "model.pt2", f"--repeat={CALLS}"
    eager = peer.ask("eager")
    tiles = run(poptile, model, repeat)
    alone, side_by_side = (on_one_thread(poptile, model, copies) for copies in (1, THREADS))
    evaluate = run(poptile, model, repeat, "--mode=evaluate")
    once = run(poptile, folder / "model.onnx")
    onnx_peer = [sys.executable, str(HERE / "onnx_peer.py"), str(folder), str(CALLS)]
    opening, first, later = map(float, subprocess.check_output(onnx_peer).split())
    return {
        "eager": eager,
        "tiles": tiles.run_seconds,
        "one thread": alone,
        "side by side": side_by_side,
        "evaluate": evaluate.run_seconds,
        "pt2": tiles.compile_seconds,
        "onnx": once.compile_seconds,
        "first output": once.compile_seconds + once.run_seconds,
        "peak": tiles.peak_bytes,
        "needed": peer.weight_bytes + tiles.tile_bytes,
        "ort session": opening,
        "ort first output": opening + first,
        "ort": later,
    }


def measure(poptile: Path, folder: Path, rounds: int, first_calls: bool) -> dict[str, float]:
    check(poptile, folder)
    with closing(Peer(folder.name)) as peer:
        taken = [one_round(poptile, folder, peer) for _ in range(rounds)]
        figures = {key: statistics.median(own[key] for own in taken) for key in taken[0]}
        if first_calls:
            figures |= {request: peer.ask(request) for request in ("poptile", "compile")}
    return figures


def for_scale(name: str, figures: dict[str, float]) -> str:
    keys = "first output", "ort first output", "ort", "one thread"
    gain = figures["one thread"] / figures["tiles"]
    # Cores that share a cache, or a host with other guests, do less than that many times the work.
    ceiling = THREADS * figures["one thread"] / figures["side by side"]
    times = " | ".join(f"{figures[key] * 1e3:,.0f} ms" for key in keys)
    return f"| {name} | {times} | {gain:.2f}x{verdict(gain >= MIN_THREAD_GAIN)} | {ceiling:.2f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="as models.py writes them")
    parser.add_argument("--poptile", type=Path, required=True, help="a release build")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-first-calls", action="store_true", help="torch.compile is slow")
    arguments = parser.parse_args()

    first_call = Ratios("First Python call", "`torch.compile`", 0.1, 0.25)
    whole = {
        ("onnx", "ort session"): Ratios("`.onnx` to executable", "ONNX Runtime", 1.5, 3),
        ("pt2", "ort session"): Ratios("`.pt2` to executable", "ONNX Runtime", 1.5, 3),
        ("poptile", "compile"): first_call,
        ("peak", "needed"): Ratios("Peak memory", "Weights and tile bytes", 1.3, 1.6, "MB"),
    }
    inference = {
        ("tiles", "eager"): Ratios("Inference in `tiles` mode", "Eager", 2, 3),
        ("evaluate", "eager"): Ratios("Inference in `evaluate` mode", "Eager", 1, 1.5),
    }
    others = []
    for folder in arguments.folders:
        # The LSTM stands for loops, and is measured for inference alone.
        tables = inference if folder.name == "lstm" else whole | inference
        first_calls = ("poptile", "compile") in tables and not arguments.no_first_calls
        figures = measure(arguments.poptile, folder, arguments.rounds, first_calls)
        for (ours, theirs), table in tables.items():
            if ours in figures:
                table.rows[folder.name] = figures[ours], figures[theirs]
        others.append(for_scale(folder.name, figures))

    print(f"\n{hardware()}")
    print(*(table for table in (whole | inference).values() if table.rows), sep="\n")
    print(
        "\n| Model | File to first output | The same in ONNX Runtime | Its inference "
        f"| `tiles` mode on one thread | Gain from {THREADS} | From as many processes |"
    )
    print("|---" * 7 + "|", *others, sep="\n")


if __name__ == "__main__":
    main()
