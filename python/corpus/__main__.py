"""Makes model files with the usual tools, and compares `poptile run` with their own runtimes."""

from __future__ import annotations

import argparse
import re
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import onnxruntime  # type: ignore[import-untyped]
import torch
from suites import refused, report, workers
from suites.case import INEXACT, Case, Key, Outcome, Result, Sample, Verdict

from corpus import compare, transformers_models, vision_models
from corpus.cache import Entry
from corpus.kinds import KINDS

_ARCHITECTURES = [*vision_models.ARCHITECTURES, *transformers_models.ARCHITECTURES]
_SECONDS_TO_MAKE = 1200


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m corpus", description=__doc__)
    add = parser.add_argument
    add("--cache", type=Path, required=True, metavar="DIR", help="where the files are kept")
    add("--only", type=re.compile, metavar="REGEX", help="the architectures with a match")
    add("--kind", action="append", choices=[kind.name for kind in KINDS], help="may be repeated")
    add("--jobs", type=workers.positive, default=1, metavar="N", help="how many processes to use")
    add("--make", action="store_true", help="make the files, but do not run them")
    add("--made", action="store_true", help="run the files that are made, and make no others")
    add("--verbose", action="store_true", help="print every file, with its time")
    add("--accept", action="store_true", help="rewrite the list of refused files")
    return parser.parse_args()


def _make(entries: Sequence[Entry], jobs: int) -> None:
    """One process makes all files of an architecture, since some are made from others."""

    def samples(name: str) -> list[Sample]:
        return [Sample(entry.make, []) for entry in entries if entry.architecture.name == name]

    def make(case: Case, sample: Sample) -> Verdict:
        sample.target()
        return Verdict(Outcome.PASS)

    names = dict.fromkeys(entry.architecture.name for entry in entries)
    cases = [Case(Key("corpus", "all", name), partial(samples, name), make) for name in names]
    for result in workers.run_all(cases, jobs, None, True, _SECONDS_TO_MAKE):
        name = result.key.name
        if result.outcome is not Outcome.WRONG:
            print(f"made the files of {name} in {result.seconds:.0f} s", flush=True)
            continue
        # ONNX Runtime crashes on a few of the files that its own tools write.
        left = [e for e in entries if e.architecture.name == name and not e.is_made()]
        if not left or not left[0].note_crash(result.reason):
            sys.exit(f"the files of {name} cannot be made: {result.reason}")
        _make(left, jobs=1)


def _key(entry: Entry) -> Key:
    return Key("corpus", entry.kind.name, entry.architecture.name)


def _case(entry: Entry) -> Case:
    if failure := entry.failure():
        return Case(_key(entry), lambda: [Sample(Verdict, [Outcome.UNRUNNABLE, failure])], _call)
    samples = [Sample(compare.check, [entry.path, call]) for call in entry.calls()]
    return Case(_key(entry), lambda: samples, _call)


def _call(case: Case, sample: Sample) -> Verdict:
    verdict: Verdict = sample.target(*sample.args)
    return verdict


def _share(results: Sequence[Result]) -> str:
    counted = [result for result in results if result.outcome is not Outcome.UNRUNNABLE]
    passes = sum(r.outcome is Outcome.PASS and INEXACT not in r.allowances for r in counted)
    share = passes / max(len(counted), 1)
    return f"{passes} of {len(counted)} files ({share:.1%}) give their runtime's results"


def main() -> int:
    arguments = _arguments()
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    torch.set_num_threads(1)

    root = arguments.cache.resolve()
    known = [Entry(root, architecture, kind) for architecture in _ARCHITECTURES for kind in KINDS]
    entries = [
        entry
        for entry in known
        if (arguments.only is None or arguments.only.search(entry.architecture.name))
        and (arguments.kind is None or entry.kind.name in arguments.kind)
        and (not arguments.made or entry.is_made())
    ]
    if not entries:
        sys.exit("no file matches")
    _make([entry for entry in entries if not entry.is_made()], arguments.jobs)
    if arguments.make:
        return 0

    results = []
    for result in workers.run_all([_case(entry) for entry in entries], arguments.jobs, None, False):
        results.append(result)
        if result.outcome > Outcome.PASS or arguments.verbose:
            print(report.describe(result, arguments.verbose), flush=True)
    order = [kind.name for kind in KINDS]
    results.sort(key=lambda result: (order.index(result.key.variant), result.key.name))
    print(report.tables(results), f"\n{_share(results)}. They are in {root}.", sep="\n")
    is_current = refused.hold(results, [_key(entry) for entry in known], arguments.accept)
    return int(not is_current or any(result.outcome is Outcome.WRONG for result in results))


if __name__ == "__main__":
    sys.exit(main())
