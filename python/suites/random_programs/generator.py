"""Writes the program of a seed."""

from __future__ import annotations

from contextlib import suppress
from random import Random

import torch

from suites.random_programs.draft import Draft
from suites.random_programs.expectation import Expected, expectations
from suites.random_programs.fields import Fields
from suites.random_programs.loops import loop_step
from suites.random_programs.masks import add_chain
from suites.random_programs.program import Program, Step
from suites.random_programs.rehearsal import Rejected
from suites.random_programs.templates import FAMILIES, choose


def generate(seed: int) -> tuple[Program, dict[str, Expected]]:
    """Only PyTorch has a say in which programs are kept."""
    random = Random(seed)
    is_training = random.random() < 0.5
    while True:
        with suppress(Rejected), torch.enable_grad():
            draft = _draft(random, is_training)
            program = _finished(draft)
            return program, expectations(program, draft.rehearsal)


def _draft(random: Random, is_training: bool) -> Draft:
    draft = Draft(random, is_training)
    if is_training:
        draft.new_leaf(draft.shape(), random.choice([torch.float32, torch.float64]), "p")
    for _ in range(random.randint(1, 2)):
        draft.new_leaf(draft.shape(), draft.dtype())
    length = random.randint(4, 16)
    loops, masks = random.choice([0, 0, 0.3]), random.choice([0, 0, 0.4])
    while len(draft.steps) < length:
        with suppress(Rejected, IndexError):
            if random.random() < masks:
                add_chain(draft)
            else:
                draft.add(loop_step(draft) if random.random() < loops else _step(draft))
    return draft


def _step(draft: Draft) -> Step:
    family, template = choose(draft.random, FAMILIES)
    subject = draft.recent()
    code = Fields(draft, subject, family.is_write).fill(template)
    if family.is_write:
        return Step(code, subject, family.rounding, is_write=True)
    return draft.definition(code, family.rounding)


def _finished(draft: Draft) -> Program:
    """It returns what no later step computes from, and some of the rest."""
    read = {name for step in draft.steps for name in step.operands if name != step.target}
    made = {step.target for step in draft.steps}
    outputs = [
        name
        for name in [*draft.pool, *draft.counted, *draft.losses]
        if name in made - read or (name in made | read and draft.random.random() < 0.25)
    ]
    fixed = [name for name in outputs if name not in draft.counted]
    terms = [name for name in fixed if draft.is_training and draft[name].is_floating_point()]
    program = Program(tuple(draft.leaves), tuple(draft.steps), tuple(outputs), tuple(terms))
    if not outputs or (draft.is_training and not terms):
        raise Rejected("there is nothing to return, or to differentiate")
    return program
