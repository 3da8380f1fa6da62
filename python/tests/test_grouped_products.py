"""`_grouped_mm` in each of its forms, against PyTorch."""

import poptile
import pytest
import torch
import torch.nn.functional as F
from small_models import on_device
from torch import nn
from torch.testing import assert_close

SHAPES = [[(16, 8), (4, 8, 24)], [(4, 24, 8), (8, 16)], [(24, 16), (16, 8)]]


def grouped(x, y, ends=None):
    return F.grouped_mm(x, y, offs=ends)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shapes", SHAPES)
def test_groups_of_any_sizes_share_a_program(shapes, dtype):
    executor, (x, y) = on_device(grouped), (torch.randn(shape, dtype=dtype) for shape in shapes)
    for ends in [8, 8, 16, 16], [0, 16, 16, 16], [0, 0, 8, 16]:
        ends = torch.tensor(ends, dtype=torch.int32)
        assert_close(executor(x, y, ends), grouped(x, y, ends))


def test_two_batches_need_no_offsets():
    x, y = torch.randn(3, 4, 8), torch.randn(3, 8, 12)
    assert_close(on_device(grouped)(x, y), x @ y)


def test_a_row_takes_nothing_from_another_groups_matrix():
    x, y, ends = torch.randn(5, 8), torch.randn(2, 8, 8), torch.tensor([5, 5], dtype=torch.int32)
    y[1] = torch.inf
    assert_close(on_device(grouped)(x, y, ends), x @ y[0])


def test_gradients_are_those_of_each_groups_own_product():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.x, self.y = nn.Parameter(torch.randn(7, 8)), nn.Parameter(torch.randn(3, 8, 4))

        def forward(self, ends):
            return poptile.identity_loss(grouped(self.x, self.y, ends).square(), "sum")

    model = Experts()
    x, y = (it.detach().clone().requires_grad_() for it in (model.x, model.y))
    torch.cat([x[:3] @ y[0], x[3:] @ y[2]]).square().sum().backward()
    executor = poptile.trainingModel(model, None, torch.optim.SGD(model.parameters(), lr=1))
    executor(torch.tensor([3, 3, 7], dtype=torch.int32))
    assert_close((model.x, model.y), (x - x.grad, y - y.grad), rtol=1e-4, atol=1e-4)
