"""Stacking, diagonals, enumerations, padding and evenly spaced numbers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cases.harness import UNDECOMPOSED, Cases, flags, integers, normal

CASES = Cases()
aten = torch.ops.aten


@CASES.add(lambda: (normal(2, 3), integers(0, 9, 3), normal(2, 8, 2, 4)))
def stacks_and_shuffles(m: Tensor, v: Tensor, x: Tensor) -> object:
    return (
        [torch.hstack([m, m]), torch.hstack([v, m[0, 0]]), torch.vstack([m, v])],
        [torch.row_stack([v, v]), torch.dstack([m, m]), torch.column_stack([v, m.T])],
        [torch.concatenate([m, m], 1), torch._chunk_cat([m, x[:, :5, 0]], 1, 2)],
        [m.tile(2), m.tile(2, 1, 2), m.fliplr(), m.flipud(), m.rot90()],
        [x.rot90(k, (3, 1)) for k in (-1, 0, 1, 2)],
        [F.pixel_shuffle(x, 2), F.pixel_shuffle(x[0], 2), F.pixel_unshuffle(x, 2)],
        [F.channel_shuffle(x, 2), F.native_channel_shuffle(x, 4)],
    )


@CASES.add(lambda: (normal(2, 3), integers(1, 9, 3), flags(2)))
def matrices_from_parts(m: Tensor, v: Tensor, p: Tensor) -> object:
    return (
        [v.diag(), v.diag(-2), m.diag(1), m.diag(5), m.diagflat(1), p.diag()],
        [m.diag_embed(), m.diag_embed(-1, 2, 0), aten.diagonal_backward(v, [3, 4], 1, 0, 1)],
        [torch.block_diag(m, v, m[0, 0], m[:0]), torch.block_diag(p)],
    )


@CASES.add(lambda: (normal(7, 3), normal(2, 2, 2)), UNDECOMPOSED)
def filled_diagonals(tall: Tensor, cube: Tensor) -> object:
    wrapped = tall.clone().fill_diagonal_(5, wrap=True)
    return wrapped, [x.clone().fill_diagonal_(-1) for x in (tall, tall.T, cube)]


# Decomposing these leaves `_assert_async` for their checks.
@CASES.add(lambda: (normal(2, 4), torch.tensor([2, 0, 3, 0]), integers(0, 4, 2, 3)), UNDECOMPOSED)
def checked_enumerations(m: Tensor, repeats: Tensor, classes: Tensor) -> object:
    return (
        F.one_hot(classes, 5),
        m.repeat_interleave(repeats, 1, output_size=5),
        m.repeat_interleave(repeats[0], 0, output_size=4),
        torch.repeat_interleave(repeats, output_size=5),
    )


@CASES.add(lambda: (normal(5), normal(2, 4)))
def enumerations(v: Tensor, m: Tensor) -> object:
    return (
        [m.repeat_interleave(2), m.repeat_interleave(3, 0)],
        [torch.cartesian_prod(v, m[0], v[:2]), torch.cartesian_prod(v)],
        [torch.tril_indices(4, 3, offset) for offset in (-5, -1, 0, 1, 7)],
        [torch.triu_indices(3, 5, offset, dtype=torch.int32) for offset in (-5, -1, 0, 2)],
    )


# Only tracing keeps these whole.
@CASES.add(lambda: (normal(5), torch.tensor(-3)), ("model.pt",))
def combinations_and_moving_starts(v: Tensor, start: Tensor) -> object:
    return (
        [torch.combinations(v, r, repeats) for r in (1, 3, 6) for repeats in (False, True)],
        [aten.narrow.Tensor(v, 0, start, 2), aten.lift_fresh(v * 2)],
    )


@CASES.add(lambda: (normal(2, 3, 4, 5), integers(0, 99, 2, 4)))
def padding_modes(x: Tensor, n: Tensor) -> object:
    amounts = [(n, (3, 1)), (x, (2, 0, 1, 3)), (x[0], (-1, 2, 2, -1)), (x, (1, 1, 0, 2, 2, 1))]
    return (
        [
            F.pad(y, pad, mode)
            for y, pad in amounts
            for mode in ("reflect", "replicate", "circular")
        ],
        [F.pad(x[0], (-3, 4), "reflect"), F.pad(x[0], (7, -6), "replicate")],
        [F.pad(n, (4, 4), "circular"), aten._pad_circular(x, [1, 2, 0, 1])],
        [aten.reflection_pad1d(x[0], [1, 2]), aten.replication_pad1d(x[0], [9, 0])],
        [aten.reflection_pad2d(x, [1, 2, 3, 0]), aten.replication_pad2d(x, [1, 2, 3, 0])],
        [aten.reflection_pad3d(x, [1] * 6), aten.replication_pad3d(x, [2] * 6)],
    )


@CASES.add(lambda: (torch.tensor(-1.5), torch.tensor(3)))
def spaced_numbers(start: Tensor, end: Tensor) -> object:
    return (
        [torch.linspace(-2, 7.5, steps) for steps in (0, 1, 2, 9)],
        [torch.linspace(0, 10, 4, dtype=torch.int64), torch.linspace(1, 0, 7, dtype=torch.float64)],
        [torch.logspace(-2, 2, 6), torch.logspace(0.5, 3, 1, 2), torch.logspace(3, 0, 4, 0.5)],
        [torch.arange(0.0, -8.001, -4.0, dtype=torch.int64), torch.arange(3.0, dtype=torch.int8)],
        [torch.linspace(start, end, 5), torch.linspace(0, end, 3), torch.logspace(start, 1, 4)],
    )


@CASES.add(lambda: (normal(8),))
def windows(x: Tensor) -> object:
    kinds = torch.hann_window, torch.hamming_window, torch.blackman_window, torch.bartlett_window
    return (
        [[x * kind(8), kind(7, False), kind(1), kind(0)] for kind in kinds],
        torch.hamming_window(5, True, 0.6, 0.3, dtype=torch.float64),
    )


@CASES.add(lambda: (normal(2, 3),), UNDECOMPOSED)
def chosen_layouts(x: Tensor) -> object:
    made = [
        torch.empty_strided((2, 3), (1, 2)),
        x.new_empty_strided((2, 3), (3, 1)),
        torch.empty_permuted((2, 3), (1, 0)),
    ]
    for y in made:
        y.copy_(x).reshape(6).add_(1)
    return made
