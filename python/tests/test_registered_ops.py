"""Ops that the user defines: `torch.library` ops, aten ops without a rule, and `custom_op`."""

import copy

import numpy as np
import poptile
import pytest
import torch
from poptile._capture import registered_ops
from small_models import on_device
from torch import nn
from torch.testing import assert_close

X = torch.linspace(-2, 2, 6)


@pytest.fixture(autouse=True)
def nothing_registered(monkeypatch):
    monkeypatch.setattr(registered_ops, "_definitions", {})


def in_numpy(x: torch.Tensor, by: float) -> torch.Tensor:
    return torch.from_numpy(np.sinh(x.detach().numpy()) * np.float32(by))


sinh = torch.library.custom_op("registered::sinh", in_numpy, mutates_args=())
sinh.register_fake(lambda x, by: torch.empty_like(x))
with_formula = torch.library.custom_op("registered::with_formula", in_numpy, mutates_args=())
with_formula.register_fake(lambda x, by: torch.empty_like(x))
with_formula.register_autograd(lambda ctx, gradient: (7 * gradient, None))


def expansion(x, by):
    return (x.exp() - (-x).exp()) * (by / 2)


class Through(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.weight, self.op = nn.Parameter(X.clone()), op

    def forward(self, x):
        return poptile.identity_loss(self.op(self.weight) * x, "sum")


def gradient_on_device(op):
    model = Through(op)
    poptile.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))(X + 1)
    return X - model.weight.detach()


def test_a_library_op_is_refused_until_it_is_registered():
    with pytest.raises(poptile.Error, match=r"registered\.sinh"):
        on_device(lambda x: sinh(x, 3.0))(X)
    poptile.registerOp("registered::sinh", expansion)
    assert_close(on_device(lambda x: sinh(x, 3.0))(X), sinh(X, 3.0))
    assert_close(gradient_on_device(lambda w: sinh(w, 3.0)), 3 * X.cosh() * (X + 1))


@pytest.mark.parametrize("op", [sinh, with_formula])
def test_a_registered_gradient_replaces_any_other(op):
    poptile.registerOp(op._qualname, expansion, lambda gradient, x, by: gradient * by)
    assert_close(gradient_on_device(lambda w: op(w, 3.0)), 3 * (X + 1))


def test_a_library_op_keeps_its_own_formula():
    poptile.registerOp("registered::with_formula", expansion)
    assert_close(on_device(lambda x: with_formula(x, 3.0))(X), sinh(X, 3.0))
    assert_close(gradient_on_device(lambda w: with_formula(w, 3.0)), 7 * (X + 1))


def test_an_aten_op_without_a_rule():
    def inverse(a):
        adjugate = torch.stack([a[1, 1], -a[0, 1], -a[1, 0], a[0, 0]]).view(2, 2)
        return adjugate / (a[0, 0] * a[1, 1] - a[0, 1] * a[1, 0])

    poptile.registerOp("aten::pinverse", inverse)
    matrix = torch.tensor([[2.0, 1.0], [0.5, 3.0]])
    assert_close(on_device(lambda a: torch.pinverse(a))(matrix), torch.pinverse(matrix))


def test_custom_op_trains_as_on_the_cpu():
    def gradient(incoming, x, y, by):
        return incoming[0] * by + incoming[1], None

    poptile.registerOp("com.example::Pair", lambda x, y, by: [x.round() * by, x * y], gradient)

    def op(w):
        first, second = poptile.custom_op([w, w * 2], "Pair", "com.example", 1, [w, w], {"by": 4})
        return first + second

    on_cpu = copy.deepcopy(Through(op))
    on_cpu(X + 1).backward()
    assert_close(on_cpu.weight.grad, 5 * (X + 1))
    assert_close(gradient_on_device(op), on_cpu.weight.grad)


def test_a_result_has_memory_of_its_own():
    poptile.registerOp("registered::sinh", lambda x, by: x)
    assert_close(on_device(lambda x: sinh(x, 1.0).mul_(2) + x)(X.clone()), 3 * X)


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (("aten::add", torch.add), "has aten::add already"),
        (("sinh", expansion), "NAMESPACE::NAME"),
        (("registered::sinh", 3), "must be functions"),
        (("registered::sinh", lambda x, by: x.sum()), "but should give"),
        (("registered::sinh", lambda x, by: sinh(x, by)), "uses registered::sinh itself"),
        (("registered::sinh", expansion, lambda *_: ()), "0 values for 1 tensors"),
    ],
)
def test_a_wrong_definition_is_refused(definition, message):
    with pytest.raises(poptile.Error, match=message):
        poptile.registerOp(*definition)
        gradient_on_device(lambda w: sinh(w, 3.0))
