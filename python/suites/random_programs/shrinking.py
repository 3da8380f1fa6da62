"""Cuts a failing program down to the steps and outputs that its failure needs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from suites.random_programs.draft import rehearsed
from suites.random_programs.expectation import expectations
from suites.random_programs.judge import Verdict, judge
from suites.random_programs.program import Program
from suites.random_programs.rehearsal import Rejected


def shrunk(program: Program, verdict: Verdict) -> tuple[Program, Verdict]:
    assert verdict.chip is not None
    for smaller in _smaller(program):
        with suppress(Rejected):
            rehearsal = rehearsed(smaller.used_leaves, smaller.steps, bool(smaller.loss_terms))
            new = judge(smaller, expectations(smaller, rehearsal), [verdict.chip])
            if new.outcome is verdict.outcome:
                return shrunk(smaller, new)
    return program, verdict


def _smaller(program: Program) -> Iterator[Program]:
    for at, step in reversed(list(enumerate(program.steps))):
        others = program.steps[:at] + program.steps[at + 1 :]
        if step.is_write:
            yield replace(program, steps=others)
        elif not any(step.target in other.operands for other in others):
            yield from _without_output(replace(program, steps=others), step.target)
    for name in program.outputs:
        yield from _without_output(program, name)


def _without_output(program: Program, name: str) -> Iterator[Program]:
    outputs = tuple(each for each in program.outputs if each != name)
    terms = tuple(each for each in program.loss_terms if each != name)
    if outputs and bool(terms) == bool(program.loss_terms):
        yield replace(program, outputs=outputs, loss_terms=terms)
