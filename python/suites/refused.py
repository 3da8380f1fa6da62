"""The checked-in list of the cases that do not pass and are not wrong."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from suites.case import Key, Outcome, Result

PATH = Path(__file__).with_name("refused.txt")
_HEADING = (
    "# Suite, variant, case: reason. `--accept` of `cargo xtask suites` or `corpus` writes it.\n"
)


def hold(results: Sequence[Result], known: Collection[Key], accepts: bool) -> bool:
    """Rewrites the list if it `accepts`, or else prints what is stale. True if nothing is."""
    if accepts:
        accept(results, known)
    elif stale := list(differences(results, known)):
        print(f"\n{PATH.name} is stale; `--accept` rewrites it:", *stale, sep="\n  ")
        return False
    return True


def differences(results: Sequence[Result], known: Collection[Key]) -> Iterator[str]:
    """How the list is stale. `known` has every case of the suites that were run."""
    listed = _read()
    for key in _gone(listed, known):
        yield f"{key} is listed, but there is no such case"
    for result in results:
        was, now = listed.get(result.key), _entry(result)
        # The samples that were left out may hold the reason that is listed.
        if result.outcome is Outcome.WRONG or was == now or (result.is_partial and was):
            continue
        if was is None:
            yield f"{result.key} is not listed: {now}"
        else:
            yield f"{result.key} is listed, but " + (f"now: {now}" if now else "passes")


def accept(results: Sequence[Result], known: Collection[Key]) -> None:
    """Rewrites the entries of the cases that were run on all their samples."""
    listed = _read()
    entries: dict[Key, str | None] = {**listed, **dict.fromkeys(_gone(listed, known))}
    entries |= {result.key: _entry(result) for result in results if not result.is_partial}
    lines = [f"{key}: {reason}\n" for key, reason in sorted(entries.items()) if reason]
    PATH.write_text(_HEADING + "".join(lines), encoding="utf-8")


def _entry(result: Result) -> str | None:
    if result.outcome in (Outcome.REFUSED, Outcome.UNRUNNABLE):
        return result.reason or "it has no samples"
    return None


def _gone(listed: Collection[Key], known: Collection[Key]) -> list[Key]:
    suites = {key.suite for key in known}
    return [key for key in listed if key.suite in suites and key not in known]


def _read() -> dict[Key, str]:
    lines = PATH.read_text(encoding="utf-8").splitlines()
    pairs = (line.split(": ", 1) for line in lines if not line.startswith("#"))
    return {Key(*key.split(" ")): reason for key, reason in pairs}
