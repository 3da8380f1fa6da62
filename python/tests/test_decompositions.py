"""A library's ops without a rule, which are recorded as their parts."""

import pytest
import torch
from capturing import Call, check, line_of, plain, refusal
from torch._decomp import decomposition_table

# An op that is in PyTorch's table, and is no composite.
TABLED = torch.ops.aten.hardsigmoid_backward.default

LIBRARY = torch.library.Library("decomposed", "DEF")
LIBRARY.define("slope(Tensor gradient, Tensor x) -> Tensor")
LIBRARY.impl("slope", lambda gradient, x: TABLED(gradient, x), "CompositeImplicitAutograd")
SLOPE = torch.ops.decomposed.slope.default


@pytest.fixture
def define(monkeypatch):
    """Gives the op within that one another decomposition."""
    return lambda function: monkeypatch.setitem(decomposition_table, TABLED, function)


def test_the_parts_keep_the_scope_and_line():
    def slope(x):
        return SLOPE(x, x) * SLOPE(x + 1, x)

    model = check(Call(lambda self, x: self.inner(x), inner=plain(slope)), torch.randn(5, 4))
    assert "aten.where" in model.stage("aten")
    places = {(op["scope"], op["source"]) for op in model.report()["ops"]}
    assert ("inner", line_of(slope, 1)) in places


def test_an_aten_op_is_decomposed_only_as_a_part():
    x = torch.linspace(-4, 4, 9)
    assert "not supported" in refusal(TABLED, x, x)
    check(SLOPE, (x + 1, x))


def test_a_result_is_no_view_of_an_operand(define):
    define(lambda gradient, x: gradient.view(-1))
    check(lambda x: SLOPE(x, x).zero_() + x, torch.randn(3))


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
    error = refusal(lambda x: SLOPE(x, x), torch.eye(2))
    for each in ["decomposed.slope", "in its decomposition", part]:
        assert each in error
