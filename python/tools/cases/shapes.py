"""Reductions, views, assembly, factories and indexing."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cases.harness import Cases, flags, integers, normal

CASES = Cases()


@CASES.add(lambda: (normal(2, 3, 4), integers(-3, 4, 3, 4, dtype=torch.int8), flags(3, 4)))
def reductions(x: Tensor, n: Tensor, p: Tensor) -> object:
    return (
        [x.sum(), x.sum(1), x.sum((2, 0), keepdim=True), x.sum(dtype=torch.float64), n.sum(0)],
        [p.sum(), n.sum(dtype=torch.int8), x.prod(), x.prod(-1, True), n.prod(1), x.half().sum(2)],
        [x.mean(), x.mean((0, 2)), n.mean(1, True, dtype=torch.float32)],
        [x.amax(), x.amax((0, 1)), n.amin(1, True), x.max(), n.min(), p.max()],
        [p.any(), p.any(0), p.all(1, True), n.all(), x.any((0, 2)), n.to(torch.uint8).any(1)],
        p.any(()),
    )


@CASES.add(lambda: (integers(0, 3, 4, 5), torch.tensor([[1, float("nan"), 3], [4, 6, 6]])))
def positions_of_extremes(ties: Tensor, x: Tensor) -> object:
    return tuple(
        (*v.max(1), *v.min(0, True), v.argmax(), v.argmin(-1), v.argmax(keepdim=True))
        for v in (ties, x)
    )


@CASES.add(lambda: (normal(3, 4) + 2,))
def spreads(x: Tensor) -> object:
    norm = torch.linalg.vector_norm
    return (
        [x.var(), x.var(False), x.var(1), x.var(0, False, True), x.var((0, 1), correction=2)],
        [x.std(), x.std(False), x.std(1), x.std(0, False, True), x.std(1, correction=0)],
        [norm(x, order, 1) for order in (2, 1, 0, 3, -1, float("inf"), float("-inf"))],
        [x.norm(), F.normalize(x), norm(x, dtype=torch.float64)],
    )


@CASES.add(lambda: (normal(2, 3, 4), normal(6, 4)))
def views(x: Tensor, m: Tensor) -> object:
    column = x[:, :1, :1]
    return (
        [x.view(-1, 2), x.view_as(m), x.mT.reshape(3, -1), m.reshape_as(x), x.flatten(1), x[...]],
        [m.unflatten(0, (-1, 2)), column.squeeze(), column.squeeze(0), column.squeeze((0, 2))],
        [x.unsqueeze(-1), column.expand(5, -1, 3, 2), column.expand_as(x), m.broadcast_to(2, 6, 4)],
        [x.permute(2, 0, -2), x.transpose(0, 2).contiguous(), m.t(), m.T, x.movedim(0, -1)],
        [x.movedim((0, 1), (2, 0)), x[1], x[:, -1], x[..., 1::2], x[:, -2:9], m[1:6:4], m[::7]],
        (x.narrow(2, -3, 2), m.split(4), x.split([1, 3], 2), m.chunk(4), x.unbind(1), m.split(9)),
    )


@CASES.add(lambda: (normal(2, 3), integers(0, 9, 2, 3), normal(2, 4, 5)))
def assembly(x: Tensor, n: Tensor, y: Tensor) -> object:
    return (
        [torch.cat([x, n, x]), torch.concat([x, x[:, :1]], -1), torch.cat([x]), x.repeat(2, 1, 2)],
        [torch.stack([x, n], 1), torch.stack([x, x], -1), y.flip(2, 0)],
        [y.roll(2, 2), y.roll((-1, 7), (1, 2)), y.roll(3)],
        [F.pad(y, (1, 2)), F.pad(y, (-1, 2, 1, -2), value=0.1), F.pad(n, (0, 0, 1, 0), value=7)],
        [y.slice_scatter(y[:, :2], 1, 1, None, 2), x.select_scatter(x[:, 0], 1, -1)],
        [y.tril(), y.triu(1), y.tril(-2), n.triu(-1), (x > 0).tril()],
    )


@CASES.add(lambda: (normal(2, 3), integers(0, 9, 2, dtype=torch.int16)))
def factories(x: Tensor, n: Tensor) -> object:
    return (
        [torch.zeros(2, 1), torch.ones(3, dtype=torch.bool), torch.scalar_tensor(2)],
        [torch.full((2,), value) for value in (3, 0.5)],
        [torch.zeros_like(n), torch.ones_like(x, dtype=torch.int32), torch.full_like(n, 2.7)],
        [x.new_zeros(4), n.new_ones(1, 2), x.new_full((2,), 7, dtype=torch.float16)],
        [torch.empty(2).fill_(1), torch.empty_like(x).copy_(x), n.new_empty(3).zero_()],
        [torch.arange(4), torch.arange(2, 9, 3), torch.arange(3, -3, -2), torch.arange(0.5, 3)],
        [torch.arange(0, 1, 0.15), torch.arange(3, dtype=torch.float64), torch.eye(3)],
        [torch.eye(2, 3, dtype=torch.int64), torch.tensor([1.0, 2.0, 3.0]) * x],
    )


@CASES.add(lambda: (normal(3, 4, 5), integers(0, 3, 2, 3), integers(-3, 3, 3)))
def indexing(x: Tensor, i: Tensor, j: Tensor) -> object:
    return (
        [F.embedding(i, x[0]), F.embedding(i.int(), x[1], padding_idx=1)],
        [
            x.index_select(1, i[0]),
            x.index_select(-1, i[0, 0]),
            x[0].gather(1, i),
            x[0].gather(0, i),
        ],
        [x[j], x[:, i], x[i, j], x[:, j, i], x[i, :, j], x[j, j, j], x[..., [0, -1]]],
    )
