"""Ops without a rule that are recorded through PyTorch's decompositions."""

import pytest
import torch
from capturing import Call, check, line_of, plain, refusal
from poptile._capture import decomposition
from torch._decomp import decomposition_table

# An op that is in PyTorch's table, and is no composite.
TABLED = torch.ops.aten.hardsigmoid_backward.default


@pytest.fixture
def define(monkeypatch):
    """Lists that op, with its own decomposition or with another."""

    def define(function=decomposition_table[TABLED]):
        monkeypatch.setattr(decomposition, "OPS", {"aten.hardsigmoid_backward"})
        monkeypatch.setitem(decomposition_table, TABLED, function)

    return define


def test_the_parts_keep_the_scope_and_line(define):
    def slope(x):
        return TABLED(x, x) * TABLED(x + 1, x)

    define()
    model = check(Call(lambda self, x: self.inner(x), inner=plain(slope)), torch.randn(5, 4))
    assert "aten.where" in model.stage("aten")
    places = {(op["scope"], op["source"]) for op in model.report()["ops"]}
    assert ("inner", line_of(slope, 1)) in places


def test_only_a_listed_op_is_decomposed(define):
    x = torch.linspace(-4, 4, 9)
    assert "not supported" in refusal(TABLED, x, x)
    define()
    check(TABLED, (x + 1, x))


def test_an_op_with_a_rule_is_never_decomposed(monkeypatch):
    monkeypatch.setattr(decomposition, "OPS", {"aten.linear"})
    model = check(torch.nn.Linear(2, 3), torch.randn(4, 2))
    assert "aten.linear" in model.stage("aten")


def test_a_result_is_no_view_of_an_operand(define):
    define(lambda gradient, x: gradient.view(-1))
    check(lambda x: TABLED(x, x).zero_() + x, torch.randn(3))


@pytest.mark.parametrize(
    ("function", "part"),
    [
        (lambda gradient, x: torch.linalg.pinv(x), "linalg_pinv"),
        (lambda gradient, x: x * x.sum().item(), "reads a tensor's value"),
        (lambda gradient, x: torch.special.airy_ai(x), "not supported"),
    ],
)
def test_a_part_that_cannot_be_compiled(define, function, part):
    define(function)
    error = refusal(lambda x: TABLED(x, x), torch.eye(2))
    for each in ["aten.hardsigmoid_backward", "in its decomposition", part]:
        assert each in error
