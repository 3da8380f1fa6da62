"""Packed sequences, whose layers run on the padded batch with a mask.

`PackedSequence.data` is the rows of the padded batch that are within their lengths. Each such
tensor remembers its padded batch, so the rows are gathered only if the model itself reads them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

from poptile._capture.fakes import describe, on_host
from poptile._capture.tracer import Tracer

_LAYERS = (torch.rnn_tanh, torch.rnn_relu, torch.gru, torch.lstm)
# PyTorch's `total_length` is at least 1, so this can stand for the length of the longest sequence.
_LONGEST = 0


@dataclass(frozen=True)
class _Layout:
    """What a tensor of batch sizes says."""

    lengths: Tensor
    is_within: Tensor
    """For each step and sample of the padded batch."""
    positions: Tensor | None
    """Where each row lies among those, if the lengths are the same in every call."""

    def rows(self, padded: Tensor) -> Tensor:
        if self.positions is None:
            return padded[self.is_within]
        return padded.flatten(0, 1).index_select(0, self.positions)

    def padded(self, rows: Tensor) -> Tensor:
        # Padding repeats the row before it.
        positions = self.is_within.flatten().cumsum(0) - 1
        return self.filled(rows.index_select(0, positions).unflatten(0, self.is_within.shape), 0)

    def filled(self, padded: Tensor, value: float) -> Tensor:
        is_over = ~self.is_within.reshape(*self.is_within.shape, *[1] * (padded.dim() - 2))
        return padded.masked_fill(is_over, value)


class PackedSequences:
    """Takes PyTorch's calls on packed sequences."""

    def __init__(self, tracer: Tracer, known: Callable[[Tensor], Tensor | None]) -> None:
        """`known` gives the real tensor, if it is the same in every call."""
        self._tracer, self._known = tracer, known
        # By the `id` of tensors that the tracer keeps alive: batch sizes, and data.
        self._layouts: dict[int, _Layout] = {}
        self._batches: dict[int, tuple[_Layout, Tensor]] = {}

    def find(
        self, func: Callable[..., Any], args: Sequence[Any], caller: FrameType
    ) -> Callable[..., object] | None:
        """What takes the place of the call, if it is one of those."""
        if func is torch._pack_padded_sequence:
            return self._pack
        if func is torch._pad_packed_sequence:
            return self._pad
        if func in _LAYERS and len(args) > 3 and isinstance(args[3], list | tuple):
            return lambda *args: self._run(func.__name__, *args)
        layout = self._layouts.get(id(args[0])) if args else None
        if layout is None or layout.positions is not None or self._tracer.is_written(args[0]):
            return None
        if func is Tensor.__getitem__ and type(args[1]) is int and args[1] == 0:
            # No sequence is empty, so all have a first step.
            return lambda *_: torch.tensor(len(layout.lengths))
        if func is Tensor.size and caller.f_code is rnn.pad_packed_sequence.__code__:
            return lambda *_: _LONGEST
        return None

    def _pack(self, padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        padded = padded.transpose(0, 1) if batch_first else padded
        if padded.dim() < 2 or lengths.shape != padded.shape[1:2] or not padded.numel():
            raise self._tracer.refuse(
                f"the lengths {describe(lengths)} cannot pack {describe(padded)}, which must have "
                "steps and samples, and not be empty"
            )
        steps = len(padded)
        for holds, fault in (
            ((lengths > 0).all(), "each length must be positive"),
            ((lengths <= steps).all(), f"a length is more than the {steps} steps of the batch"),
            (
                (lengths[:-1] >= lengths[1:]).all(),
                "the lengths must be sorted from the longest down, unless enforce_sorted=False",
            ),
        ):
            if self._known(holds) is None:
                torch._assert_async(holds, f"pack_padded_sequence: {fault}")
            elif not holds:
                raise self._tracer.refuse(f"pack_padded_sequence: {fault}")
        if (known := self._known(lengths)) is None:
            is_within = torch.arange(steps)[:, None] < lengths
            layout, counts = _Layout(lengths.clone(), is_within, None), is_within.sum(1)
            batch_sizes = counts[: lengths[0]]
        else:
            with on_host():
                sizes = (torch.arange(int(known[0]))[:, None] < known).sum(1).tolist()
            layout, batch_sizes = _fixed_layout(sizes), torch.tensor(sizes)
            padded = padded[: len(sizes)]
        self._layouts[id(batch_sizes)] = layout
        # What lies in the padding must reach no product, since it may be NaN.
        return self._data(layout, layout.filled(padded, 0)), batch_sizes

    def _pad(
        self, data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, total_length: int
    ) -> tuple[Tensor, Tensor]:
        layout = self._layout(batch_sizes)
        padded = layout.filled(self._padded(layout, data), value)
        if total_length == _LONGEST:
            padded = padded if layout.positions is not None else padded[: layout.lengths[0]]
        elif total_length < len(padded):
            message = f"pad_packed_sequence: a sequence is longer than total_length, {total_length}"
            torch._assert_async(layout.lengths[0] <= total_length, message)
            padded = padded[:total_length]
        elif total_length > len(padded):
            more = padded.new_full((total_length - len(padded), *padded.shape[1:]), value)
            padded = torch.cat([padded, more])
        return padded.transpose(0, 1) if batch_first else padded, layout.lengths.clone()

    def _run(self, name: str, data: Tensor, batch_sizes: Tensor, *rest: object) -> object:
        if torch.is_autocast_enabled("cpu"):
            raise self._tracer.refuse(
                "a recurrent layer on packed sequences is not supported under autocast; call it "
                "within torch.autocast('cpu', enabled=False)"
            )
        layout = self._layout(batch_sizes)
        arguments = [self._padded(layout, data), *rest, ~layout.is_within[..., None]]
        padded, *states = self._tracer.call_untyped(f"poptile.masked_{name}", arguments, {})
        return self._data(layout, padded), *states

    def _data(self, layout: _Layout, padded: Tensor) -> Tensor:
        data = layout.rows(padded)
        self._batches[id(data)] = layout, padded
        return data

    def _padded(self, layout: _Layout, data: Tensor) -> Tensor:
        own, padded = self._batches.get(id(data), (None, data))
        is_as_made = own is layout and not self._tracer.is_written(data)
        if is_as_made and data.requires_grad == padded.requires_grad:
            return padded
        if layout.positions is not None and len(data) != len(layout.positions):
            raise self._tracer.refuse(
                f"{describe(data)} is not the {len(layout.positions)} rows of its batch sizes"
            )
        return layout.padded(data)

    def _layout(self, batch_sizes: Tensor) -> _Layout:
        if id(batch_sizes) in self._layouts and not self._tracer.is_written(batch_sizes):
            return self._layouts[id(batch_sizes)]
        if (known := self._known(batch_sizes)) is None:
            raise self._tracer.refuse(
                "the batch_sizes of a PackedSequence must be constant, or the very tensor that "
                "pack_padded_sequence gave; pack the padded batch within this loop or branch"
            )
        with on_host():
            sizes = known.tolist() if known.dim() == 1 and known.dtype is torch.int64 else []
        if not sizes or sizes != sorted(sizes, reverse=True) or sizes[-1] < 1:
            raise self._tracer.refuse("batch_sizes must be positive integers that never rise")
        return _fixed_layout(sizes)


def _fixed_layout(batch_sizes: list[int]) -> _Layout:
    batch = batch_sizes[0]
    is_within = torch.arange(batch) < torch.tensor(batch_sizes)[:, None]
    positions = [step * batch + at for step, size in enumerate(batch_sizes) for at in range(size)]
    return _Layout(is_within.sum(0), is_within, torch.tensor(positions))
