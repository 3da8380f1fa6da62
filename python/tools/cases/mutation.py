"""In-place ops, writes through views, and state that outlives a call."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cases.harness import UNDECOMPOSED, Cases, flags, integers, normal

CASES = Cases()


@CASES.add(lambda: (normal(2, 3), normal(3, dtype=torch.float64), flags(2, 3), integers(1, 9, 3)))
def in_place_ops(x: Tensor, wide: Tensor, p: Tensor, n: Tensor) -> object:
    y, before, q, m = x.clone(), x * 1, p.clone(), n.clone()
    y.add_(wide).mul_(2).sub_(n, alpha=2).div_(3).clamp_(min=-4).masked_fill_(p, 1).tanh_()
    F.hardswish(F.leaky_relu(y, 0.2, inplace=True), inplace=True)
    q &= x > 0
    q |= x > 1
    m //= 2
    m ^= n
    return y, before, q, m, x.clone().lt_(0), x.clone().triu_(), x.clone().copy_(n)


@CASES.add(lambda: (normal(4, 6), normal(6)))
def writes_through_views(x: Tensor, v: Tensor) -> object:
    y = x.clone()
    row, snapshot = y[1], y[1].clone()
    y[0] = 2
    y[:, 1::2] += v[:3]
    y.t()[2].mul_(-1)
    y.view(2, 2, 6).permute(2, 0, 1)[1:3, 1].zero_()
    y.unsqueeze(0).expand(1, 4, 6)[0, 3] = v
    y.narrow(1, 4, 2).fill_(v[0])
    y.detach().flatten()[7:8].neg_()
    y[2:2] = 5
    y[2:2, 1:].add_(1)
    return y, row, snapshot


@CASES.add(lambda: (normal(4, 6),))
def writes_to_pieces(x: Tensor) -> object:
    y = x + 1
    left, right = y.chunk(2, 1)
    rows = y.unbind()
    left.mul_(right)
    rows[2].add_(10)
    y.split([1, 3])[0].exp_()
    return y, left, right, rows


@CASES.add(lambda: (normal(3, 4),))
def alias_or_copy(x: Tensor) -> object:
    bases = [x * (index + 1) for index in range(12)]
    results = [
        bases[0].reshape(2, 6),
        bases[1].t().reshape(12),
        bases[2].t().reshape(2, 2, 3),
        bases[3][:, ::2].flatten(),
        bases[4][:, :2].flatten(),
        bases[5].contiguous(),
        bases[6].t().contiguous(),
        bases[7].to(torch.float32),
        bases[8].to(torch.float64),
        bases[9].to(torch.float32, copy=True),
        bases[10].type_as(x),
        bases[11][:1].t().contiguous(),
    ]
    for result in results:
        result.add_(100)
    return bases, results


# Decomposing turns this dropout into a copy, against eager PyTorch.
@CASES.add(lambda: (normal(3),), UNDECOMPOSED)
def dropout_aliases(x: Tensor) -> object:
    y = x + 1
    F.dropout(y, 0.5, training=False).mul_(2)
    return y


@CASES.add(lambda: (normal(3, 4),))
def unknown_strides_that_do_not_show(x: Tensor) -> object:
    return (x.t() * 2).reshape(-1).relu_()


@CASES.add(lambda: (normal(3, 3),))
def shape_changed_in_place(x: Tensor) -> object:
    y = x.clone()
    row = y[0]
    y.t_().unsqueeze_(0)
    y[0, 1] += 1
    return y, row


@CASES.add(lambda: (normal(2, 3), integers(0, 9, 2, 3), normal(2, 3)), UNDECOMPOSED)
def results_written_to_out(x: Tensor, n: Tensor, given: Tensor) -> object:
    y, wide = x.clone(), torch.zeros(3, dtype=torch.float64)
    values, indices = torch.zeros(2), torch.zeros(2, dtype=torch.int64)
    torch.add(x[0], n[1], alpha=2, out=y[1]).neg_()
    torch.sum(n, 0, out=wide)
    torch.max(x, 1, out=(values, indices))
    torch.clamp(y, min=x, out=given)
    return y, wide, values, indices


@CASES.add(lambda: (normal(2, 3),), ("model.pt2",))
def resized(x: Tensor) -> object:
    y, grown, like, out = x.clone(), x.new_empty(0), x.new_empty(0), x.new_empty(0)
    row = y[0]
    y.resize_(2, 2).add_(1)
    torch.mul(x, 2, out=out)
    return y, row, grown.resize_(4).fill_(2), like.resize_as_(x).copy_(x), out


@CASES.add(lambda: (normal(2, 3), normal(2, 3), normal(3)))
def inputs_changed(x: Tensor, y: Tensor, untouched: Tensor) -> object:
    old = x.clone()
    x.copy_(y)
    y.copy_(old)
    x[0] += untouched
    return x.sum(0), y[1], old


@CASES.add(lambda: (normal(2, 3),))
class BuffersChanged(nn.Module):
    calls: Tensor
    cache: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("calls", torch.tensor(3))
        self.register_buffer("cache", normal(4, 3), persistent=False)

    def forward(self, x: Tensor) -> object:
        before = self.cache * self.calls
        self.calls += 1
        self.cache[1:3] = x
        return before, self.cache.mean(0) * self.calls
