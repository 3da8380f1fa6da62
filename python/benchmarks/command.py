"""The `poptile` command, measured in a new process."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ratios import THREADS


@dataclass(frozen=True)
class Run:
    compile_seconds: float
    run_seconds: float
    peak_bytes: int
    tile_bytes: int


def run(poptile: Path, model: Path, *flags: str, threads: int = THREADS) -> Run:
    """Compiles the model, and calls it on the inputs that lie beside it."""
    inputs = (f"--input={path}" for path in sorted(model.parent.glob("input*.npy")))
    environment = os.environ | {"RAYON_NUM_THREADS": str(threads), "POPTORCH_CACHE_DIR": ""}
    with tempfile.TemporaryFile() as output:
        arguments = [str(poptile), "run", str(model), "--json", *flags, *inputs]
        process = subprocess.Popen(arguments, env=environment, stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            sys.exit(f"poptile failed on {model}")
        output.seek(0)
        report = json.load(output)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Run(
        report["compile_seconds"], report["run_seconds"], peak, report["memory"]["total_bytes"]
    )
