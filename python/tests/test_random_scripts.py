"""Seeded scripts of training and evaluation against eager PyTorch, and that they can fail."""

import pytest
from poptile import _guards, _homes
from suites.random_scripts.trial import trial

SEEDS_PER_TEST = 20


@pytest.mark.parametrize("first", range(0, 60, SEEDS_PER_TEST))
def test_scripts_match_pytorch(first):
    faults = list(filter(None, map(trial, range(first, first + SEEDS_PER_TEST))))
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("cls", "method", "blind"),
    [(_homes.Uploads, "differing", lambda *_: []), (_guards.Guards, "change", lambda _: None)],
)
def test_scripts_notice_an_executor_that_misses_changes(monkeypatch, cls, method, blind):
    monkeypatch.setattr(cls, method, blind)
    assert any("not close" in (trial(seed) or "") for seed in range(SEEDS_PER_TEST))
