"""Calls that reach the compiler in another form than the one that `forward` wrote."""

import poptile
import pytest
import torch
import torch.nn.functional as F
from capturing import check, plain, refusal
from torch import nn
from torch.nn.utils import parametrizations


@pytest.mark.parametrize(
    "parametrize", [parametrizations.weight_norm, parametrizations.spectral_norm]
)
def test_a_parametrization(parametrize):
    check(parametrize(nn.Conv1d(3, 4, 2)), torch.randn(2, 3, 5))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.add(x, 1, out=torch.empty_like(x)),
        lambda x: torch.mul(x, x, out=x) + x,
        lambda x: (torch.neg(x[0], out=x[1]), x + 1),
        lambda x: torch.cat([x, x], out=x.new_empty(0)) + 1,
        lambda x: torch.max(x, 0, out=(torch.empty(3), torch.empty(3, dtype=torch.long))),
    ],
)
def test_an_out_argument(function):
    check(function, torch.randn(2, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: F.one_hot(i, 5),
        lambda x, i: x.narrow(0, i[0], 2),
        lambda x, i: x.repeat_interleave(i, 0, output_size=4),
        lambda x, i: x.index_fill_(0, i, x[0, 0] * 2),
        lambda x, i: x.masked_fill(x > 0, i[0]),
        lambda x, i: x.tensor_split(torch.tensor([1, 3])),
    ],
)
def test_an_op_in_which_pytorch_reads_values(function):
    x = torch.randn(4, 2)
    check(function, (x, torch.tensor([1, 0, 3, 0])), (x, torch.tensor([2, 1, 0, 1])))


def test_a_complex_number():
    check(lambda x: (x * (1 + 2j) - 0.5j, x.double() + 0.1j), torch.randn(3))


def test_results_that_are_masked_out():
    def weight_gradient(gradient, x, weight):
        settings = [2], [1], [0], [1], False, [0], 1, [False, True, False]
        return torch.ops.aten.convolution_backward(gradient, x, weight, *settings)[1]

    check(weight_gradient, (torch.randn(1, 2, 3), torch.randn(1, 3, 4), torch.randn(2, 3, 2)))


@pytest.mark.filterwarnings("ignore:torch.chain_matmul is deprecated")
def test_arguments_that_pytorch_hides_from_a_mode_count():
    def forward(x, y):
        product = torch.empty(3, 3)
        torch.chain_matmul(x, y, out=product)
        return torch.nn.functional.l1_loss(x, y, weight=y.abs()), product

    check(forward, (torch.randn(3, 3), torch.randn(3, 3)))


@pytest.mark.parametrize("x", [torch.tensor(True), torch.tensor([200, 100, 7], dtype=torch.uint8)])
def test_a_running_total_in_place_keeps_its_dtype(x):
    check(lambda x: x.cumsum_(0), x)


@pytest.mark.parametrize("view", [lambda x: x.view(3, 4), lambda x: x.view_as(torch.ones(12))])
def test_a_view_that_needs_the_strides_of_an_input(view):
    check(lambda x: view((x + 1).t()) * 2, torch.randn(6, 2).t())


def test_a_write_through_such_a_view_is_refused():
    def forward(x):
        x.t().view(12).add_(1)
        return x * 2

    assert "strides that cannot be known" in refusal(forward, torch.randn(6, 2).t())


@pytest.mark.parametrize("clamp", [torch.clamp, F.hardtanh])
def test_a_bound_beyond_the_range_of_integers_cuts_nothing_off(clamp):
    model = plain(lambda x: (clamp(x, -1, 9), clamp(x, 3, 300)))
    results = poptile.inferenceModel(model)(torch.tensor([0, 5, 255], dtype=torch.uint8))
    assert [each.tolist() for each in results] == [[0, 5, 9], [3, 5, 255]]
