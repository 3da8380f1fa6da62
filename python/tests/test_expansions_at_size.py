"""Ops whose expansion depends on their sizes, at sizes that reach each form."""

from functools import partial
from math import inf, nan

import poptile
import pytest
import torch
from capturing import check
from half_runs import assert_same, options, run
from torch import nn
from torch.nn import functional

fine = pytest.mark.parametrize("fine", [False, True])


def with_ties(shape, dtype):
    x = torch.randint(0, 40, shape).to(dtype)
    if dtype.is_floating_point:
        x[x == 0], x[x == 1], x[(x == 2) & (torch.rand(shape) < 0.01)] = -inf, -0.0, nan
    return x


@fine
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.uint8])
@pytest.mark.parametrize(
    ("shape", "axis", "count"),
    [((1, 50257), 1, 50), ((1009, 3), 0, 7), ((700, 64), 1, 2), ((2, 97), 1, 1)],
)
def test_topk_gives_the_start_of_a_stable_sort(shape, axis, count, dtype, largest, fine):
    x = with_ties(shape, dtype)
    expected = [y.narrow(axis, 0, count) for y in x.sort(dim=axis, descending=largest, stable=True)]
    assert_same(list(run(lambda x: x.topk(count, axis, largest), x, fine=fine)), expected)


def test_topk_of_distinct_numbers_and_of_the_least_ones():
    x = torch.stack([torch.randn(128256), torch.full((128256,), -inf)])
    x[1, -3:] = 0
    expected = [y[:, :50] for y in x.sort(descending=True, stable=True)]
    assert_same(list(run(lambda x: x.topk(50), x)), expected)


def test_a_long_row_is_sorted_and_summed_in_many_pieces():
    x = torch.randint(-1000, 1000, (128256,)).float()
    got = run(lambda x: (*x.sort(stable=True), x.cumsum(0)), x)
    assert_same(list(got), [*x.sort(stable=True), x.cumsum(0)])


class Differentiated(nn.Module):
    def __init__(self, function, tensors):
        super().__init__()
        self.function, self.tensors = function, nn.ParameterList(tensors)

    def forward(self, dy):
        y = self.function(*self.tensors)
        return y, poptile.identity_loss(y * dy, "sum")


def check_gradients(function, *tensors, **settings):
    """The numbers are small integers, so every order of adding them is exact."""
    leaves = [x.double().requires_grad_() for x in tensors]
    y = function(*leaves)
    dy = torch.randint(-2, 3, y.shape).to(tensors[0].dtype)
    expected = [y.detach(), *torch.autograd.grad(y, leaves, dy.double())]
    model, chosen = Differentiated(function, tensors), options(**settings)
    for at in range(len(tensors)):
        chosen.anchorTensor(f"{at}", f"Gradient___tensors.{at}")
    trained = poptile.trainingModel(model, chosen, torch.optim.SGD(model.parameters(), 0))
    got = [trained(dy)[0], *(trained.getAnchoredTensor(f"{at}") for at in range(len(tensors)))]
    assert_same(got, [x.to(dy.dtype) for x in expected])


@fine
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("shape", "pool"),
    [
        ((2, 3, 12, 13), partial(functional.max_pool2d, kernel_size=2)),
        ((2, 3, 12, 13), nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
        ((2, 3, 12, 13), nn.MaxPool2d((2, 5), (3, 2), (1, 2), (3, 1))),
        ((2, 3, 12, 13), nn.MaxPool2d(9, 1, 4)),
        ((1, 2, 5, 6, 7), nn.MaxPool3d(3, 2, 1)),
        ((2, 2, 100), nn.MaxPool1d(40, 1, 20)),
        ((1, 2, 3000), nn.MaxPool1d(1500)),
        ((2, 3, 12, 12), nn.AdaptiveMaxPool2d((1, 3))),
    ],
)
def test_a_max_pools_gradient_goes_to_pytorchs_element(shape, pool, dtype, fine):
    x = torch.randint(0, 4, shape).to(dtype)
    x[x == 0] = -inf
    x[0, 0] = -inf
    x[0, 1][torch.rand(shape[2:]) < 0.2] = nan
    check_gradients(pool, x, fine=fine)


@fine
@pytest.mark.parametrize(
    ("x", "w", "convolve"),
    [
        ((3, 1, 15, 40), (30, 1, 5, 40), functional.conv2d),
        ((2, 2, 40), (120, 1, 30), partial(functional.conv1d, stride=2, padding=3, groups=2)),
        ((2, 40, 1, 1), (40, 6, 4, 4), functional.conv_transpose2d),
        ((2, 6, 12, 11), (6, 1, 3, 3), partial(functional.conv2d, stride=2, padding=1, groups=6)),
        ((2, 6, 14), (4, 3, 3), partial(functional.conv1d, stride=3, dilation=2, groups=2)),
        ((2, 4, 5, 5), (4, 1, 3, 3), partial(functional.conv_transpose2d, stride=2, groups=4)),
    ],
)
def test_convolutions_with_wide_windows_or_small_groups(x, w, convolve, fine):
    check_gradients(convolve, *(torch.randint(-2, 3, s).float() for s in (x, w)), fine=fine)


def test_depthwise_filters_get_their_gradient_from_f32_sums():
    # A running sum in f16 would stop growing at 2,048.
    w = nn.Parameter(torch.ones(2, 1, 3, 3).half())
    x = torch.ones(1, 2, 66, 66).half()
    model = Differentiated(lambda w: functional.conv2d(x, w, groups=2), [w])
    chosen = options(partials=torch.float16).anchorTensor("w", "Gradient___tensors.0")
    trained = poptile.trainingModel(model, chosen, torch.optim.SGD([w], 0))
    trained(torch.tensor([1.0, 0.0]).half().reshape(2, 1, 1) / 16)
    assert trained.getAnchoredTensor("w")[0].eq(64 * 64 / 16).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("exponent", [0.5, -0.5, 4, 5, 6, 7, 8.0])
def test_powers_by_products_and_roots(exponent, dtype):
    x = torch.cat([torch.linspace(-3, 3, 999), torch.tensor([0.0, -0.0, inf, -inf, nan])]).to(dtype)
    torch.testing.assert_close(run(lambda x: x**exponent, x), x**exponent, equal_nan=True)


@pytest.mark.parametrize("way", ["nearest", "higher", "lower"])
def test_a_quantile_just_beside_a_rank(way):
    fractions = torch.arange(11) / 10
    check(lambda x, q: x.quantile(q, interpolation=way), (torch.arange(6.0), fractions))
