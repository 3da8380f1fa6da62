"""Gradients at kinks, ties, zeros and large inputs, which random samples do not reach."""

import itertools
from functools import partial
from math import inf, nan

import poptile
import pytest
import torch
import torch.nn.functional as F
from packed_gradients import compare
from torch import special, tensor

KINKS = [-1e4, -100, -20, -6, -3, -1, -0.5, -0.0, 0, 0.5, 1, 3, 6, 20, 100, 1e4]
MODERATE = [-9, -3, -0.5, 0, 0.5, 1, 3, 9]
PAIRS = list(zip(*itertools.product([-2, -1, 0, 1, 2], repeat=2), strict=True))
WITH_NAN = [[1, nan, nan, 2, 0], [nan, 1, nan, 2, 3]]
TIES = [[2, 2, 1, 2, 1], [0, 3, 0, 0, 3], [0, 4, 5, 4, 6]]

OF_ONE_ELEMENT = {
    **{
        name: getattr(F, name)
        for name in [
            "relu",
            "relu6",
            "hardtanh",
            "hardsigmoid",
            "hardswish",
            "softshrink",
            "hardshrink",
            "leaky_relu",
            "elu",
            "selu",
            "celu",
            "softplus",
            "mish",
            "silu",
            "gelu",
            "logsigmoid",
            "sigmoid",
            "tanh",
            "softsign",
        ]
    },
    "gelu by tanh": partial(F.gelu, approximate="tanh"),
    "sharp softplus": partial(F.softplus, beta=4, threshold=4),
    "threshold": lambda x: F.threshold(x, 0.5, 2),
    "abs": torch.abs,
    "clamp": lambda x: x.clamp(-1, 3),
    "clamp to a point": lambda x: x.clamp(1, 1),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp_max(0),
    "frexp": lambda x: x.frexp().mantissa,
    "ldexp": lambda x: x.ldexp(tensor(-3)),
    "logit": lambda x: x.logit(0.1),
    **{f"power {n}": partial(torch.pow, exponent=n) for n in [0, 1, 2, 3, 0.5, -0.5, -1, -2]},
}

OF_PAIRS = {
    **{
        name: getattr(torch, name)
        for name in [
            "maximum",
            "minimum",
            "fmax",
            "fmin",
            "clamp_min",
            "clamp_max",
            "copysign",
            "nextafter",
            "atan2",
            "hypot",
            "xlogy",
            "logaddexp",
            "logaddexp2",
            "remainder",
            "fmod",
            "pow",
        ]
    },
    "xlog1py": special.xlog1py,
    "floor division": partial(torch.div, rounding_mode="floor"),
    "truncating division": partial(torch.div, rounding_mode="trunc"),
    "prelu": lambda x, slopes: F.prelu(x[None], slopes),
}

ALONG_ROWS = {
    "amax": lambda x: x.amax(1),
    "max": torch.max,
    "max along an axis": lambda x: x.max(1).values,
    "min along an axis": lambda x: x.min(1).values,
    "cummax": lambda x: x.cummax(1).values,
    "cummin": lambda x: x.cummin(1).values,
    "median": torch.median,
    "median along an axis": lambda x: x.median(1).values,
    "sort": lambda x: x.sort(stable=True, descending=True).values,
    "prod": lambda x: x[:, 1:].prod(1),
    "cumprod": lambda x: x.cumprod(1),
    "logcumsumexp": lambda x: x.logcumsumexp(1),
}


def scattered(function, reduce, include_self):
    def call(x, updates):
        index = tensor([0, 0, 1, 1, 2, 2])
        return function(x, 0, index, updates, reduce, include_self=include_self)

    return call, [2, 0, 3, 4], [2, 2, 0, 5, 0, 0]


def embedded(function, **options):
    table = [[1, 7], [5, 0], [5, 3], [2, 3]]
    return lambda rows: function(tensor([[2, 1, 1, 0], [1, 3, 3, 2]]), rows, **options), table


CASES = {
    **{name: (function, KINKS) for name, function in OF_ONE_ELEMENT.items()},
    **{name: (function, *PAIRS) for name, function in OF_PAIRS.items()},
    **{name: (function, TIES) for name, function in ALONG_ROWS.items()},
    **{
        name: (getattr(special, name), MODERATE)
        for name in ["i0", "i0e", "i1", "i1e", "sinc", "entr", "log_ndtr", "modified_bessel_k1"]
    },
    **{
        name: (getattr(special, name), [-1, 0, 1e-6, 0.5, 0.999, 1])
        for name in ["logit", "erfinv", "ndtri"]
    },
    "clamp by tensors": (
        torch.clamp,
        *zip(*itertools.product(range(5), [1, 2, 3], [2]), strict=True),
    ),
    "fmax with NaN": (torch.fmax, *WITH_NAN),
    "fmin with NaN": (torch.fmin, *WITH_NAN),
    "nanmedian": (torch.nanmedian, WITH_NAN),
    "median with NaN": (torch.median, WITH_NAN),
    "nanmean": (lambda x: x.nanmean(1), WITH_NAN),
    "nan_to_num": (lambda x: x.nan_to_num(0, 9, -9), [nan, inf, -inf, 1]),
    "inverse square of a small number": (lambda x: x**-2, [1e-10, -1e-12]),
    "remainder just short of a multiple": (torch.remainder, [1, -1], [0.1, 0.1]),
    "lerp": (torch.lerp, [1, 2, 3, 4], [5, 2, 0, 1], [0, 0.5, 1, -2]),
    "logaddexp far apart": (torch.logaddexp, [-inf, 1, 200, -200], [1, -inf, -200, -201]),
    "logsumexp with -inf": (lambda x: x.logsumexp(1), [[-inf, 1, 1], [100, -inf, -100]]),
    "logcumsumexp with -inf": (lambda x: x.logcumsumexp(0), [1, -inf, -inf, 2, 2, -inf, 0]),
    "logcumsumexp of large numbers": (lambda x: x.logcumsumexp(0), [-200, 30, 31, 30.5, 200]),
    "overwritten": (lambda x, y: x.clone().zero_() + x.clone().fill_(y), [1, 2], 3),
    "std of equals": (lambda x: x.std(1), [[0.1] * 7, [0] * 7, list(range(7))]),
    "var of equals": (lambda x: x.var(1), [[2, 2, 2], [1, 2, 4]]),
    "scatter twice": (lambda x, y: x.scatter(0, tensor([1, 1, 0]), y), [1, 2, 3], [4, 4, 6]),
    "index_copy twice": (lambda x, y: x.index_copy(0, tensor([1, 1]), y), [1, 2, 3], [4, 4]),
    "index_put twice": (lambda x, y: x.index_put((tensor([1, 1]),), y), [1, 2, 3], 4),
    "index_fill twice": (lambda x, y: x.index_fill(1, tensor([1, 1, 4]), y), TIES, 4),
    **{
        f"{function.__name__} {reduce} {include_self}": scattered(function, reduce, include_self)
        for function in [torch.scatter_reduce, torch.index_reduce]
        for reduce in ["amax", "amin", "prod", "mean"]
        for include_self in [True, False]
    },
    "segment max at its initial value": (
        lambda x: torch.segment_reduce(x, "max", lengths=tensor([1, 2, 0, 2]), initial=2),
        [2, 1, 0, 3, 2],
    ),
    "embedding with padding": embedded(F.embedding, padding_idx=1),
    "embedding by frequency": embedded(F.embedding, padding_idx=0, scale_grad_by_freq=True),
    "bag mean with padding": embedded(F.embedding_bag, mode="mean", padding_idx=1),
    "bag sum by frequency": embedded(F.embedding_bag, mode="sum", scale_grad_by_freq=True),
    "bag max with ties": embedded(F.embedding_bag, mode="max"),
    "detached by PyTorch": (
        lambda x: x + special.spherical_bessel_j0(x) + special.scaled_modified_bessel_k0(x),
        [1, 2],
    ),
    "viewed as its own dtype": (lambda x: x * x.view(torch.float32), [1, 2]),
}


@pytest.fixture(scope="module")
def results():
    return compare(CASES)


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_pytorchs(results, name):
    _, gradients = results[name]
    for ours, theirs in gradients:
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-6, equal_nan=True)


def test_as_strided_scatter_passes_the_gradient_of_what_it_keeps():
    # PyTorch gives `x` the gradient of the elements that are overwritten instead.
    def scatter(x, y):
        return torch.as_strided_scatter(x, y, (2,), (2,), 1)

    [(_, [(of_x, _), (of_y, _)])] = compare({"": (scatter, [0] * 5, [0, 0])}).values()
    assert of_x.tolist() == [-2.5, 0, -0.5, 0, 1.5]
    assert of_y.tolist() == [-1.5, 0.5]


class Total(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(tensor([2.0, 3.0]))

    def forward(self, x):
        return poptile.identity_loss(self.function(self.weight, x), "sum")


@pytest.mark.parametrize(
    "function",
    [torch.floor_divide, torch.heaviside, special.zeta, lambda w, _: torch.histogram(w, 2).hist],
)
def test_what_pytorch_cannot_differentiate_is_refused(function):
    model, x = Total(function), tensor([1.0, 2.0])
    with pytest.raises(RuntimeError, match="not implemented"):
        model(x).backward()
    with pytest.raises(poptile.Error, match="has no gradient"):
        poptile.trainingModel(model)(x)


def test_addcmul_with_an_unsigned_factor_has_the_true_gradient():
    """The derivative of `x - p * x` is `-x`, which PyTorch wraps round to 253."""

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.p = torch.nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return poptile.identity_loss(x.addcmul(self.p, x, value=-1), "sum")

    model = Model()
    executor = poptile.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1.0))
    executor(torch.tensor([3], dtype=torch.uint8))
    assert model.p.item() == 3
