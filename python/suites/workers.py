"""Runs cases in forked processes, so that a crash or a hang costs one case."""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait

from suites.case import Case, Outcome, Result, Verdict, seed

_SECONDS_PER_SAMPLE = 120


def positive(text: str) -> int:
    """Parses an option such as the number of workers."""
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"`{text}` is not a positive number")
    return int(text)


def run_case(case: Case, most: int | None, goes_on: bool, announce: Callable[[], None]) -> Result:
    """Runs at most `most` samples, evenly spread. Unless it `goes_on`, a failure ends it."""
    start, result = time.perf_counter(), Result(case.key)
    seed(case.key.name)
    samples = list(case.samples())
    if most is not None and len(samples) > most:
        samples = [samples[(2 * i + 1) * len(samples) // (2 * most)] for i in range(most)]
        result.is_partial = True
    for sample in samples:
        announce()
        result.add(case.check(case, sample), sample)
        if result.outcome > Outcome.PASS and not goes_on:
            break
    result.seconds = time.perf_counter() - start
    return result


class _Worker:
    """It is sent the index of a case. It sends `None` before each sample, and then the result."""

    def __init__(self, cases: Sequence[Case], most: int | None, goes_on: bool) -> None:
        def serve() -> None:
            self.pipe.close()
            while True:
                theirs.send(
                    run_case(cases[theirs.recv()], most, goes_on, lambda: theirs.send(None))
                )

        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
        self.process.start()
        theirs.close()
        self.index, self.heard = 0, 0.0

    def begin(self, index: int) -> None:
        self.index, self.heard = index, time.monotonic()
        self.pipe.send(index)

    def poll(self, seconds: int) -> Result | str | None:
        """The result, or what has become of the process, or nothing yet."""
        try:
            while self.pipe.poll():
                self.heard = time.monotonic()
                result: Result | None = self.pipe.recv()
                if result is not None:
                    return result
        except (EOFError, ConnectionError):
            self.process.join()
            return f"the process died with status {self.process.exitcode}"
        if time.monotonic() - self.heard > seconds:
            return f"a sample ran for more than {seconds} s"
        return None

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def run_all(
    cases: Sequence[Case],
    jobs: int,
    most: int | None,
    goes_on: bool,
    seconds: int = _SECONDS_PER_SAMPLE,
) -> Iterator[Result]:
    """The results, as they come. A sample that takes more than `seconds` is wrong."""
    # The collector would otherwise walk PyTorch's tables again and again, in every process.
    gc.freeze()
    waiting = list(reversed(range(len(cases))))
    busy: list[_Worker] = []
    idle: list[_Worker] = []
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                busy.append(idle.pop() if idle else _Worker(cases, most, goes_on))
                busy[-1].begin(waiting.pop())
            pipes: list[Connection] = [worker.pipe for worker in busy]
            wait(pipes, timeout=1)
            for worker in list(busy):
                if (news := worker.poll(seconds)) is None:
                    continue
                busy.remove(worker)
                if isinstance(news, Result):
                    idle.append(worker)
                    yield news
                else:
                    worker.stop()
                    lost = Result(cases[worker.index].key)
                    lost.add(Verdict(Outcome.WRONG, news), "")
                    yield lost
    finally:
        for worker in busy + idle:
            worker.stop()
        gc.unfreeze()
