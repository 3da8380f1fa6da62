"""Loads batches ahead of their use.

A PyTorch loader does that in its worker processes, which have random generators of their own. Any
other iterable is read by a thread, which is enough because the simulator releases the GIL.
"""

import copy
import queue
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, Self

from torch import Tensor
from torch.utils.data import DataLoader

from poptile._batching import rebatched
from poptile._errors import Error
from poptile._logging import log_no_effect
from poptile._option_group import checked_integer
from poptile._structure import map_tensors

_POLL_SECONDS = 0.05
# A dataset that hangs must not hang the program's exit.
_STOP_SECONDS = 5.0
_PROCESS_OPTIONS = (
    "miss_sleep_time_in_ms",
    "load_indefinitely",
    "early_preload",
    "sharing_strategy",
)


class AsynchronousDataAccessor:
    """Iterates over any iterable, with up to `buffer_size` items loaded ahead.

    With `rebatched_size`, its batches are joined and cut to that size. The other arguments tune
    PopTorch's loading process, and have no effect.
    """

    def __init__(
        self,
        dataset: Iterable[Any],
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float | None = None,
        load_indefinitely: bool | None = None,
        early_preload: bool | None = None,
        sharing_strategy: object = None,
        rebatched_size: int | None = None,
    ) -> None:
        given = (miss_sleep_time_in_ms, load_indefinitely, early_preload, sharing_strategy)
        options = dict(zip(_PROCESS_OPTIONS, given, strict=True), buffer_size=buffer_size)
        self._buffer_size = buffer_size_of(options)
        self._dataset = dataset
        self._rebatched_size = rebatched_size
        if rebatched_size is not None:
            checked_integer("rebatched_size", rebatched_size)
        self._epoch: Prefetcher | Generator[Any, None, None] | None = None

    def __iter__(self) -> Iterator[Any]:
        self.terminate()
        self._epoch = self._start()
        return self._epoch

    def __next__(self) -> Any:
        if self._epoch is None:
            self._epoch = self._start()
        return next(self._epoch)

    def __len__(self) -> int:
        if self._rebatched_size is not None:
            raise TypeError("the number of batches is not known after rebatching")
        return len(self._dataset)  # type: ignore[arg-type]

    def terminate(self) -> None:
        """Stops loading. Another iteration starts from the beginning."""
        if self._epoch is not None:
            self._epoch.close()

    def _start(self) -> "Prefetcher | Generator[Any, None, None]":
        if isinstance(self._dataset, DataLoader):
            loader = self._dataset
            if loader.num_workers == 0:
                loader = copy.copy(loader)
                give_worker(loader, self._buffer_size)
            return closable(self._rebatched(iter(loader)))
        # An iterable may fill the same tensor again while an earlier item is still waiting.
        items = (map_tensors(Tensor.clone, item) for item in self._dataset)
        return Prefetcher(self._rebatched(items), self._buffer_size)

    def _rebatched(self, items: Iterator[Any]) -> Iterator[Any]:
        size = self._rebatched_size
        return items if size is None else rebatched(items, size, drop_last=False)


def give_worker(loader: DataLoader[Any], ahead: int) -> None:
    """Makes a loader that has no workers load `ahead` batches in one.

    The worker is forked for each epoch, so it sees the dataset as it then is, with no pickling.
    """
    loader.num_workers, loader.prefetch_factor = 1, ahead
    loader.multiprocessing_context = "fork"
    loader.collate_fn = partial(_copied, loader.collate_fn)


def _copied(collate: Callable[[Any], Any], samples: Any) -> Any:
    """A dataset may fill the same tensor again while an earlier batch is still waiting."""
    return map_tensors(Tensor.clone, collate(samples))


def closable(items: Iterator[Any]) -> Generator[Any, None, None]:
    """`items`, until it is closed. That drops them, which stops a loader's workers."""
    yield from items


def buffer_size_of(options: dict[str, Any]) -> int:
    """Checks a loader's `async_options`, and gives the one that has an effect."""
    for name, value in options.items():
        if name not in ("buffer_size", *_PROCESS_OPTIONS):
            known = ", ".join(_PROCESS_OPTIONS)
            raise Error(f"`{name}` is not one of the async_options: buffer_size, {known}")
        if name != "buffer_size" and value is not None:
            log_no_effect(name, "batches are loaded one epoch at a time")
    return checked_integer("buffer_size", options.get("buffer_size", 3))


class _End(NamedTuple):
    error: BaseException | None


class Prefetcher:
    """One pass over `items`, which a thread reads ahead. Dropping it stops the thread."""

    def __init__(self, items: Iterator[Any], size: int) -> None:
        self._ready: queue.Queue[Any] = queue.Queue(size)
        self._stopped = threading.Event()
        # The thread must not refer to this object, or it would never be dropped.
        thread = threading.Thread(
            target=_fill, args=(items, self._ready, self._stopped), name="poptile-data", daemon=True
        )
        thread.start()
        self.close = weakref.finalize(self, _stop, thread, self._stopped)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while not self._stopped.is_set():
            try:
                item = self._ready.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if not isinstance(item, _End):
                return item
            self.close()
            if item.error is not None:
                raise item.error
        raise StopIteration


def _fill(items: Iterator[Any], ready: "queue.Queue[Any]", stopped: threading.Event) -> None:
    def put(item: object) -> bool:
        while not stopped.is_set():
            try:
                ready.put(item, timeout=_POLL_SECONDS)
            except queue.Full:
                continue
            return not stopped.is_set()
        return False

    try:
        if all(map(put, items)):
            put(_End(None))
    except BaseException as error:
        put(_End(error))


def _stop(thread: threading.Thread, stopped: threading.Event) -> None:
    stopped.set()
    # The garbage collector may run this on any thread.
    if thread is not threading.current_thread():
        thread.join(_STOP_SECONDS)
