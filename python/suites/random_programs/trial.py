"""One seed, from its program to a verdict that tells how to repeat a fault."""

from __future__ import annotations

import warnings
from dataclasses import replace

from suites.random_programs.generator import generate
from suites.random_programs.judge import Verdict, chips_of, judge
from suites.random_programs.program import PRELUDE
from suites.random_programs.shrinking import shrunk


def trial(seed: int, shrinks: bool = True) -> Verdict:
    """The reason for a fault ends with the program's source."""
    with warnings.catch_warnings(action="ignore"):
        program, expected = generate(seed)
        verdict = judge(program, expected, chips_of(seed))
        if not verdict.is_fault:
            return verdict
        if shrinks:
            program, verdict = shrunk(program, verdict)
    heading = f"seed {seed} {verdict.outcome} on {verdict.chip}: {verdict.reason}"
    comment = "".join(f"# {line}\n" for line in heading.splitlines())
    return replace(verdict, reason=f"{comment}{PRELUDE}\n\n{program.body}\n")
