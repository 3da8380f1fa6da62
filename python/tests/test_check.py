"""`executor.check` finds the op where a model leaves its result in f64."""

import copy
import math

import poptile
import pytest
import torch
from half_runs import compiled, half
from torch import nn


def test_a_sound_model_passes_and_is_held_to_the_expected_outputs():
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), nn.GELU(), nn.Softmax(1)).eval()
    x, executor = torch.randn(2, 3, 16), poptile.inferenceModel(model)
    found = executor.check(x, expect=model(x))
    assert found and found.first_jump is None
    assert [op["scope"] for op in found.ops] == ["0", "1", "2", "3"]
    exact = copy.deepcopy(model).double()(x.double())
    error = (executor(x) - exact).abs().max() / exact.max()
    assert found.outputs[0]["error"] == pytest.approx(error.item(), rel=1e-3)
    assert not executor.check(x, expect=exact * 1.01)
    assert executor.check(x, expect=exact * 1.01, tolerance=0.02)
    with pytest.raises(poptile.Error, match=r"f64\[8,14\] is expected"):
        executor.check(x, expect=exact[0])


@pytest.mark.parametrize(
    ("function", "x", "op", "overflows", "underflows"),
    [
        (lambda x: (x * x).sqrt(), half(2, 300, 400), "Mul", 2, 0),
        (lambda x: (x * x).sqrt(), half(1e-4, 1.5e-4), "Mul", 0, 2),
        (lambda x: (x.exp() - x.cos()).tanh(), half(1e-4, 3e-4), "Sub", 0, 0),
    ],
    ids=["overflow", "underflow", "cancellation"],
)
def test_a_planted_fault_is_named(function, x, op, overflows, underflows):
    found = compiled(function).check(x)
    jump = found.first_jump
    assert not found
    assert (jump["op"], jump["overflows"], jump["underflows"]) == (op, overflows, underflows)
    assert "test_check.py:" in jump["source"] and f"first in {op}" in str(found)


def test_an_infinite_error_stays_so():
    assert compiled(torch.exp).check(torch.tensor([100.0])).first_jump["error"] == math.inf


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.functional.dropout(x, 0.3) + torch.randn_like(x) * torch.rand_like(x),
        lambda x: nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
        lambda x: x.view(torch.int16).bitwise_and(0x7FFF).view(torch.float16),
        lambda x: x.masked_fill(x < -1, -math.inf).softmax(-1).sort().values,
        lambda x: (torch.complex(x.float(), x.float()) * torch.tensor(1j)).abs(),
        lambda x: poptile.cond(x.sum() > 0, torch.sin, [x], torch.cos, [x]),
        lambda x: poptile.for_loop(3, lambda h: h + torch.rand_like(h), [x]),
    ],
    ids=["draws", "attention", "bits", "mask", "complex", "branch", "loop"],
)
def test_both_sides_compute_the_same(function):
    found = compiled(function).check(torch.randn(2, 4, 16).half(), tolerance=4e-3)
    assert found and found.ops and found.first_jump is None, found


def test_it_starts_from_the_devices_buffers_and_leaves_them():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(1))

        def forward(self, x):
            return self.total.add_(x).clone()

    executor, one = poptile.inferenceModel(Counter()), torch.ones(1)
    executor(one)
    assert executor.check(one, expect=2 * one, tolerance=0)
    assert executor(one) == 2


def test_what_cannot_be_checked_is_refused():
    model, x = nn.Linear(2, 1), torch.ones(2, 2)
    with pytest.raises(poptile.Error, match="one device iteration"):
        poptile.inferenceModel(model, poptile.Options().deviceIterations(2)).check(x)
    with pytest.raises(poptile.Error, match="within a branch"):
        compiled(lambda x: poptile.cond(x.sum() > 0, torch.rand_like, [x], torch.cos, [x])).check(x)


def test_buckets_that_land_on_whole_numbers_are_no_fault():
    def bucketed(x):
        distance = torch.arange(len(x)).float()
        bucket = (torch.log(distance / 8) / math.log(16) * 8).long()
        return x * torch.where(distance < 8, 0, bucket)

    x = torch.ones(70)
    found = compiled(bucketed).check(x, expect=bucketed(x))
    assert found and found.first_jump is None


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: (x + 1e8 - 1e8).long(), torch.arange(70.0)),
        (lambda x: x + torch.arange(3000, 3070).half().long(), torch.arange(70)),
    ],
    ids=["from data", "in f16"],
)
def test_other_integers_that_rounding_changes_are_a_fault(function, x):
    assert not compiled(function).check(x)
