"""What a run prints."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from suites.case import INEXACT, Outcome, Result

_REASONS_SHOWN = 6
_COLUMNS = ("cases", "pass", "inexact", "refused", "wrong", "unrunnable", "samples")


def describe(result: Result, is_verbose: bool) -> str:
    """A line for the case. If verbose, each distinct reason follows with its first sample."""
    outcome = "WRONG" if result.outcome is Outcome.WRONG else result.outcome.name.lower()
    notes = sorted(result.allowances)
    if not is_verbose:
        sample = result.reasons.get((Outcome.WRONG, result.reason))
        return f"{outcome} {result.key}: {result.reason}" + (f"\n    on {sample}" if sample else "")
    notes = [f"{result.passed} samples pass", f"{result.seconds:.1f} s", *notes]
    lines = [f"{outcome} {result.key} ({'; '.join(notes)})"]
    reasons = sorted(result.reasons.items(), key=lambda item: -item[0][0])
    for (kind, reason), sample in reasons[:_REASONS_SHOWN]:
        lines += [f"  {kind.name.lower()}: {reason}", f"    on {sample}"]
    if len(reasons) > _REASONS_SHOWN:
        lines.append(f"  and {len(reasons) - _REASONS_SHOWN} more")
    return "\n".join(lines)


def tables(results: Sequence[Result]) -> str:
    """A table for each suite, with a row for each variant."""
    suites: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        suites[result.key.suite][result.key.variant].append(result)
    lines = []
    for suite, variants in suites.items():
        lines += ["", _row(suite, _COLUMNS)]
        lines += [_row(f"  {variant}", _counts(each)) for variant, each in variants.items()]
        passes = [r for each in variants.values() for r in each if r.outcome is Outcome.PASS]
        for allowance in sorted({each for result in passes for each in result.allowances}):
            names = [f"{r.key.name} ({r.key.variant})" for r in passes if allowance in r.allowances]
            lines.append(f"  {allowance}, {len(names)} cases: {', '.join(names)}")
        if skipped := sum(result.unrunnable for result in passes):
            lines.append(f"  {skipped} samples of passing cases fail in PyTorch itself")
    return "\n".join(lines)


def _counts(results: Sequence[Result]) -> list[int]:
    count = Counter(result.outcome for result in results)
    passes = [r for r in results if r.outcome is Outcome.PASS and INEXACT not in r.allowances]
    outcomes = (Outcome.REFUSED, Outcome.WRONG, Outcome.UNRUNNABLE)
    return [
        len(results),
        len(passes),
        count[Outcome.PASS] - len(passes),
        *(count[outcome] for outcome in outcomes),
        sum(result.passed for result in passes),
    ]


def _row(title: str, cells: Sequence[object]) -> str:
    widths = (len(column) + 2 for column in _COLUMNS)
    return f"{title:12}" + "".join(f"{c:>{w}}" for c, w in zip(cells, widths, strict=True))
