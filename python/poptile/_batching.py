"""Makes a call's batch out of smaller ones."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from poptile._errors import Error
from poptile._structure import parts_of, with_parts


class CombinedBatchSampler:
    """Joins each `count` batches of a user's batch sampler, one for each run of the model."""

    def __init__(self, batches: Iterable[Sequence[Any]], count: int, drop_last: bool) -> None:
        self._batches = batches
        self._count = count
        self._drop_last = drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        batches = iter(self._batches)
        while group := list(itertools.islice(batches, self._count)):
            if len(group) < self._count and self._drop_last:
                return
            # The device cuts a call into equal parts, which would mix batches of unequal sizes.
            sizes = [len(batch) for batch in group]
            if len(set(sizes)) > 1:
                raise Error(f"the batch_sampler's batches for one call differ in size: {sizes}")
            yield [index for batch in group for index in batch]

    def __len__(self) -> int:
        return batch_count(len(self._batches), self._count, self._drop_last)  # type: ignore[arg-type]


def batch_count(samples: int, size: int, drop_last: bool) -> int:
    """How many batches of `size` the samples make."""
    return samples // size if drop_last else -(-samples // size)


def rebatched(batches: Iterable[Any], size: int, drop_last: bool) -> Iterator[Any]:
    """The same samples in the same order, in batches of `size`."""
    pieces: list[Any] = []
    held = 0
    for batch in batches:
        start, length = 0, _length(batch)
        while start < length:
            stop = min(length, start + size - held)
            pieces.append(_slice(batch, start, stop))
            held += stop - start
            start = stop
            if held == size:
                yield _join(pieces)
                pieces, held = [], 0
    if pieces and not drop_last:
        yield _join(pieces)


def _is_column(value: Any) -> bool:
    """Whether `value` has one entry per sample. PyTorch collates strings into a list or a tuple."""
    if isinstance(value, Tensor):
        return value.dim() > 0
    return isinstance(value, (list, tuple)) and all(isinstance(v, (str, bytes)) for v in value)


def _fields(batch: Any) -> list[Any]:
    parts = parts_of(batch)
    if parts is None:
        raise Error(
            f"a batch that holds a single {type(batch).__name__} cannot be rebatched: it must be "
            "made of tensors and lists of strings, each with one entry per sample"
        )
    return [part for _, part in parts]


def _length(batch: Any) -> int:
    if _is_column(batch):
        return len(batch)
    lengths = {_length(field) for field in _fields(batch)}
    if len(lengths) != 1:
        raise Error(f"a batch cannot be rebatched: its parts have the lengths {sorted(lengths)}")
    return lengths.pop()


def _slice(batch: Any, start: int, stop: int) -> Any:
    if _is_column(batch):
        return batch[start:stop]
    return with_parts(batch, [_slice(field, start, stop) for field in _fields(batch)])


def _join(pieces: Sequence[Any]) -> Any:
    first = pieces[0]
    if isinstance(first, Tensor):
        if len(shapes := {tuple(piece.shape[1:]) for piece in pieces}) > 1:
            raise Error(
                f"samples of the shapes {sorted(shapes)} cannot be rebatched; pad them alike"
            )
        return torch.cat(list(pieces))
    if _is_column(first):
        return type(first)(itertools.chain(*pieces))
    columns = zip(*map(_fields, pieces), strict=True)
    return with_parts(first, [_join(column) for column in columns])
