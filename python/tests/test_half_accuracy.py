"""The bits of `float16` results. With `-s`, this prints the table of docs/half-precision.md."""

import operator

import numpy as np
import poptile
import pytest
import torch
from half_runs import Function, assert_same, compiled, half, options, run
from torch.nn import functional

GREATEST = 65504.0
EDGES = [0, 2**-24, 2**-14 - 2**-24, 2**-14, 1 / 3, 1, 1 + 2**-10, 8, 16, 256, GREATEST, np.inf]
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv]


def operands():
    random = np.random.default_rng(0)
    for _ in range(4):
        yield random.uniform(-100, 100, (2, *random.integers(1, 14, 4))).astype(np.float16)
    edges = np.array([*EDGES, *(-float(x) for x in EDGES), np.nan], np.float16)
    yield np.stack(np.meshgrid(edges, edges))


def assert_same_bits(got, expected):
    got, is_number = got.numpy(), ~np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(got), ~is_number)
    np.testing.assert_array_equal(got[is_number].view("u2"), expected[is_number].view("u2"))


@pytest.mark.parametrize("fine", [False, True])
@pytest.mark.parametrize("op", ARITHMETIC)
def test_arithmetic_has_the_bits_of_numpy_with_saturation(op, fine):
    for a, b in operands():
        with np.errstate(all="ignore"):
            expected, exact = op(a, b), op(a.astype(float), b.astype(float))
        expected = np.where(np.isfinite(exact), expected.clip(-GREATEST, GREATEST), expected)
        assert_same_bits(run(op, torch.from_numpy(a), torch.from_numpy(b), fine=fine), expected)


def test_relu_has_the_bits_of_numpy():
    for x in operands():
        assert_same_bits(run(torch.relu, torch.from_numpy(x)), np.where(x < 0, np.float16(0), x))


def exact_gelu(x):
    # PyTorch's own form, with 1 + erf, cancels even in f64.
    return x * torch.special.erfc(-x / 2**0.5) / 2


FUNCTIONS = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "swish": functional.silu,
    "gelu": functional.gelu,
    "gelu, tanh form": lambda x: functional.gelu(x, approximate="tanh"),
    "exp": torch.exp,
    "log": torch.log,
    "sqrt": torch.sqrt,
    "softplus": functional.softplus,
    "logit": lambda x: torch.logit(x, 1e-6),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_input_is_within_one_ulp(name):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    if name == "logit":
        x = x[(x >= 0) & (x <= 1)]
    got = run(FUNCTIONS[name], x).double()
    exact = (exact_gelu if name == "gelu" else FUNCTIONS[name])(x.double())
    in_range = exact.abs() <= GREATEST
    ulp = 2 ** (exact.abs().clamp(min=2**-14).log2().floor() - 10)
    errors = ((got - exact).abs() / ulp)[in_range]
    print(f"\n| {name} | {len(errors):,} | {errors.max():.4f} | {(errors > 0.5).sum()} |")
    assert errors.max() <= 1
    assert got[exact.isnan()].isnan().all()


def test_f16_partials_round_after_each_block_of_16_channels(tmp_path):
    # Sums of 16 products of these are exact in f32.
    x, w = (torch.randint(-60, 60, shape).half() / 8 for shape in [(3, 40), (40, 70)])
    expected = torch.zeros(3, 70).half()
    for rows, columns in zip(x.split(16, 1), w.split(16), strict=True):
        expected = (expected.float() + rows.float() @ columns.float()).half()
    (tmp_path / "one.toml").write_text("tiles = 1")
    one_tile = options(partials=torch.float16).target(tmp_path / "one.toml")
    assert_same(poptile.inferenceModel(Function(torch.matmul), one_tile)(x, w), expected)
    assert_same(run(torch.matmul, x, w), (x.float() @ w.float()).half())
    assert not torch.equal(expected, (x.float() @ w.float()).half())


@pytest.mark.parametrize("fine", [False, True])
def test_a_convolution_with_f16_partials_is_close(fine):
    x, w, bias = torch.randn(2, 40, 9, 9).half(), torch.randn(6, 20, 3, 3).half(), half(*range(6))

    def convolve(x, w, bias):
        return functional.conv2d(x, w, bias, padding=1, groups=2)

    got = run(convolve, x, w, bias, partials=torch.float16, fine=fine)
    # 18 roundings of sums below 64, each by at most 2^-6.
    expected = convolve(x.float(), w.float(), bias.float())
    torch.testing.assert_close(got.float(), expected, rtol=0, atol=19 * 2**-6)


def test_f16_partials_take_fewer_cycles():
    x, cycles = torch.ones(512, 512).half(), []
    for partials in (torch.float32, torch.float16):
        model = compiled(torch.matmul, partials=partials)
        assert_same(model(x, x.clone()), 512 * x)
        cycles.append(model.report()["cycles"]["compute"])
    assert cycles[1] < cycles[0]
