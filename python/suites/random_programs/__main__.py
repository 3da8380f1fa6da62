"""Judges the programs of a range of seeds, and prints the counts and each failing program."""

from __future__ import annotations

import argparse
import faulthandler
import gc
import multiprocessing
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from functools import partial

import torch

from suites.random_programs.judge import Outcome, Verdict
from suites.random_programs.trial import trial

_SECONDS_PER_SEED = 120


def _timed_trial(seed: int, shrinks: bool) -> Verdict:
    faulthandler.dump_traceback_later(_SECONDS_PER_SEED, exit=True)
    verdict = trial(seed, shrinks)
    faulthandler.cancel_dump_traceback_later()
    return verdict


def _verdicts(seeds: range, jobs: int, shrinks: bool) -> Iterator[Verdict]:
    """They come from other processes, so that a crash or a hang costs one seed."""
    done = 0
    try:
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
            for verdict in pool.map(partial(_timed_trial, shrinks=shrinks), seeds):
                done += 1
                yield verdict
    except BrokenProcessPool:
        if len(seeds) == 1:
            yield Verdict(Outcome.CRASHED, f"# seed {seeds[0]}: the process died, or hung")
        elif left := seeds[done:]:
            yield from _verdicts(left[:1], 1, shrinks)
            yield from _verdicts(left[1:], jobs, shrinks)


def main() -> int:
    parser = argparse.ArgumentParser("python -m suites.random_programs", description=__doc__)
    parser.add_argument("--count", type=int, default=200, help="how many seeds")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument("--whole", action="store_true", help="do not shrink failing programs")
    given = parser.parse_args()
    torch.set_num_threads(1)
    # The collector would otherwise walk PyTorch's tables again and again.
    gc.freeze()

    start = time.perf_counter()
    outcomes: Counter[Outcome] = Counter()
    refusals: Counter[str] = Counter()
    seeds = range(given.first, given.first + given.count)
    for verdict in _verdicts(seeds, given.jobs, not given.whole):
        outcomes[verdict.outcome] += 1
        if verdict.outcome is Outcome.REFUSED:
            refusals[verdict.reason] += 1
        elif verdict.is_fault:
            print(verdict.reason, flush=True)
    counts = ", ".join(f"{outcomes[outcome]} {outcome}" for outcome in Outcome)
    print(f"{len(seeds)} programs in {time.perf_counter() - start:.0f} s: {counts}")
    for reason, count in refusals.most_common():
        print(f"{count:6} refused: {reason}")
    return int(outcomes[Outcome.WRONG] + outcomes[Outcome.CRASHED] > 0)


if __name__ == "__main__":
    sys.exit(main())
