"""An exported file means what the model does: on edge values, on bad input, and in `f16`."""

from math import inf, nan

import poptile
import pytest
import torch
import torch.nn.functional as F
from poptile import _native
from torch import nn, special, tensor
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from poptile import onnx_backend  # noqa: E402


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def export(path, function, *inputs, options=None):
    executor = poptile.inferenceModel(Function(function), options)
    executor.compile(*inputs)
    executor.exportONNX(path)
    onnx.checker.check_model(path, full_check=True)
    return executor


def run(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    feeds = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(array) for array in session.run(None, feeds)]


def assert_same(path, function, *inputs, expected=None, rtol=1e-5):
    export(path, function, *inputs)
    expected = tree_leaves(function(*inputs) if expected is None else expected)
    assert_close(run(path, *inputs), expected, rtol=rtol, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("function", [special.erfc, special.erfcx, special.log_ndtr])
def test_the_tails_of_the_normal_distribution(function, path):
    x = torch.cat([torch.arange(-36, 37) / 4, tensor([-40, 0.501, 6.28, 6.29, 1e4, inf, nan])])
    assert_same(path, function, x, expected=function(x.double()).float())


ROWS = tensor([[1, nan, 3, 2], [nan, 5, nan, -inf], [2, 1, 4, nan], [3, -inf, inf, 0]])
INDICES = tensor([[0, 0, 0, 1]] * 4)
WITH_NAN = {
    "max": lambda x: [x[0, :3].max(), x.amax(0), *x.max(1), x.argmax(1), x.argmax(0, True)],
    "min": lambda x: [x[0, :3].min(), x.amin(0), *x.min(1), x.argmin(1), x.argmin()],
    "pool": lambda x: [F.max_pool2d(x[None, None], (1, 2)), F.max_pool1d(x[None], 3, 1, 1)],
    "pool_of_least": lambda x: F.max_pool2d(x.where(x > 3, -inf)[None, None], 2, 1, 1, (2, 1)),
    "scatter": lambda x: [
        torch.ones(4, 2).scatter_reduce(1, INDICES, x, op) for op in ("amax", "amin")
    ],
    "running": lambda x: [*x.cummax(1), *x.cummin(0)],
    "ordering": lambda x: [x.topk(2).values, x.sort().values],
    "norms": lambda x: [x.norm(inf, 1), x.logsumexp(1), (x - 1e4).logsumexp(0)],
    "pairs": lambda x: [f(x.view(-1, 1), x.view(-1)) for f in (torch.atan2, torch.hypot)],
}


@pytest.mark.parametrize("name", WITH_NAN)
def test_nan_and_infinity(name, path):
    assert_same(path, WITH_NAN[name], ROWS)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers_are_exact_and_wrap(dtype, path):
    def arithmetic(x, y):
        totals = [x.sum(1, dtype=dtype), x.prod(0, dtype=dtype), x.sum(dtype=dtype)]
        return [*totals, x.pow(y), x.div(y, rounding_mode="floor"), x.fmod(y)]

    most = torch.iinfo(dtype).max
    x = tensor([[most - 2, 3, -1], [3, -most // 3, 2]], dtype=dtype)
    assert_same(path, arithmetic, x, tensor([[-1, 39, -3], [50, 2, -2]], dtype=dtype))


def test_the_quotient_that_overflows_wraps(path):
    x, y = tensor([-(2**63), 7]), tensor([-1, -1])
    assert_same(path, lambda x, y: x.div(y, rounding_mode="trunc"), x, y, expected=-x)


def test_attention_in_f16_does_not_overflow(path):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    x = tensor([[[[300.0, 400], [-400, 300]]]])
    assert_same(path, attend, x.half(), expected=attend(x).half())


def test_an_empty_result(path):
    assert_same(path, lambda x: x.tile(0, 2, 3), torch.ones(2, 3))


def probability(p):
    return F.binary_cross_entropy(p, torch.ones_like(p))


def only_checked(p):
    torch._assert_async((p <= 1).all(), "too likely")
    return p * 2


def in_a_branch(p):
    return p * 2, poptile.cond(p.sum() > 0, only_checked, [p], torch.neg, [p])[0]


def in_a_loop(p):
    poptile.for_loop(2, lambda q: only_checked(q), [p])
    return p + 1


def in_a_while_loop(p):
    torch.while_loop(lambda q: q.sum() < 2, lambda q: (only_checked(q),), (p,))
    return p + 1


def test_a_while_loop(path):
    def halve(x, limit):
        return torch.while_loop(
            lambda h, _: h.max() > limit, lambda h, i: (h / 2, i + 1), (x, tensor(0))
        )

    x = tensor([3.0, 20.0])
    export(path, halve, x, tensor([[1.0]]))
    for limit, rounds in [(1.0, 5), (30.0, 0)]:
        assert_close(run(path, x, tensor([[limit]])), [x / 2**rounds, tensor(rounds)])


TABLE = torch.arange(6.0).view(3, 2)
GOOD_AND_BAD = {
    "probability": (probability, [0.5], [1.5], "not between 0 and 1"),
    "assertion": (only_checked, [0.5], [1.5], "too likely"),
    "branch": (in_a_branch, [0.5], [1.5], "too likely"),
    "loop": (in_a_loop, [0.25], [0.75], "too likely"),
    "while_loop": (in_a_while_loop, [0.25], [0.75], "too likely"),
    "embedding": (lambda i: F.embedding(i, TABLE), [2], [-1], "Gather"),
    "gather": (lambda i: TABLE.gather(0, i), [[2]], [[-1]], "Gather"),
    "label": (lambda i: F.cross_entropy(TABLE, i), [1, -100, 0], [1, -1, 0], "Gather"),
    "scatter": (lambda i: TABLE.index_add(0, i, TABLE[:1]), [2], [-1], "Scatter"),
    "division": (lambda i: 7 // i, [2], [0], "zero"),
}


@pytest.mark.parametrize("name", GOOD_AND_BAD)
def test_what_fails_a_call_fails_in_the_file(name, path):
    function, good, bad, message = GOOD_AND_BAD[name]
    good, bad = tensor(good), tensor(bad)
    assert_same(path, function, good)
    with pytest.raises((RuntimeError, IndexError)):
        function(bad)
    with pytest.raises(Exception, match=f"(?s)ONNXRuntimeError.*{message}"):
        run(path, bad)

    read_back = onnx_backend.prepare(path)
    found = [torch.from_numpy(y.copy()) for y in read_back.run([good.numpy()])]
    assert_close(found, tree_leaves(function(good)))
    with pytest.raises(poptile.Error):
        read_back.run([bad.numpy()])


@pytest.mark.parametrize("coordinate", [nan, inf])
def test_a_grid_that_the_runtime_would_misread_fails_the_call(coordinate, path):
    def sample(grid):
        return F.grid_sample(TABLE[None, None], grid, padding_mode="border", align_corners=True)

    assert_same(path, sample, tensor([[[[0.5, 1e9], [-1e30, 0.5]]]]))
    with pytest.raises(Exception, match="a coordinate of the grid"):
        run(path, tensor([[[[0.5, coordinate], [0, 0]]]]))


def in_half(*kept):
    options = poptile.Options()
    options.Precision.setComputeType(torch.half, list(kept))
    return options


def test_the_compute_type_is_exported(path):
    # In f16, these weights are 1 and -1.
    layer, x = nn.Linear(2, 1, bias=False), torch.ones(1, 2)
    layer.weight.data = tensor([[1 + 2**-12, -1]])
    for options, expected in [(in_half(), 0), (in_half("function"), 2**-12)]:
        executor = export(path, layer, x, options=options)
        assert run(path, x)[0].item() == executor(x).item() == expected


def test_the_command_exports_the_precision(path):
    layer, x, source = nn.Linear(2, 1, bias=False), torch.ones(1, 2), path.with_suffix(".pt2")
    layer.weight.data = tensor([[1 + 2**-12, -1]])
    torch.export.save(torch.export.export(layer, (x,)), source)
    command = ["poptile", "export", str(source), "-o", str(path), "--precision", "f16"]
    assert _native.main(command) == 0
    assert run(path, x)[0].item() == 0


@pytest.mark.parametrize(
    ("setter", "value", "reason"),
    [
        ("enableFloatingPointExceptions", True, "floating-point exceptions"),
        ("enableStochasticRounding", True, "stochastic rounding"),
        ("setPartialsType", torch.half, "partial sums in f16"),
        ("setOverflow", "nan", "overflow to NaN"),
    ],
)
def test_an_option_that_onnx_cannot_express_is_refused(setter, value, reason, path):
    options = in_half()
    getattr(options.Precision, setter)(value)
    with pytest.raises(poptile.Error, match=f"{reason} cannot be exported"):
        export(path, nn.Linear(2, 2), torch.ones(1, 2), options=options)
