"""Seeded random programs against eager PyTorch, and that their judge can tell right from wrong."""

from dataclasses import replace

import pytest
import torch
from suites.random_programs.expectation import Expected
from suites.random_programs.generator import generate
from suites.random_programs.judge import Outcome, chips_of, judge
from suites.random_programs.trial import trial

SEEDS_PER_TEST = 50


@pytest.mark.parametrize("first", range(0, 200, SEEDS_PER_TEST))
def test_programs_match_pytorch(first):
    verdicts = [trial(seed) for seed in range(first, first + SEEDS_PER_TEST)]
    faults = [verdict.reason for verdict in verdicts if verdict.is_fault]
    assert not faults, "\n".join(faults)
    refusals = [verdict.reason for verdict in verdicts if verdict.outcome is Outcome.REFUSED]
    assert len(refusals) <= 2, refusals


def test_a_seed_always_gives_the_same_program():
    assert generate(7)[0].body == generate(7)[0].body != generate(8)[0].body


def test_the_judge_sees_lost_writes():
    outcomes = []
    for seed in range(12):
        program, expected = generate(seed)
        pure = replace(program, steps=tuple(step for step in program.steps if not step.is_write))
        if pure.steps != program.steps and pure.used_leaves == program.used_leaves:
            outcomes.append(judge(pure, expected, chips_of(seed)).outcome)
    assert outcomes.count(Outcome.WRONG) > len(outcomes) / 2


def test_the_judge_holds_types_and_last_bits():
    x = torch.tensor([1.0, 2.0])
    exact, rounded = Expected(x, 0), Expected(x, torch.finfo(x.dtype).eps)
    assert exact.admits(x.clone())
    assert not exact.admits(x.nextafter(x + 1))
    assert rounded.admits(x.nextafter(x + 1))
    for wrong in (x + 1e-3, x.double(), x[None], x * torch.nan):
        assert not rounded.admits(wrong)
