"""Runs PyTorch's suites on the simulator, and prints a table for each."""

from __future__ import annotations

import argparse
import re
import sys
import warnings

import poptile
import torch

from suites import files, modules, nn_tests, onnx_tests, ops, refused, report, workers
from suites.case import Outcome
from suites.workers import positive

_SUITES = {
    "nn": nn_tests.cases,
    "modules": modules.cases,
    "ops": ops.cases,
    "files": files.cases,
    "onnx": onnx_tests.cases,
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m suites", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(_SUITES)}; by default all")
    add("--only", type=re.compile, metavar="REGEX", help="the cases with a match in their name")
    add("--variant", "--dtype", action="append", help="a row of a table, such as f32 or grad")
    add("--sample", type=positive, metavar="N", help="at most N samples of each case")
    add("--every", type=positive, default=1, metavar="N", help="only every Nth case")
    add("--jobs", type=positive, default=1, metavar="N", help="how many processes to use")
    add("--verbose", action="store_true", help="go on after a failure, and print every case")
    add("--check", action="store_true", help="fail if the list of refused cases is stale")
    add("--accept", action="store_true", help="rewrite that list")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(_SUITES):
        parser.error(f"there is no suite `{unknown.pop()}`")
    return arguments


def main() -> int:
    arguments = _arguments()
    warnings.simplefilter("ignore")
    poptile.setLogLevel("ERR")
    torch.set_num_threads(1)
    # Every capture needs it, and the workers would each import it.
    __import__("torch._dynamo")

    known = {c.key: c for suite in arguments.suites or _SUITES for c in _SUITES[suite]()}
    cases = [
        case
        for key, case in known.items()
        if (arguments.only is None or arguments.only.search(key.name))
        and (arguments.variant is None or key.variant in arguments.variant)
    ][:: arguments.every]
    if not cases:
        sys.exit("no case matches")

    is_listed = arguments.check or arguments.accept
    found = {}
    for result in workers.run_all(cases, arguments.jobs, arguments.sample, arguments.verbose):
        if result.outcome is Outcome.UNRUNNABLE and known[result.key].is_optional:
            continue
        found[result.key] = result
        is_news = result.outcome is Outcome.WRONG or not (
            is_listed or result.outcome is Outcome.PASS
        )
        if is_news or arguments.verbose:
            print(report.describe(result, arguments.verbose), flush=True)
    results = [found[case.key] for case in cases if case.key in found]
    print(report.tables(results))

    is_stale = is_listed and not refused.hold(results, known, arguments.accept)
    return int(is_stale or any(result.outcome is Outcome.WRONG for result in results))


if __name__ == "__main__":
    sys.exit(main())
