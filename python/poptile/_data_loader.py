"""PyTorch's loader, with batches that are the size of a call."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch.utils.data
from torch.utils.data import Dataset, IterableDataset

from poptile._batching import CombinedBatchSampler, batch_count, rebatched
from poptile._distributed import ProcessSampler
from poptile._errors import Error
from poptile._logging import logger
from poptile._option_group import checked_integer, checked_member
from poptile._options import Options, frozen
from poptile._prefetch import Prefetcher, buffer_size_of
from poptile.enums import DataLoaderMode


class DataLoader(torch.utils.data.DataLoader[Any]):
    """Yields `batch_size` samples for each run of the model that one call makes.

    Args:
        options: They give the number of runs, and are frozen.
        batch_size: The samples of one run, or None if the dataset's items are whole calls.
        drop_last: Whether to leave out a last batch that is short.
        persistent_workers: By default, true if there are workers.
        auto_distributed_partitioning: Whether each of several processes gets its own equal share.
        mode: `Async` loads ahead. `AsyncRebatched` also joins the workers' batches, so that only
            the very last can be short.
        async_options: Arguments of `AsynchronousDataAccessor`.
        rebatched_worker_size: The size of the workers' batches for `AsyncRebatched`.
        batch_sampler: It gives the indices for one run at a time.
        kwargs: Other arguments of PyTorch's loader.
    """

    def __init__(
        self,
        options: Options,
        dataset: Dataset[Any],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: dict[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        self._options = frozen(options)
        self._mode = checked_member("mode", mode, DataLoaderMode)
        self._buffer_size = buffer_size_of(async_options or {})
        self._drops_last = drop_last
        self._combined_batch_size: int | None = None
        self._rebatched_size: int | None = None
        self._epochs: weakref.WeakSet[Prefetcher] = weakref.WeakSet()
        runs = options._batches

        if auto_distributed_partitioning and options.Distributed.num_processes > 1:
            if isinstance(dataset, IterableDataset) or batch_sampler or kwargs.get("sampler"):
                raise Error(
                    "an iterable dataset, or one with a sampler, cannot be shared out among the "
                    "processes. Do that yourself, and pass auto_distributed_partitioning=False"
                )
            seed = options.random_seed or 0
            kwargs["sampler"] = ProcessSampler(dataset, options.Distributed, bool(shuffle), seed)
            shuffle = None

        if batch_sampler is not None:
            if batch_size not in (1, None) or shuffle:
                raise Error("a batch_sampler excludes batch_size and shuffle")
            kwargs["batch_sampler"] = CombinedBatchSampler(batch_sampler, runs, drop_last)
        elif batch_size is None:
            kwargs["batch_size"] = None
        else:
            size = self._combined_batch_size = checked_integer("batch_size", batch_size) * runs
            if mode is DataLoaderMode.AsyncRebatched:
                self._rebatched_size = size
                if rebatched_worker_size is not None:
                    size = checked_integer("rebatched_worker_size", rebatched_worker_size, 1, size)
            kwargs.update(batch_size=size, drop_last=drop_last and self._rebatched_size is None)

        super().__init__(
            dataset,
            shuffle=shuffle,
            num_workers=num_workers,
            persistent_workers=num_workers > 0
            if persistent_workers is None
            else persistent_workers,
            **kwargs,
        )
        self._warn_of_dropped_samples()

    @property
    def combinedBatchSize(self) -> int | None:
        """The samples in one item, or None if the dataset or a batch sampler decides that."""
        return self._combined_batch_size

    @property
    def options(self) -> Options:
        """The options, which are frozen."""
        return self._options

    def terminate(self) -> None:
        """Stops loading ahead, and the persistent workers. Another iteration starts them again."""
        self._stop_loading_ahead()
        self._iterator = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._mode is DataLoaderMode.Sync:
            return super().__iter__()
        if self.persistent_workers:
            # Every epoch then has the same iterator, which two threads must not share.
            self._stop_loading_ahead()
        batches: Iterator[Any] = super().__iter__()
        if self._rebatched_size is not None:
            batches = rebatched(batches, self._rebatched_size, self._drops_last)
        epoch = Prefetcher(batches, self._buffer_size)
        self._epochs.add(epoch)
        return epoch

    def __len__(self) -> int:
        if self._rebatched_size is None:
            return super().__len__()
        return batch_count(self._sample_count(), self._rebatched_size, self._drops_last)

    def _stop_loading_ahead(self) -> None:
        for epoch in list(self._epochs):
            epoch.stop()

    def _sample_count(self) -> int:
        """Raises `TypeError` if the number is not known."""
        source: Any = self.dataset if isinstance(self.dataset, IterableDataset) else self.sampler
        return len(source)

    def _warn_of_dropped_samples(self) -> None:
        if not self._drops_last or self._combined_batch_size is None:
            return
        with contextlib.suppress(TypeError, NotImplementedError):
            count = self._sample_count()
            if dropped := count % self._combined_batch_size:
                logger.warning(
                    "%d of the %d samples are dropped in each epoch: they do not fill a batch of "
                    "%d, and drop_last is set",
                    dropped,
                    count,
                    self._combined_batch_size,
                )
