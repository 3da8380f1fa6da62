"""Shapes that depend on data."""

import torch
from torch import Tensor

from cases.harness import Cases, flags, integers, normal

CASES = Cases()
aten = torch.ops.aten


@CASES.add(lambda: (normal(4, 5, 3), flags(4, 5)))
def masks(x: Tensor, mask: Tensor) -> object:
    rows = x[mask]
    return (
        [rows, x[:, mask[0]], x.masked_select(mask[..., None]), x[mask, 1]],
        [mask.nonzero(), mask.argwhere(), *torch.where(mask), *aten.nonzero_numpy(mask)],
        [rows.mean(0), rows.flatten(), torch.cat([rows, x[0]]), rows.new_ones(rows.size(0), 2)],
    )


@CASES.add(lambda: (integers(0, 3, 7, 2), normal(7)), ["model.pt"])
def distinct(x: Tensor, weights: Tensor) -> object:
    return (
        [*x.unique(True, True, True), *x.unique(True, True, True, 0), *aten._unique(x, True, True)],
        [*x.unique_consecutive(True, True), *aten.unique_dim_consecutive(x, 0, True, True)],
        [weights.repeat_interleave(x[:, 0]), torch.repeat_interleave(x[:, 1])],
        [x[:, 0].bincount(minlength=3), x[:, 0].bincount(weights, 4)],
    )
