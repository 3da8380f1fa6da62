"""Views that change strides or dtypes, lists of views, and copies of views."""

import torch
from torch import Tensor

from cases.harness import EXPORTED, UNDECOMPOSED, Cases, flags, integers, normal

CASES = Cases()
aten = torch.ops.aten


@CASES.add(lambda: (normal(3, 4, 5), normal(120), normal()))
def diagonals_and_windows(x: Tensor, v: Tensor, s: Tensor) -> object:
    return (
        [x.diagonal(), x.diagonal(2, 1, 2), x.diagonal(-1, 2, 0), x.diagonal(9), x.mT.diagonal(1)],
        [torch.linalg.diagonal(x, offset=-1), x.diagonal_scatter(x[:2, :, 0].T, -1, 0, 2)],
        [x.unfold(1, 2, 1), x.unfold(2, 2, 3), x.unfold(0, 3, 7), x.unfold(-1, 3, 2)],
        [x.unfold(1, 2, 2).unfold(2, 3, 1), x.unfold(1, 0, 2), s.unfold(0, 1, 1)],
        # Many windows that overlap much, and few.
        [v.unfold(0, 50, 1), v.unfold(0, 118, 1), v.unfold(0, 7, 5)],
    )


@CASES.add(lambda: (normal(4, 6),))
def addressed_memory(x: Tensor) -> object:
    y = x + 1
    return (
        [y.as_strided((2, 3), (1, 2)), y.as_strided((3, 2, 2), (0, 7, 3), 5)],
        [y[2].as_strided((2, 2), (6, 1)), y[2, 3:].as_strided((5,), (4,), 1)],
        [y.t().as_strided((3, 3), (1, 1), 2), y.t().clone().as_strided((2, 5), (7, 1))],
        [y.as_strided((), (), 23), y.as_strided((0, 2), (9, 9))],
        torch.as_strided_copy(y[1:], (2, 2), (1, 12)),
        y.as_strided_scatter(x[:2, :3], (2, 3), (1, 7), 4),
    )


@CASES.add(lambda: (normal(4, 6), normal(3)), UNDECOMPOSED)
def writes_through_strided_views(x: Tensor, v: Tensor) -> object:
    y, z, image = x.clone(), x.t().clone(), x.view(1, 2, 3, 4)
    overlapping = y[1].as_strided((3, 3), (1, 1))
    y.diagonal(1).mul_(10)
    y.t().diagonal(-3).copy_(v)
    y.unfold(1, 2, 3)[1:, :, 1].neg_()
    y[1:].as_strided((2, 2), (1, 8)).add_(100)
    z.as_strided((3,), (5,), 2).copy_(v)
    last = image.contiguous(memory_format=torch.channels_last)
    last.as_strided((4,), (1,)).zero_()
    last.contiguous(memory_format=torch.channels_last)[0, 1].add_(1)
    x.diagonal().add_(1)
    return y, z, overlapping, last


@CASES.add(lambda: (normal(3, 3), normal(2, 3, 2)))
def writes_through_einsum(x: Tensor, t: Tensor) -> object:
    y, z = x.clone(), t.clone()
    turned, trace = torch.einsum("ji", y), torch.einsum("ii", y)
    # `torch.jit.trace` drops a write through `einsum` unless its result is used.
    written = [
        torch.einsum("ii->i", y).add_(1),
        torch.einsum("ii->i", y.t()[1:, :2]).mul_(3),
        torch.einsum("i...i->...i", z)[1].neg_(),
        torch.einsum("...", z)[0].add_(10),
    ]
    copies = [torch.einsum("...j->j", y).neg_(), torch.einsum("ij->i", y[:, :1]).neg_()]
    return y, z, turned, trace, written, copies


@CASES.add(lambda: (normal(4, 6), normal(6)))
def writes_through_lists_of_views(x: Tensor, v: Tensor) -> object:
    y, w = x.clone(), v.clone()
    y.tensor_split(4, 1)[1].mul_(2)
    y.hsplit([1, 5])[2].zero_()
    torch.atleast_3d(w, y)[1][2].neg_()
    torch.broadcast_tensors(w, y)[1][3].add_(w)
    y.ravel()[::5].add_(1)
    y[:, 0].ravel().add_(1000)
    y.swapaxes(0, 1).diagonal().sub_(3)
    return y, w


@CASES.add(lambda: (normal(2, 4), integers(-99, 99, 3, 8, dtype=torch.int8), flags(4)), EXPORTED)
def views_as_other_dtypes(x: Tensor, n: Tensor, p: Tensor) -> object:
    y = x.clone()
    y.view(torch.int32).bitwise_and_(0x7FFFFFFF)
    y[1].view(torch.uint8)[::4].zero_()
    return (
        [y, x.view(torch.int32), x.view(torch.int16), x.view(torch.int64), x.view(torch.uint8)],
        [n.view(torch.int64), n.view(torch.int16), n.view(torch.uint8), p.view(torch.int32)],
        [x.double().view(torch.int8), x.view(torch.int64).view(torch.float32)],
    )


@CASES.add(lambda: (normal(2, 4, 6), normal(4), normal()))
def lists_of_views(x: Tensor, v: Tensor, s: Tensor) -> object:
    return (
        [x.tensor_split(4, 2), x.tensor_split([3, 1, -1], 1), x.hsplit(2), v.hsplit([1])],
        [x.vsplit(2), x.vsplit([1]), x.dsplit(3), x.dsplit([2, 9]), x.unsafe_chunk(2, 1)],
        [x.unsafe_split(4, 2), x.unsafe_split_with_sizes([1, 3], 1), aten.split.sizes(v, [3, 1])],
        [torch.atleast_1d(s, v), torch.atleast_2d(s, v), torch.atleast_3d(s, v, x[0], x)],
        [torch.broadcast_tensors(x, v[:, None], s), torch.meshgrid(v, s, x[0, 0], indexing="ij")],
        torch.meshgrid(v, x[0, 0], v[:2], indexing="xy"),
    )


@CASES.add(lambda: (normal(2, 3, 4), normal(3, 4), normal()))
def other_names_for_views(x: Tensor, m: Tensor, s: Tensor) -> object:
    return (
        [x.swapaxes(0, 2), x.swapdims(-1, 1), x.moveaxis(0, 2), x.adjoint(), x.mH, m.H, +m],
        [torch.atleast_1d(s), torch.atleast_2d(m[0]), torch.atleast_3d(m), m.t().ravel()],
        [aten._unsafe_view(x * 2, [6, 4]), aten._reshape_alias(m, [2, 6], [6, 1])],
    )


@CASES.add(lambda: (normal(3, 4),))
def copies_of_views(x: Tensor) -> object:
    y = x + 1
    copies = [
        *(torch.t_copy(y), torch.view_copy(y, (2, 6)), torch.diagonal_copy(y)),
        y.narrow_copy(1, 1, 2),
        *(torch.expand_copy(y, (2, 3, 4)), torch.unfold_copy(y, 1, 2, 1), torch.alias_copy(y)),
        *torch.ops.aten.unbind_copy(y),
    ]
    return y, [copy.mul_(2) for copy in copies]
