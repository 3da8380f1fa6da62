"""Looking at a compile: its page, its trace, its graphs, and what one pass did."""

from __future__ import annotations

import copy
import html
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from poptile import _native
from poptile._errors import Error
from poptile._progress import Progress

_FRAME_HEIGHT = 800

# Within `sizing_only`, its callback.
_sizing: ContextVar[Progress | None] = ContextVar("sizing", default=None)


class Review:
    """A compile to look at, which need not fit. A notebook shows it as its page."""

    def __init__(
        self,
        native: _native.Review,
        graph: _native.Graph | None,
        settings: str,
        extra: Mapping[str, object] | None = None,
    ) -> None:
        self._native, self._graph, self._settings = native, graph, settings
        self._extra = extra or {}

    def report(self) -> dict[str, Any]:
        """As `PoplarExecutor.report`. Its key "fits" may be false."""
        report: dict[str, Any] = json.loads(self._native.report())
        return report | copy.deepcopy(dict(self._extra))

    def stage(self, name: str) -> str:
        """As `PoplarExecutor.stage`."""
        return self._native.stage(name)

    def dot(self, stage: str = "optimized") -> str:
        """A stage up to "optimized" in Graphviz's DOT language."""
        return self._native.dot(stage)

    def afterPass(self, name: str, *, diff: bool = False) -> str:
        """The graph after a pass, or with `diff` the lines that the pass changed."""
        if self._graph is None:
            raise Error("afterPass needs the model, not its saved executable")
        after, changes = _native.after_pass(self._graph, self._settings, name)
        return changes if diff else after

    def html(self, against: Review | None = None) -> str:
        """The page that explains the compile, and compares it with `against`."""
        if against is not None and not isinstance(against, Review):
            raise Error(f"`against` must be a review, but is a {type(against).__name__}")
        return self._native.html(None if against is None else against._native)

    def save(self, path: str | os.PathLike[str], against: Review | None = None) -> None:
        """Writes the page."""
        _write(Path(path), self.html(against))

    def saveTrace(self, path: str | os.PathLike[str]) -> None:
        """Writes the timeline in Chrome's trace format, which Perfetto opens."""
        _write(Path(path), self._native.trace())

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and scripts apart from the notebook's.
        return (
            f'<iframe title="Poptile report" sandbox="allow-scripts" width="100%" '
            f'height="{_FRAME_HEIGHT}" style="border: 0" srcdoc="{html.escape(self.html())}">'
            "</iframe>"
        )


def review_of(graph: _native.Graph, settings: str, name: str) -> Review:
    """Compiles a graph to look at."""
    watcher = _sizing.get()
    native = _native.Review(
        graph, settings, name, skip_remedies=watcher is not None, progress=watcher
    )
    return Review(native, graph, settings)


@contextmanager
def sizing_only(progress: Progress) -> Iterator[None]:
    """Reviews in this block report to `progress`, and compile no advice if they do not fit."""
    token = _sizing.set(progress)
    try:
        yield
    finally:
        _sizing.reset(token)


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    _native.write_file(str(path), text.encode())
