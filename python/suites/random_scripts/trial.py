"""Runs one seed's script both ways, and compares them after each action."""

from __future__ import annotations

import random
import tempfile
import warnings
from pathlib import Path

from torch.testing import assert_close

from suites.random_scripts.actions import CALLS, CHANGES, Action, step_the_scheduler
from suites.random_scripts.runners import Eager, OnDevice

_CALLS_PER_SCRIPT = 8


def script(seed: int) -> list[Action]:
    choose = random.Random(f"script {seed}")
    actions: list[Action] = [step_the_scheduler] * choose.randrange(2)
    for _ in range(_CALLS_PER_SCRIPT):
        actions += [*choose.choices(CHANGES, k=choose.randrange(4)), choose.choice(CALLS)]
    return actions


def trial(seed: int) -> str | None:
    """What went wrong, if anything. A refusal is wrong too, since PyTorch runs every script."""
    actions = script(seed)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        # A script may step its scheduler before its optimizer.
        warnings.simplefilter("ignore", UserWarning)
        ours, theirs = OnDevice(seed, Path(folder)), Eager(seed)
        for count, action in enumerate(actions, 1):
            expected = action(theirs), theirs.state()
            try:
                assert_close((action(ours), ours.state()), expected, rtol=1e-4, atol=1e-5)
            except Exception as error:
                names = ", ".join(each.__name__ for each in actions[:count])
                return f"seed {seed}: {names}\n{type(error).__name__}: {error}"
    return None
