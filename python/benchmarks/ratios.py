"""Timing, and tables of ratios that are held to a target."""

import os
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

THREADS = os.cpu_count() or 1


def seconds(call: Callable[[], object], times: int = 1) -> float:
    """The median."""
    samples = []
    for _ in range(times):
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def verdict(is_met: bool) -> str:
    return "" if is_met else " MISSED"


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    flags = next((line.split() for line in lines if line.startswith("flags")), [])
    vectors = [name for name in ("avx512f", "avx2") if name in flags][:1]
    return ", ".join([next(names, platform.machine()), *vectors, f"{THREADS} threads"])


@dataclass
class Ratios:
    """One measure for each model, against a peer."""

    measure: str
    peer: str
    mean: float
    """The greatest geometric mean that meets the target."""
    worst: float
    """The same for a single model."""
    unit: str = "ms"
    rows: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Ours and the peer's, in seconds or bytes."""

    def __str__(self) -> str:
        scale = {"ms": 1e3, "MB": 1e-6}[self.unit]
        lines = [f"\n| {self.measure} | Poptile | {self.peer} | Ratio |", "|---" * 4 + "|"]
        for name, (ours, theirs) in self.rows.items():
            cells = [f"{figure * scale:,.1f} {self.unit}" for figure in (ours, theirs)]
            ratio = f"{ours / theirs:.2f}x{verdict(ours / theirs <= self.worst)}"
            lines.append(f"| {name} | {' | '.join(cells)} | {ratio} |")
        mean = statistics.geometric_mean(ours / theirs for ours, theirs in self.rows.values())
        lines.append(f"| Geometric mean | | | {mean:.2f}x{verdict(mean <= self.mean)} |")
        return "\n".join(lines) + f"\n| Target | | | {self.mean}x, and {self.worst}x for each |"
