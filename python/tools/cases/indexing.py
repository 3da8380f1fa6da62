"""Picking and placing by index, and embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cases.harness import EXPORTED, Cases, flags, integers, normal

CASES = Cases()
aten = torch.ops.aten


@CASES.add(lambda: (normal(4, 5, 3), integers(-4, 4, 2, 3), integers(0, 3, 4, 1, 3)))
def taking(x: Tensor, signed: Tensor, index: Tensor) -> object:
    return (
        [x.take(signed), x.take_along_dim(index), x.take_along_dim(index, 1)],
        [x[:1].take_along_dim(index, 2), x.gather(0, index.expand(4, 5, 3))],
        [x.gather(2, index[:2].expand(2, 4, 3)), x.gather(1, index[:, :0])],
    )


@CASES.add(lambda: (normal(4, 5, 3), integers(0, 3, 3, 7, 2), normal(4, 8, 3)))
def scatters(x: Tensor, index: Tensor, source: Tensor) -> object:
    rows = index[0, :, :1, None].expand(7, 5, 3)
    return (
        [x.scatter(1, index, source), x.scatter(1, index, 2.5), x.scatter_add(1, index, source)],
        [x.scatter(1, index, 2, reduce="add"), x.scatter(1, index, source, reduce="multiply")],
        [x.scatter_add(0, rows, source[:, :5].repeat(2, 1, 1)), x.scatter(0, rows, 1.0)],
        [x.scatter(1, index[:, :0], source), (x > 0).scatter_add(1, index, source > 0)],
        x[0, 0, 0].scatter(0, index[0, 0, 0] * 0, source[0, 0, 0]),
    )


def with_nan(*shape: int) -> Tensor:
    return normal(*shape).index_fill(-1, torch.tensor([1]), float("nan"))


@CASES.add(lambda: (normal(3, 5), integers(0, 4, 3, 6), with_nan(3, 6), integers(-9, 9, 3, 6)))
def scatter_reductions(x: Tensor, index: Tensor, source: Tensor, n: Tensor) -> object:
    return tuple(
        [
            x.scatter_reduce(1, index, source, name, include_self=own),
            n.scatter_reduce(1, index, n.flip(1), name, include_self=own),
            x.index_reduce(1, index[0], source, name.replace("sum", "prod"), include_self=own),
        ]
        for name in ("sum", "prod", "mean", "amax", "amin")
        for own in (True, False)
    )


@CASES.add(lambda: (normal(2, 5, 3), torch.tensor([4, 0, 2]), normal(2, 3, 3)))
def placed_slices(x: Tensor, index: Tensor, source: Tensor) -> object:
    return (
        [x.index_copy(1, index, source), x.index_copy(1, index[:1], source[:, :1])],
        [x.index_add(1, index // 3, source), x.index_add(-2, index.int(), source, alpha=-0.5)],
        [x.index_fill(1, index - 3, 7), x.index_fill(2, index[1], source[0, 0, 0])],
        [x.put(-index, source[0, 0]), x.put(index // 3, source[0, 0], accumulate=True)],
    )


@CASES.add(lambda: (normal(4, 5, 3), torch.tensor([[3], [-3]]), torch.tensor([2, 0, -2])))
def assignment_by_index(x: Tensor, rows: Tensor, columns: Tensor) -> object:
    whole, adjacent, apart, last = x.clone(), x.clone(), x.clone(), x.clone()
    whole[columns[:2]] = 1.5
    adjacent[:, rows, columns] = x[:, :2] * 2
    apart[rows, :, columns] = x[0, :, 0]
    last[..., columns[:1]] += x[..., :1]
    return whole, adjacent, apart, last, x.index_put((rows * 0, columns), x[0, :3], accumulate=True)


@CASES.add(lambda: (normal(4, 3, 2), torch.tensor([True, False, True]), flags(4, 3), normal(30)))
def assignment_by_mask(x: Tensor, two: Tensor, mask: Tensor, source: Tensor) -> object:
    filled, spread, dealt = x.clone(), x.clone(), x.clone()
    filled[x > 0] = -1.0
    spread[mask] = source[:2]
    dealt[:, two] = source[:16].view(4, 2, 2)
    added = x.index_put((mask,), source[0], accumulate=True)
    return filled, spread, dealt, added, x.masked_scatter(mask[..., None], source)


@CASES.add(lambda: (integers(0, 2, 3, 4) * normal(3, 4),))
def static_nonzeros(x: Tensor) -> object:
    return [x.nonzero_static(size=2), x.nonzero_static(size=13, fill_value=9)]


@CASES.add(lambda: (normal(4, 5), integers(-4, 4, 3), flags(3, 1)))
def unchecked_indexing(x: Tensor, index: Tensor, mask: Tensor) -> object:
    return (
        [aten._unsafe_index(x, [None, index]), aten._unsafe_index_put(x, [index], x[0], True)],
        aten._index_put_impl_(x.clone(), [index], x[1], True, True),
        aten._unsafe_masked_index(x, mask, [index * 2], 7.0),
        aten._unsafe_masked_index_put_accumulate(x, mask, [index * 2], x[:3]),
    )


@CASES.add(lambda: (torch.tensor([5]), normal(1, 2, 1, 4)))
class KeyCache(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("keys", normal(1, 2, 8, 4))
        self.register_buffer("values", normal(1, 2, 8, 4))

    def forward(self, position: Tensor, new: Tensor) -> object:
        self.keys.index_copy_(2, position, new)
        self.values[:, :, position] = -new
        return self.keys + self.values


@CASES.add(lambda: (normal(6, 3), integers(0, 6, 2, 5), normal(2, 5, 3)))
def embedding_options(table: Tensor, index: Tensor, gradient: Tensor) -> object:
    return (
        F.embedding(index, table, padding_idx=-2, scale_grad_by_freq=True),
        F.embedding(index, table.clone(), max_norm=1.0, norm_type=1.5),
        aten.embedding_dense_backward(gradient, index, 7, -1, False),
        aten.embedding_dense_backward(gradient, index, 6, 2, True),
    )


def bag_inputs() -> tuple[Tensor, ...]:
    return normal(5, 3), torch.tensor([1, 4, 4, 0, 2, 3, 1, 2]), torch.tensor([0, 3, 3, 4, 8])


@CASES.add(bag_inputs)
def embedding_bags(table: Tensor, index: Tensor, offsets: Tensor) -> object:
    weighted = F.embedding_bag(index, table, offsets, mode="sum", per_sample_weights=index / 3)
    return weighted, *(
        [
            F.embedding_bag(index, table, offsets, mode=mode, include_last_offset=True),
            F.embedding_bag(index, table, offsets[:4], mode=mode, padding_idx=0),
            F.embedding_bag(index.view(2, 4), table, mode=mode),
        ]
        for mode in ("sum", "mean", "max")
    )


@CASES.add(bag_inputs, EXPORTED)
def embedding_bag_kernels(table: Tensor, index: Tensor, offsets: Tensor) -> object:
    return (
        aten._embedding_bag(table, index, offsets, False, 1)[0],
        aten._embedding_bag_forward_only(table, index, offsets, False, 2, False, None, False, 4)[0],
    )


@CASES.add(lambda: (normal(2, 6, 3), torch.tensor([[2, 0, 4], [1, 5, 0]])))
def segments(x: Tensor, lengths: Tensor) -> object:
    offsets = lengths.cumsum(1)
    return tuple(
        [
            torch.segment_reduce(x, name, lengths=lengths, axis=1),
            torch.segment_reduce(x[0], name, offsets=offsets[0], initial=0.5),
        ]
        for name in ("sum", "prod", "mean", "max", "min")
    )
