"""Our answer for a published run, and how near to the hardware's it must be."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from hardware.row import Row
from hardware.rows import INFERENCE_ROWS

#: The bounds on our time over the hardware's.
IN_INFERENCE, IN_TRAINING = (0.8, 1.2), (0.75, 1.3)
#: By how much the share of its throughput that a chip keeps in a larger pod may differ.
SCALING_ERROR = 0.1
MEDIAN_ERROR = 0.12


@dataclass(frozen=True)
class Result:
    row: Row
    fits: bool
    tile_bytes: int
    code_bytes: int
    #: Those of one batch of a replica. Host I/O counts only if the row says so.
    cycles: int
    #: Our time over the hardware's, if that is known.
    ratio: float | None
    host_io_cycles: int = 0


def compile_row(row: Row) -> Result:
    report = row.report()
    total, memory = report["cycles"]["total"], report["memory"]
    left_out = 0 if row.counts_host_io else report["cycles"]["host_io"]
    seconds = report["device_seconds"] * (total - left_out) / total
    batches = row.samples // (row.batch * row.replicas)
    return Result(
        row,
        report["fits"],
        memory["max_tile_bytes"],
        memory["overhead_tile_bytes"],
        (total - left_out) // batches,
        row.samples_per_second and seconds * row.samples_per_second / row.samples,
        left_out // batches,
    )


def scaling(small: Result, large: Result) -> tuple[float, float]:
    """The throughput of a chip in the large pod over that in the small one: ours, and theirs."""
    assert small.ratio and large.ratio
    ours = (small.cycles / small.row.batch) / (large.cycles / large.row.batch)
    return ours, ours * large.ratio / small.ratio


def median_error(results: Sequence[Result]) -> float | None:
    """That of `f16` inference on one chip. Nothing unless every such timed row is there."""
    timed = [row for row in INFERENCE_ROWS if row.samples_per_second and not row.counts_host_io]
    timed = [row for row in timed if row.fp8_except is None]
    errors = [abs(result.ratio - 1) for result in results if result.ratio and result.row in timed]
    return statistics.median(errors) if len(errors) == len(timed) else None


def faults(results: Sequence[Result]) -> list[str]:
    found = []
    by_title = {result.row.title: result for result in results}
    for title, result in by_title.items():
        row, ratio = result.row, result.ratio or 1
        if not result.fits:
            found.append(f"{title} does not fit")
        fastest, slowest = IN_TRAINING if row.training else IN_INFERENCE
        if ratio > slowest or (ratio < fastest and not row.caveat and row.outruns not in by_title):
            found.append(f"{title} takes {ratio:.2f}x the hardware's time")
        other = by_title.get(row.keeps_pace_with or "")
        if other and result.cycles / row.batch > other.cycles / other.row.batch:
            found.append(f"{title} has a lower throughput than {other.row.title}")
        if smaller := by_title.get(row.scales_from or ""):
            ours, theirs = scaling(smaller, result)
            if abs(ours - theirs) > SCALING_ERROR:
                found.append(f"{title} keeps {ours:.0%} of a chip's throughput, not {theirs:.0%}")
    if (error := median_error(results) or 0) > MEDIAN_ERROR:
        found.append(f"the median error is {error:.1%}")
    return found
