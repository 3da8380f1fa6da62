"""Keeps each file in a folder of its own, with its inputs and its runtime's results.

There are two steps: writing the file, and recording its results. Each leaves a stamp of what it was
made from, and is done again only when that changes. A step that fails leaves its traceback.
"""

from __future__ import annotations

import hashlib
import inspect
import os
import shutil
import sys
import tempfile
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from suites.files import quietly

from corpus import runtimes
from corpus.architecture import Architecture
from corpus.kinds import ONNX_SOURCES, Kind

_TOOLS = ("onnx", "onnxruntime", "onnxscript", "timm", "torch", "torchvision", "transformers")
_VERSIONS = [version(tool) for tool in _TOOLS]
_FAILURES = {"write": "its tool cannot write it", "record": "its own runtime cannot run it"}


@dataclass(frozen=True)
class Entry:
    """One file of the corpus."""

    root: Path
    architecture: Architecture
    kind: Kind

    @property
    def folder(self) -> Path:
        return self.root / self.architecture.name / self.kind.name

    @property
    def path(self) -> Path:
        return self.folder / f"model{self.kind.suffix}"

    def calls(self) -> list[Path]:
        return sorted(self.folder.glob("call-*"))

    def failure(self) -> str | None:
        """Why the file does not count, if it does not."""
        failed = (why for step, why in _FAILURES.items() if self._log(step).exists())
        return next(failed, None)

    def is_made(self) -> bool:
        return self._is_done("record", self._record_stamp())

    def make(self) -> None:
        if not self._is_done("write", self._write_stamp()):
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir(parents=True)
            for source in self._sources():
                source.make()
            self._step("write", self._write_stamp(), self._write)
        if not self.is_made():
            for call in self.calls():
                shutil.rmtree(call)
            self._step("record", self._record_stamp(), self._record)

    def note_crash(self, reason: str) -> bool:
        """Counts the step that a process did not finish as failed. False if there is none."""
        for entry in (*self._sources(), self):
            for step in _FAILURES:
                if (begun := entry.folder / f".{step}-begun").exists():
                    entry._log(step).write_text(f"{reason}\n", encoding="utf-8")
                    begun.replace(entry.folder / f".{step}")
                    return True
        return False

    def _sources(self) -> list[Entry]:
        """The files to convert, in the order to try them. Each exporter is first for some."""
        sources = [Entry(self.root, self.architecture, kind) for kind in ONNX_SOURCES]
        if zlib.crc32(self.architecture.name.encode()) % 2:
            sources.reverse()
        return sources if self.kind.is_converted else []

    def _write(self) -> None:
        if not self.kind.is_converted:
            self.kind.write(self.architecture, self.path)
            return
        failures: list[Exception] = [FileNotFoundError("there may be no file to convert")]
        for source in (source for source in self._sources() if not source.failure()):
            try:
                self.kind.write(self.architecture, source.path, self.path)
                return
            except Exception as error:
                failures.append(error)
        raise ExceptionGroup("no ONNX file could be converted", failures)

    def _record(self) -> None:
        if not self._log("write").exists():
            calls = self.kind.calls(self.architecture)
            runtimes.record(self.architecture, self.path, calls, self.kind.is_rounded)

    def _step(self, step: str, stamp: str, action: Callable[[], None]) -> None:
        self._log(step).unlink(missing_ok=True)
        (self.folder / f".{step}").unlink(missing_ok=True)
        begun = self.folder / f".{step}-begun"
        begun.write_text(stamp, encoding="utf-8")
        # Some of the tools leave files in the current folder.
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            try:
                with quietly(), _without_output():
                    action()
            except Exception:
                self._log(step).write_text(traceback.format_exc(), encoding="utf-8")
        begun.replace(self.folder / f".{step}")

    def _log(self, step: str) -> Path:
        return self.folder / f"{step}-failed.txt"

    def _is_done(self, step: str, stamp: str) -> bool:
        path = self.folder / f".{step}"
        return path.exists() and path.read_text(encoding="utf-8") == stamp

    def _write_stamp(self) -> str:
        code = [_module_text(Architecture), _module_text(self.kind.write), self.kind.write.__name__]
        sources = [source._write_stamp() for source in self._sources()]
        return _digest(_VERSIONS, self.architecture.recipe(), code, sources)

    def _record_stamp(self) -> str:
        calls = self.kind.calls(self.architecture), self.kind.is_rounded
        return _digest(self._write_stamp(), _module_text(runtimes.record), calls)


@contextmanager
def _without_output() -> Iterator[None]:
    """A failed export to ONNX prints its graph from C++, which `redirect_stdout` would miss."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _module_text(member: Callable[..., object]) -> str:
    return Path(inspect.getfile(member)).read_text(encoding="utf-8")


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
