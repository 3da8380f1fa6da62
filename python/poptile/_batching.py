"""Makes a call's batch out of smaller ones."""

import itertools
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from poptile._errors import Error
from poptile._structure import parts_of, with_parts


def joined(batches: Iterable[Any], count: int, drop_last: bool) -> Iterator[Any]:
    """Each `count` batches as one, which the device cuts into the same batches again."""
    source = iter(batches)
    while group := list(itertools.islice(source, count)):
        if len(group) < count and drop_last:
            return
        yield _join_runs(group)


def _join_runs(batches: Sequence[Any]) -> Any:
    first = batches[0]
    if isinstance(first, Tensor) and all(isinstance(batch, Tensor) for batch in batches):
        # The device cuts a call into equal parts, which would mix batches of unequal sizes.
        shapes = [list(batch.shape) for batch in batches]
        if any(shape != shapes[0] for shape in shapes):
            raise Error(
                f"the batch_sampler's batches for one call differ in shape: {shapes}. "
                "Pad them to one shape in collate_fn"
            )
        return torch.cat([torch.atleast_1d(batch) for batch in batches])
    if not isinstance(first, Tensor) and all(map(_is_column, batches)):
        return type(first)(itertools.chain(*batches))
    parts = [dict(parts_of(batch) or ()) for batch in batches]
    if parts[0] and all(own.keys() == parts[0].keys() for own in parts):
        return with_parts(first, [_join_runs([own[key] for own in parts]) for key in parts[0]])
    # Anything else is a constant of the program, so every run must have the same.
    is_plain = all(isinstance(batch, bool | int | float | str | None) for batch in batches)
    if is_plain and all(batch == first for batch in batches):
        return first
    raise Error(
        f"the batch_sampler's batches for one call cannot be joined: {reprlib.repr(batches)}. "
        "They must have one structure, and hold tensors, lists of strings, or equal constants"
    )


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
