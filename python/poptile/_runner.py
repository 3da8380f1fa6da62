"""What carries out the calls that a method of the module makes."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from threading import RLock
from typing import Any, TypeVar

import torch
from torch import Tensor

from poptile._arguments import Arguments, Entries
from poptile._device import Device
from poptile._errors import DoesNotFitError, Error
from poptile._options import Options
from poptile._programs import Programs
from poptile._review import Review
from poptile.ops import isRunningOnIpu

RunEntry = Callable[[str, Sequence[Tensor]], list[Tensor]]
"""Runs the entry of this name on its inputs."""

Figures = Callable[[Mapping[str, Any], Any], dict[str, Any]]
"""Takes the report of some entries and their `about`. Gives what the report gets besides."""

_About = TypeVar("_About")


class Reviewed(BaseException):
    """Ends a method as soon as its programs have been reviewed. No handler of errors takes it."""

    def __init__(self, review: Review) -> None:
        self.review = review


@dataclass(frozen=True)
class Runner:
    """The parts of an executor for inference."""

    options: Options
    programs: Programs
    device: Device
    lock: RLock
    only_reviews: bool = False
    """Then nothing runs: a call gives zeros, and entries raise `Reviewed`."""

    def call(self, arguments: Arguments) -> object:
        """The outputs of a call."""
        with self.lock:
            if self.only_reviews:
                interface = self.programs.capture(arguments, None)
                zeros = [torch.zeros(it.shape, dtype=it.dtype) for it in interface.output_types]
                return interface.rebuild(zeros)
            ensure_may_run(self.device)
            return self.device.run(self.programs.for_call(arguments, None), arguments).outputs

    def compiled(self, kind: type[_About]) -> list[_About]:
        """The `about` of the entries that have been compiled, where it is of this kind."""
        with self.lock:
            return [it.about for it in self.programs.entries() if isinstance(it.about, kind)]

    @contextmanager
    def entries(
        self, choices: Sequence[Entries], spare: Sequence[Entries], figures: Figures
    ) -> Iterator[tuple[Any, RunEntry]]:
        """Holds the device for the first of the `choices` that fits, and gives its `about`.

        It rather takes one that needs no compile, even from among the `spare` ones.
        """
        with self.lock:
            if self.only_reviews:
                for entries in choices:
                    review = self.programs.review(entries, None)
                    report = review.report()
                    review._extra = figures(report, entries.about)
                    if report["fits"]:
                        break
                raise Reviewed(review)
            ensure_may_run(self.device)
            choices = [it for it in (*choices, *spare) if self.programs.has(it)][:1] or choices
            for entries in choices:
                try:
                    program = self.programs.for_call(entries, None)
                    break
                except DoesNotFitError:
                    if entries is choices[-1]:
                        raise
            program.extra = figures(json.loads(program.executable.report()), entries.about)
            with self.device.holding(program) as run:
                yield entries.about, run


def ensure_may_run(device: Device) -> None:
    """Refuses a call from within a capture, or one without a device to run on."""
    if isRunningOnIpu():
        raise Error("an executor cannot be called within another's model; call its `model`")
    device.ensure_exists()
