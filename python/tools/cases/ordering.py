"""Sorting, ranks and searching."""

import torch
from torch import Tensor

from cases.harness import UNDECOMPOSED, Cases, extremes, flags, integers, normal

CASES = Cases()


def unsorted() -> tuple[Tensor, ...]:
    """Ties, both zeros, NaN of both signs, and integers that differ in either half."""
    special = torch.cat([extremes(), -extremes()])
    wide = integers(-2, 3, 40) * 2**31 + integers(-2, 3, 40)
    limits = torch.tensor([2**63 - 1, -(2**63)])
    close = torch.cat([special.double(), 1 + normal(9, dtype=torch.float64) * 1e-12])
    narrow = integers(-128, 128, 3, 20, dtype=torch.int8)
    return special, special.half(), close, torch.cat([wide, limits]), narrow, flags(9)


@CASES.add(unsorted)
def stable_sorts(*tensors: Tensor) -> object:
    return tuple([*x.sort(stable=True, descending=d)] for x in tensors for d in (False, True))


@CASES.add(lambda: (normal(4, 7, 3),))
def orders(x: Tensor) -> object:
    return (
        [*x.sort(1), *x.sort(0, True), *x[0, 0, 0].sort(), *x[:0].sort(), x.msort()],
        [x.argsort(1, True), x.argsort(stable=True), *x.kthvalue(3, 1), *x.kthvalue(1, 0, True)],
        [*x.topk(2), *x.topk(7, 1, False), *x.topk(0, 0), *x[0, 0, 0].topk(1)],
    )


def gaps() -> Tensor:
    x = normal(4, 6)
    x[1, 2] = x[2, 1] = x[2, 3] = x[3] = float("nan")
    return x


@CASES.add(lambda: (gaps(), integers(0, 4, 5, 8)))
def middles(x: Tensor, n: Tensor) -> object:
    return (
        [x.median(), x.nanmedian(), n.median(), x[:0].median(), *n.median(0, True)],
        [*x.median(1), x.nanmedian(1)[0], *x[:3].nanmedian(1), *n.mode(), *n.mode(0, True)],
    )


@CASES.add(lambda: (gaps(), torch.tensor([0, 0.3, 0.5, 1])))
def quantiles(x: Tensor, q: Tensor) -> object:
    ways = ("linear", "lower", "higher", "nearest", "midpoint")
    return tuple(
        [f(x, 0.4), f(x, q[1], 0, True), *(f(x, q, 1, interpolation=way) for way in ways)]
        for f in (torch.quantile, torch.nanquantile)
    )


@CASES.add(lambda: (integers(-4, 5, 3, 20), integers(-5, 6, 3, 4), extremes()))
def searches(n: Tensor, wanted: Tensor, e: Tensor) -> object:
    rows, order = n.sort(stable=True)
    return (
        [torch.searchsorted(rows, wanted), torch.searchsorted(rows, wanted, right=True)],
        [torch.searchsorted(n, wanted, side="right", sorter=order, out_int32=True)],
        [torch.searchsorted(rows[0], 1), torch.searchsorted(rows[0, :0], wanted)],
        [torch.bucketize(e, rows[0]), torch.bucketize(e, e.sort().values, right=True)],
        [torch.isin(wanted, n[0]), torch.isin(n, wanted[0], invert=True)],
        [torch.isin(n, 2), torch.isin(2, n)],
    )


# PyTorch's decomposition bisects the sorted candidates, NaN and all, and so misses some.
@CASES.add(lambda: (extremes(),), UNDECOMPOSED)
def membership_among_nan(e: Tensor) -> object:
    return torch.isin(e, torch.cat([e[2:], e[-1:].expand(20)])), torch.isin(e, e[1:])
