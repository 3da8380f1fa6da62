"""PyTorch's loader, with batches that are the size of a call."""

import contextlib
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import torch.utils.data
from torch.utils.data import Dataset, IterableDataset

from poptile._batching import batch_count, joined, rebatched
from poptile._distributed import ProcessSampler
from poptile._errors import Error
from poptile._logging import logger
from poptile._option_group import checked_integer, checked_member
from poptile._options import Options, frozen
from poptile._prefetch import buffer_size_of, closable, give_worker
from poptile.enums import DataLoaderMode


class DataLoader(torch.utils.data.DataLoader[Any]):
    """Yields `batch_size` samples for each run of the model that one call makes.

    Args:
        options: They give the number of runs, and are frozen.
        batch_size: The samples of one run, or None if the dataset's items are whole calls.
        drop_last: Whether to leave out a last batch that is short, and the samples that are left
            over when several processes get equal shares.
        persistent_workers: By default, true if there are workers.
        auto_distributed_partitioning: Whether each of several processes gets its own share.
        mode: `Async` loads ahead, in one worker if `num_workers` is 0. `AsyncRebatched` also joins
            the workers' batches, so that only the very last can be short.
        async_options: Arguments of `AsynchronousDataAccessor`.
        rebatched_worker_size: The size of the workers' batches for `AsyncRebatched`.
        batch_sampler: It gives the indices for one run at a time. `collate_fn` gets each run's
            samples, and must give tensors of the same shapes for the runs of one call.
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
        buffer_size = buffer_size_of(async_options or {})
        self._drops_last = drop_last
        self._combined_batch_size: int | None = None
        self._rebatched_size: int | None = None
        self._joined_batches = 1
        self._epochs: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        runs = options._batches

        if auto_distributed_partitioning and options.Distributed.num_processes > 1:
            has_sampler = batch_sampler is not None or kwargs.get("sampler") is not None
            if isinstance(dataset, IterableDataset) or has_sampler:
                raise Error(
                    "an iterable dataset, or one with a sampler, cannot be shared out among the "
                    "processes. Do that yourself, and pass auto_distributed_partitioning=False"
                )
            seed = options.random_seed or 0
            kwargs["sampler"] = ProcessSampler(
                dataset, options.Distributed, bool(shuffle), seed, drop_last
            )
            shuffle = None

        if batch_sampler is not None:
            if batch_size not in (1, None) or shuffle:
                raise Error("a batch_sampler excludes batch_size and shuffle")
            kwargs["batch_sampler"] = batch_sampler
            self._joined_batches = runs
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
        if mode is not DataLoaderMode.Sync:
            self._load_ahead(buffer_size, kwargs.get("prefetch_factor"))
        self._warn_of_dropped_samples()
        self._warn_of_unequal_shares()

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
        self._end_epochs()
        self._iterator = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._mode is DataLoaderMode.Sync and self._joined_batches == 1:
            return super().__iter__()
        if self.persistent_workers:
            # Every epoch then has the same iterator, which starts again.
            self._end_epochs()
        batches: Iterator[Any] = super().__iter__()
        if self._rebatched_size is not None:
            batches = rebatched(batches, self._rebatched_size, self._drops_last)
        if self._joined_batches > 1:
            batches = joined(batches, self._joined_batches, self._drops_last)
        epoch = closable(batches)
        self._epochs.add(epoch)
        return epoch

    def __len__(self) -> int:
        if self._rebatched_size is None:
            return batch_count(super().__len__(), self._joined_batches, self._drops_last)
        return batch_count(self._sample_count(), self._rebatched_size, self._drops_last)

    def _load_ahead(self, calls: int, prefetch_factor: int | None) -> None:
        """Has the workers keep the batches of so many calls ready."""
        batches = calls * self._joined_batches
        if self._rebatched_size is not None and self.batch_size is not None:
            batches = batch_count(calls * self._rebatched_size, self.batch_size, drop_last=False)
        if self.num_workers == 0:
            give_worker(self, batches)
        elif prefetch_factor is None:
            # Each worker's share of them comes on top of PyTorch's default.
            assert self.prefetch_factor is not None, "a loader with workers has one"
            self.prefetch_factor += batch_count(batches, self.num_workers, drop_last=False)

    def _end_epochs(self) -> None:
        for epoch in list(self._epochs):
            epoch.close()

    def _sample_count(self) -> int:
        """Raises `TypeError` if the number is not known."""
        source: Any = self.dataset if isinstance(self.dataset, IterableDataset) else self.sampler
        return len(source)

    def _warn_of_dropped_samples(self) -> None:
        if not self._drops_last or self._combined_batch_size is None:
            return
        with contextlib.suppress(TypeError, NotImplementedError):
            count, size = self._sample_count(), self._combined_batch_size
            if isinstance(self.sampler, ProcessSampler):
                count, size = len(self.dataset), size * self.sampler.num_replicas  # type: ignore[arg-type]
            if dropped := count % size:
                logger.warning(
                    "%d of the %d samples are dropped in each epoch: they do not fill a batch of "
                    "%d, and drop_last is set",
                    dropped,
                    count,
                    size,
                )

    def _warn_of_unequal_shares(self) -> None:
        if not isinstance(self.sampler, ProcessSampler):
            return
        most, fewest = (
            batch_count(
                self.sampler.share_of(rank), self._combined_batch_size or 1, self._drops_last
            )
            for rank in (0, self.sampler.num_replicas - 1)
        )
        if most != fewest:
            logger.warning(
                "some processes get %d batches in each epoch, and others %d. Training needs "
                "equally many: set drop_last for that",
                most,
                fewest,
            )
