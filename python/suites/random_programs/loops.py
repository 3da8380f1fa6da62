"""Writes loops that end on a value, whose bodies are made of the templates of other steps.

A body's parameters have the names of the tensors that it carries, so a template reads their current
values, and closes over any other tensor.
"""

from __future__ import annotations

import torch

from suites.random_programs.draft import Draft
from suites.random_programs.fields import Fields
from suites.random_programs.program import Rounding, Step, names_in
from suites.random_programs.templates import EXACT, SMOOTH, choose

# Each may end a loop before its count does.
_TESTS = [
    "{x}.double().<sum()|abs().sum()> {comparison} <{number}|8|40>",
    "({x} {comparison} <{number}|{y}>).<any|all>()",
    "{x}.count_nonzero() {comparison} <i|{count}>",
]


def loop_step(draft: Draft) -> Step:
    """It carries exact values and tests them, or carries any floats and only counts."""
    random = draft.random
    carried = list(dict.fromkeys(draft.recent() for _ in range(random.choice([1, 1, 2, 3]))))
    is_exact = random.random() < 0.7 or not all(draft[x].is_floating_point() for x in carried)
    code = _loop(draft, carried, is_exact, may_nest=True)
    rounding = Rounding.TRUNCATES if is_exact else Rounding.APPROXIMATES
    return draft.definition(f"{code}[{random.randrange(len(carried))}]", rounding)


def _loop(draft: Draft, carried: list[str], is_exact: bool, may_nest: bool) -> str:
    random, names = draft.random, ", ".join(carried)
    count = draft.new_indices(torch.tensor(random.choice([0, 1, 2, 2, 3, 3, 5])))
    goes_on = f"i < {count}"
    if is_exact and random.random() < 0.7:
        test = Fields(draft, random.choice(carried), False).fill(random.choice(_TESTS))
        goes_on = f"({goes_on}) & ({random.choice([test, f'(i < 1) | ({test})'])})"
    steps = [
        _loop(draft, carried, is_exact, may_nest=False)
        if may_nest and random.random() < 0.15
        else f"[{', '.join(_next_value(draft, carried, x, is_exact) for x in carried)}]"
        for _ in range(random.randint(1, 2))
    ]
    body = ", ".join(f"lambda i, {names}: {step}" for step in steps)
    reads = ", ".join(names_in(f"{goes_on} {body}"))
    return f"loop(lambda i, {names}: {goes_on}, [{body}], [{names}], [{reads}])"


def _next_value(draft: Draft, carried: list[str], name: str, is_exact: bool) -> str:
    """Most follow from their own last value, and some from another's or from the round's number."""
    random = draft.random
    subject = random.choice([name, *carried])
    if random.random() < 0.15:
        return random.choice([subject, f"{subject} + i"])
    return Fields(draft, subject, False).fill(choose(random, EXACT if is_exact else SMOOTH)[1])
