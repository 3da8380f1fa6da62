"""The ops for which PyTorch's documentation allows more than one result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from suites.compare import Mismatch

_UNINITIALISED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}
# The parameters, after the input, of the ops that may give the index of any of equal elements.
_SELECTIONS = {
    "argsort": ("dim", "descending", "stable"),
    "kthvalue": ("k", "dim", "keepdim"),
    "median": ("dim", "keepdim"),
    "mode": ("dim", "keepdim"),
    "nanmedian": ("dim", "keepdim"),
    "sort": ("dim", "descending", "stable"),
    "topk": ("k", "dim", "largest", "sorted"),
}


def canonical_form(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Callable[[Any], Any] | None:
    """See `Sample.canonical`. Dtypes and shapes are compared before it is applied."""
    if name in _UNINITIALISED:
        return torch.zeros_like
    if name in _SELECTIONS:
        named = dict(zip(_SELECTIONS[name], args[1:], strict=False)) | dict(kwargs)
        has_indices = "dim" in named or not name.endswith("median")
        if has_indices and not named.get("stable") and args[0].dim() and args[0].numel():
            return partial(_selected, args[0], named.get("dim", -1), named.get("sorted", True))
    return None


def _selected(source: Tensor, dim: int, is_sorted: bool, result: Any) -> list[Tensor]:
    """The values, and the elements that the indices name, which must be distinct ones."""
    parts = [result] if isinstance(result, Tensor) else result
    *values, indices = (x if x.dim() == source.dim() else x.unsqueeze(dim) for x in parts)
    if ((indices < 0) | (indices >= source.shape[dim])).any():
        raise Mismatch("an index is out of range")
    if (indices.sort(dim).values.diff(dim=dim) == 0).any():
        raise Mismatch("an index is given twice")
    picked = source.gather(dim, indices)
    if is_sorted:
        return [*values, picked]
    order = picked.argsort(dim)
    return [x.gather(dim, order) for x in [*values, picked]]
