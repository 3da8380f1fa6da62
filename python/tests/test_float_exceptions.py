"""Overflow of `float16`, and traps."""

import copy
import inspect
from math import inf, nan

import poptile
import pytest
import torch
from half_runs import Function, assert_same, compiled, half, options, run
from torch import nn
from torch.nn import functional

# Each gives a result that is too large, and then its negative.
OVERFLOWING = {
    "mul": (lambda x: x * x.abs(), half(300, -300)),
    "exp": (lambda x: x.abs().exp() * x.sign(), half(100, -100)),
    "cast": (lambda x: x.half(), torch.tensor([1e5, -1e30])),
    "integer cast": (lambda x: x.half(), torch.tensor([70000, -70000])),
    "sum": (lambda x: x.sum(1), half([6e4, 6e4], [-6e4, -6e4])),
    "product": (lambda x: x @ x[0], half([200, 200], [-200, -200])),
    "constants": (lambda x: x * (torch.full((2,), 300.0).half() ** 2), half(1, -1)),
}


@pytest.mark.parametrize("name", OVERFLOWING)
@pytest.mark.parametrize(("mode", "value"), [("saturate", 65504), ("nan", nan), ("ieee", inf)])
def test_an_overflow_follows_the_option_and_is_counted(name, mode, value):
    function, x = OVERFLOWING[name]
    model = compiled(function, overflow=mode)
    assert_same(model(x), half(value, -value))
    assert len(model.report()["overflows"]) == 1


@pytest.mark.parametrize("settings", [{"stochastic": True}, {"partials": torch.float16}])
@pytest.mark.parametrize("name", OVERFLOWING)
def test_other_kinds_of_rounding_saturate_too(name, settings):
    function, x = OVERFLOWING[name]
    assert_same(run(function, x, **settings), half(65504, -65504))


def test_given_and_exact_infinities_stay():
    def function(x, wide):
        return 1 / x, x.log(), x + 1, x.sum(), wide.exp().half(), x.masked_fill(x == 0, -inf) * 2

    inputs, model = (half(0, 1, inf), torch.tensor([100, inf, 0])), compiled(function)
    assert_same(model(*inputs), function(*inputs))
    assert model.report()["overflows"] == []


@pytest.mark.parametrize("fine", [False, True])
def test_the_report_counts_each_op_and_the_first_overflow_warns(fine, warnings_logged):
    def function(x):
        square = x * x
        return square + square

    x = torch.rand(300, 300).half() * 400
    model = compiled(function, fine=fine)
    model(x), model(x)
    line = inspect.getsourcelines(function)[1] + 1
    counts = [int((x * x).isinf().sum()), int((x * x * 2).isinf().sum())]
    found = [(o["op"], o["source"].split(":")[-1], o["count"]) for o in model.report()["overflows"]]
    assert found == [("Mul", f"{line}", 2 * counts[0]), ("Add", f"{line + 1}", 2 * counts[1])]
    (warning,) = warnings_logged()
    assert "Mul" in warning and f".py:{line}" in warning


def test_work_on_weights_alone_saturates():
    class Squared(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(half(300, 2))

        def forward(self, x):
            return self.weight * self.weight - x

    model = poptile.inferenceModel(Squared())
    assert_same(model(half(32, 1)), half(65472, 3))
    assert [o["count"] for o in model.report()["overflows"]] == [1]


@pytest.mark.parametrize("fine", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("function", "values", "message"),
    [
        (torch.sqrt, [4, -3], r"invalid operation in f\d\d, in Sqrt\(-3.0\)"),
        (torch.log, [1, 0], r"division by zero .* Log\(0.0\)"),
        (lambda x: x[0] / x[1], [5, 0], r"division by zero .* Div\(5.0, 0.0\)"),
        (lambda x: x[0] / x[1], [0, 0], r"invalid operation .* Div\(0.0, 0.0\)"),
        (torch.exp, [1, 100], r"overflow .* Exp\(100.0\)"),
        (torch.sum, [inf, -inf], "invalid operation .* from -inf to inf"),
        (lambda x: x.cumsum(0), [inf, -inf], "invalid operation"),
        (lambda x: x @ x.flip(0), [inf, 0], "invalid operation .* from 0.0 to inf"),
        (lambda x: x.repeat(8).prod(), [1000, 1000], "overflow"),
        (lambda x: torch.where(x > 0, x.log(), x), [1, -2], r"Log\(-2.0\)"),
    ],
)
def test_traps(function, values, message, dtype, fine):
    with pytest.raises(poptile.Error, match=rf"on tile \d+: .*{message}"):
        run(function, torch.tensor(values, dtype=dtype), traps=True, fine=fine)


def test_a_trap_names_the_cube_of_a_written_out_gelu():
    class Gelu(nn.Module):
        def forward(self, x):
            cube = torch.pow(x, 3)
            return 0.5 * x * (1 + torch.tanh(0.7978846 * (x + 0.044715 * cube)))

    model = poptile.inferenceModel(nn.Sequential(nn.ReLU(), Gelu()), options(traps=True))
    line = inspect.getsourcelines(Gelu.forward)[1] + 1
    with pytest.raises(poptile.Error) as caught:
        model(half(1, 50))
    for part in ("in Pow", "in 1", f"test_float_exceptions.py:{line}", "overflow", "50.0"):
        assert part in str(caught.value)
    assert model(half(1, 2)).isfinite().all()


@pytest.mark.parametrize("fine", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_what_only_propagates_or_pads_does_not_trap(dtype, fine):
    def function(x):
        pooled = functional.max_pool1d(x[None, 2:], 3, padding=1)
        return 1 / x, x.log(), x.sum(), x[1:].sum(), x[1:] @ x[1:], x[1:].cumsum(0), pooled

    x = torch.tensor([nan, inf, 1, 2, 4], dtype=dtype)
    torch.testing.assert_close(run(function, x, traps=True, fine=fine), function(x), equal_nan=True)


def test_the_discarded_branch_of_an_op_neither_traps_nor_counts():
    for traps in (False, True):
        model = compiled(functional.prelu, traps=traps)
        assert_same(model(half(6e4, -1), half(4)), half(6e4, -4))
        assert model.report()["overflows"] == []


class Scaled(nn.Module):
    """A parameter before `layer`, so that training differentiates it."""

    def __init__(self, layer, shape):
        super().__init__()
        self.layer, self.scale = layer, nn.Parameter(torch.ones(shape))

    def forward(self, x):
        y = self.layer(x * self.scale)
        return y, poptile.identity_loss(y.flatten()[::2].sum() + y.sum(), "sum")


def attention(x):
    mask = torch.full((6, 6), -inf).triu(1)
    rows = x.reshape(1, 6, 2) / 100
    written_out = (rows @ rows.mT + mask).softmax(-1) @ rows
    return functional.scaled_dot_product_attention(rows, rows, rows, mask) + written_out


ACTIVATIONS = """CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid
Mish PReLU ReLU ReLU6 SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink"""
LAYERS = {name: getattr(nn, name)() for name in ACTIVATIONS.split()} | {
    "GELU tanh": nn.GELU("tanh"),
    "Threshold": nn.Threshold(1, 2),
    "Softmax": nn.Softmax(1),
    "Softmin": nn.Softmin(1),
    "LogSoftmax": nn.LogSoftmax(1),
    "attention": Function(attention),
    "cross entropy": Function(lambda x: functional.cross_entropy(x, torch.tensor([1, -100]))),
}


@pytest.mark.parametrize("name", LAYERS)
def test_large_inputs_raise_no_false_trap(name):
    x = torch.tensor([[10.0, -10, 100, -100, 1000, -1000], [-1000, 100, -10, 1000, 10, -100]])
    ours = Scaled(LAYERS[name], x.shape)
    theirs = copy.deepcopy(ours)
    expected, loss = theirs(x)
    loss.backward()
    torch.testing.assert_close(poptile.inferenceModel(ours, options(traps=True))(x)[0], expected)

    anchored = options(traps=True).anchorTensor("gradient", "Gradient___scale")
    model = poptile.trainingModel(ours, anchored, torch.optim.SGD(ours.parameters(), 0.1))
    torch.testing.assert_close(model(x)[0], expected)
    gradient = model.getAnchoredTensor("gradient")
    torch.testing.assert_close(gradient, theirs.scale.grad, rtol=1e-4, atol=1e-4)
