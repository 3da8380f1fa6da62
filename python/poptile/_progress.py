"""The progress bar of a long compile."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[str, int, int], None]

# A compile that is over by then draws nothing.
_DELAY_SECONDS = 1.0


@contextmanager
def progress_bar(title: str, is_wanted: bool) -> Iterator[Progress | None]:
    """A callback for the native module that draws a bar, or None if nobody would see it."""
    if not is_wanted or sys.stderr is None or not sys.stderr.isatty():
        yield None
        return

    from tqdm import tqdm

    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}"
    with tqdm(
        desc=title, total=1, delay=_DELAY_SECONDS, miniters=0, leave=False, bar_format=layout
    ) as bar:

        def show(phase: str, done: int, total: int) -> None:
            bar.set_description_str(f"{title}: {phase}", refresh=False)
            bar.total = max(total, done, 1)
            bar.update(done - bar.n)

        yield show
