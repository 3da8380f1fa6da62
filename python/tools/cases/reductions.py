"""Totals, running totals, statistics, derivatives and integrals."""

import torch
from torch import Tensor

from cases.harness import EXPORTED, Cases, extremes, flags, integers, normal

CASES = Cases()
INF, NAN = float("inf"), float("nan")


def edges() -> Tensor:
    rows = [[1, NAN, 3, 3], [-INF] * 4, [2, INF, -INF, INF], [NAN] * 4, [-200, 100, 100, 300]]
    return torch.tensor(rows)


@CASES.add(lambda: (edges(), normal(3, 4), integers(-2, 3, 3, 4, dtype=torch.int32)))
def special_totals(e: Tensor, x: Tensor, n: Tensor) -> object:
    return (
        [e.nansum(1), e[0].nansum(dtype=torch.float64), n.nansum(), e.nanmean(1, True)],
        [e.logsumexp(1), n.logsumexp((0, 1), True), torch.special.logsumexp(x, 0)],
        [x[:0].logsumexp(0), e.count_nonzero(), n.count_nonzero(1), n.count_nonzero((0, 1))],
        [x.trace(), n.t().trace(), x.sum_to_size(4), n.sum_to_size(3, 1)],
        [*e.aminmax(dim=1), *n.aminmax()],
    )


@CASES.add(lambda: (edges(), normal(3, 70), integers(-2, 3, 5, 6), flags(9)))
def running_totals(e: Tensor, x: Tensor, n: Tensor, p: Tensor) -> object:
    return (
        [x.cumsum(1), x.cumprod(0), n.cumprod(1), p.cumsum(0), n.cumprod(0, dtype=torch.float32)],
        [*e.cummax(1), *e.cummin(1), *n.cummax(0), *n.cummin(-1), *x[0, 0].cummax(0)],
        [e.logcumsumexp(1), (x * 100).logcumsumexp(1), x[:, :0].logcumsumexp(1)],
    )


@CASES.add(lambda: (normal(3, 4, 5) + 100,))
def spreads_with_means(x: Tensor) -> object:
    return tuple(
        [*f(x, False), *f(x, 1, True, True), *f(x, (0, 2), correction=2), *f(x, None, correction=0)]
        for f in (torch.var_mean, torch.std_mean)
    )


# torch.export cannot follow these, since they look at their operands' values.
@CASES.add(lambda: (normal(3, 6), integers(1, 4, 6), normal(6).abs()), ("model.pt",))
def covariances(x: Tensor, counts: Tensor, weights: Tensor) -> object:
    return (
        [x.cov(), x[0].cov(correction=0), counts.cov(), x.corrcoef(), x[0].corrcoef()],
        [x.cov(fweights=counts), x.cov(aweights=weights), x.cov(fweights=counts, aweights=weights)],
    )


@CASES.add(lambda: (normal(50), extremes()))
def histograms(x: Tensor, e: Tensor) -> object:
    return x.histc(7), x.histc(4, -1, 0.5), e.histc(11, -3, 2.5), (x * 0).histc(3), x[:0].histc(2)


# torch.export cannot find these results' types.
@CASES.add(lambda: (normal(5, 10), torch.tensor([-1, 0, 0.5, 2.5]), extremes()), ("model.pt",))
def histograms_with_edges(x: Tensor, edges: Tensor, e: Tensor) -> object:
    return (
        [*x.histogram(6), *x.histogram(3, range=(-1, 2), weight=x.abs(), density=True)],
        [*e.histogram(edges), *x.histogram(edges, density=True), *x[:0].histogram(2)],
    )


@CASES.add(lambda: (normal(4, 5), normal(5).abs().add(0.5).cumsum(0), integers(-9, 9, 3, 4)))
def derivatives(y: Tensor, x: Tensor, n: Tensor) -> object:
    return (
        [*torch.gradient(y), *torch.gradient(n, spacing=0.5, dim=1, edge_order=2)],
        [*torch.gradient(y[:2], dim=0)],
        [torch.gradient(y, spacing=(x,), dim=1, edge_order=order)[0] for order in (1, 2)],
        n.diff(2, prepend=y[:3]),
    )


@CASES.add(lambda: (normal(4, 5),), EXPORTED)
def derivatives_with_a_step_for_each_axis(y: Tensor) -> object:
    return torch.gradient(y, spacing=[2.0, 3.0], dim=(1, 0))


@CASES.add(lambda: (normal(4, 5), normal(4), integers(-9, 9, 4, 5)))
def integrals(y: Tensor, x: Tensor, n: Tensor) -> object:
    return tuple(
        [f(y), f(n, dx=0.3, dim=0), f(y, x, dim=0), f(y, n), f(y, n[:1]), f(y[:, :1])]
        for f in (torch.trapezoid, torch.trapz, torch.cumulative_trapezoid)
    )
