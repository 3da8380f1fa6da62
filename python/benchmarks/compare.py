"""Measures Poptile against PyTorch, side by side on the same threads. `cargo xtask bench` runs it.

The two take turns, so that a slow spell of the machine falls on both, and each figure is the median
of the rounds. This process imports no PyTorch: a child's peak memory starts from its parent's.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ROUNDS = 5
CALLS = 11
GIGABYTE = 1e9

MIN_COMPILE_RATIO = 20.0
MAX_RUN_RATIO = 4.0
MAX_EXTRA_MEMORY = 1.5 * GIGABYTE
MAX_ONE_OP_SECONDS = 0.005
MAX_FIRST_CALL_RATIO = 0.2
MAX_LATER_CALL_SECONDS = 200e-6

ONE_OP = """aten {
  input %x: f32[32,32]
  %y = aten.relu(%x)
  return %y
}
"""


@dataclass(frozen=True)
class Run:
    compile_seconds: float
    run_seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class Poptile:
    command: Path
    threads: int

    def run(self, model: Path, inputs: list[Path], calls: int) -> Run:
        """One new process, which compiles the model and calls it."""
        arguments = [self.command, "run", model, "--json", f"--repeat={calls}"]
        environment = os.environ | {"RAYON_NUM_THREADS": str(self.threads)}
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                [*map(str, arguments), *(f"--input={path}" for path in inputs)],
                env=environment,
                stdout=output,
            )
            _, status, usage = os.wait4(process.pid, 0)
            if status != 0:
                sys.exit(f"poptile failed on {model}")
            output.seek(0)
            report = json.load(output)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Run(report["compile_seconds"], report["run_seconds"], peak)


class Peer:
    """PyTorch, in a process of its own whose compiler has empty caches."""

    def __init__(self, name: str, threads: int, calls: int = CALLS) -> None:
        self.cache = tempfile.TemporaryDirectory()
        folders = dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], self.cache.name)
        script = Path(__file__).with_name("peer.py")
        self.process = subprocess.Popen(
            [sys.executable, script, name, f"--threads={threads}", f"--calls={calls}"],
            env=os.environ | folders | {"RAYON_NUM_THREADS": str(threads)},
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


def verdict(is_met: bool) -> str:
    return "" if is_met else " MISSED"


def first_calls(name: str, peer: Peer) -> tuple[float, str]:
    """The seconds of a cold `torch.compile`, and the row that holds Python's first call to it."""
    ours, theirs = peer.ask("poptile"), peer.ask("compile")
    ratio = f"{ours / theirs:.2f}x" + verdict(ours / theirs <= MAX_FIRST_CALL_RATIO)
    return theirs, f"| {name} | {ours:.2f} s | {theirs:.1f} s | {ratio} |"


def compare(poptile: Poptile, folder: Path) -> tuple[list[str], str]:
    """One model's rows in the table of files, and its row in the table of first calls."""
    inputs = sorted(folder.glob("input*.npy"))
    runs: dict[str, list[Run]] = {"model.pt": [], "model.pt2": []}
    with closing(Peer(folder.name, poptile.threads)) as peer:
        eager_rounds = []
        for _ in range(ROUNDS):
            eager_rounds.append(peer.ask("eager"))
            for file, results in runs.items():
                results.append(poptile.run(folder / file, inputs, CALLS))
        eager = statistics.median(eager_rounds)
        their_compile, python_row = first_calls(folder.name, peer)

    rows = []
    for file, results in runs.items():
        our_compile = statistics.median(run.compile_seconds for run in results)
        ours = statistics.median(run.run_seconds for run in results)
        peak = max(run.peak_bytes for run in results)
        faster, slower, extra = their_compile / our_compile, ours / eager, peak - peer.weight_bytes
        cells = [
            f"{folder.name} `{Path(file).suffix}`",
            f"{our_compile:.3f} s",
            f"{their_compile:.1f} s",
            f"{faster:.0f}x" + verdict(faster >= MIN_COMPILE_RATIO),
            f"{ours * 1e3:.1f} ms",
            f"{eager * 1e3:.1f} ms",
            f"{slower:.2f}x" + verdict(slower <= MAX_RUN_RATIO),
            f"{peak / GIGABYTE:.2f} GB",
            f"{extra / GIGABYTE:.2f} GB" + verdict(extra < MAX_EXTRA_MEMORY),
        ]
        rows.append(f"| {' | '.join(cells)} |")
    return rows, python_row


def one_op(poptile: Poptile) -> str:
    with tempfile.TemporaryDirectory() as folder:
        model, value = Path(folder, "relu.txt"), Path(folder, "x.npy")
        model.write_text(ONE_OP)
        np.save(value, np.linspace(-1, 1, 32 * 32, dtype=np.float32).reshape(32, 32))
        runs = [poptile.run(model, [value], calls=1) for _ in range(21)]
    total = statistics.median(run.compile_seconds + run.run_seconds for run in runs)
    line = f"One op, compiled and run once in a new process: {total * 1e3:.2f} ms"
    return line + verdict(total < MAX_ONE_OP_SECONDS)


def later_call(threads: int) -> str:
    with closing(Peer("one_op", threads, calls=5000)) as peer:
        seconds = peer.ask("poptile_again")
    line = f"One op, called again from Python: {seconds * 1e6:.0f} µs"
    return line + verdict(seconds < MAX_LATER_CALL_SECONDS)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures Poptile against PyTorch.")
    parser.add_argument("folders", type=Path, nargs="+", help="as pretrained.py writes them")
    parser.add_argument("--poptile", type=Path, required=True, help="a release build")
    parser.add_argument("--threads", type=int, default=os.cpu_count() or 1)
    arguments = parser.parse_args()
    poptile = Poptile(arguments.poptile, arguments.threads)

    measured = [compare(poptile, folder) for folder in arguments.folders]
    rows = [row for file_rows, _ in measured for row in file_rows]
    python_rows = [row for _, row in measured]
    with closing(Peer("distilgpt2", poptile.threads)) as peer:
        python_rows.append(first_calls("distilgpt2", peer)[1])

    print(f"\n{processor()}, {poptile.threads} threads\n")
    print(
        "| Model | Compile | `torch.compile` | Faster by | Run | Eager | Slower by "
        "| Peak memory | Over the weights |"
    )
    print("|---" * 9 + "|", *rows, sep="\n")
    print("\n| Model | First call from Python | `torch.compile` | Ratio |")
    print("|---" * 4 + "|", *python_rows, sep="\n")
    print(f"\n{one_op(poptile)}\n{later_call(poptile.threads)}")


if __name__ == "__main__":
    main()
