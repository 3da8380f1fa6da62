"""Sums of products with a factor of 0, and a NaN in what it multiplies."""

import pytest
import torch
from capturing import check
from gradient_checks import check_training

# The shapes of the three operands. PyTorch multiplies small batches by another kernel.
SHAPES = {
    "addmm": [(2, 3), (2, 4), (4, 3)],
    "addmv": [(2,), (2, 4), (4,)],
    "addbmm": [(2, 3), (2, 2, 4), (2, 4, 3)],
    "addr": [(2, 3), (2,), (3,)],
    "baddbmm": [(2, 8, 5), (2, 8, 10), (2, 10, 5)],
    "baddbmm, small": [(2, 7, 3), (2, 7, 19), (2, 19, 3)],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", SHAPES)
def test_a_nan_counts_where_it_does_eagerly(name, dtype):
    def sums(*operands):
        op = getattr(torch, name.split(",")[0])
        return [op(*operands, alpha=alpha, beta=beta) for alpha, beta in [(0, 2), (2, 0), (0, 0)]]

    calls = []
    for spoiled, value in [(0, torch.nan), (1, torch.nan), (2, torch.inf)]:
        operands = [torch.randn(shape, dtype=dtype) for shape in SHAPES[name]]
        operands[spoiled].view(-1)[0] = value
        calls.append(tuple(operands))
    check(sums, *calls)


@pytest.mark.parametrize("factors", [{"alpha": 0}, {"beta": 0}])
def test_what_is_left_out_gets_a_gradient_of_zeros(factors):
    check_training(lambda m, x: torch.addmm(m.a.bias, x, m.b.weight, **factors))
    check_training(lambda m, x: torch.addr(m.a.bias, x[:, 0], m.b.bias, **factors))
