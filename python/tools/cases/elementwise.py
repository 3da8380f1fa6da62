"""Arithmetic, logic, activations and type promotion."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from cases.harness import UNDECOMPOSED, Cases, extremes, flags, integers, normal

CASES = Cases()

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = (torch.bool, *INTEGERS, *FLOATS)


def one_of_each(*shape: int) -> tuple[Tensor, ...]:
    return tuple(integers(1, 9, *shape, dtype=dtype) for dtype in DTYPES)


@CASES.add(lambda: (normal(2, 3), normal(3)))
def arithmetic(x: Tensor, y: Tensor) -> object:
    return (
        [x + y, x - y, x * y, x / y, x + 2, 1.5 - x, x * 0.1, 2 / x, x / 3, x + True],
        [torch.add(x, y, alpha=0.5), torch.sub(x, 2, alpha=3), torch.rsub(x, y, alpha=2)],
        [torch.maximum(x, y), torch.minimum(x, y), torch.max(x, y), torch.min(x, y)],
        [torch.addcmul(x, x, y, value=0.5), torch.addcdiv(x, x, y, value=2)],
        [x.clamp(-0.5, 0.5), x.clamp(max=y), x.clip(0), x.clamp_min(0.1), x.clamp_max(y)],
        [x.clamp(1, -1), x.square(), x.abs() ** y, 2**x],
    )


@CASES.add(lambda: (extremes(),))
def powers(x: Tensor) -> object:
    return [x**exponent for exponent in (0, 1, 2, 3, 4, -1, -2, -3, 0.5, -0.5, 1.7)]


@CASES.add(lambda: (torch.arange(-7, 8).unsqueeze(1), torch.tensor([-3, -1, 2, 7])))
def integer_division(x: Tensor, y: Tensor) -> object:
    return (
        [x / y, x // y, x % y, x.fmod(y), x // -2, x % 3, x.fmod(-4), 7 // y, x**3, y ** x.abs()],
        [torch.div(x, y, rounding_mode=mode) for mode in ("trunc", "floor")],
        [x.to(torch.uint8) // 3, x.to(torch.uint8) % 5, x.to(torch.int8) * 100, x.floor()],
    )


@CASES.add(lambda: (extremes().unsqueeze(1), torch.tensor([0.1, -0.3, 2.0, 0.0, float("inf")])))
def float_division(x: Tensor, y: Tensor) -> object:
    return x / y, x // y, x % y, x.fmod(y), x // 0.1, torch.div(x, y, rounding_mode="trunc")


@CASES.add(lambda: (torch.cat([extremes(), normal(8)]), integers(1, 1025, 4)))
def functions(x: Tensor, n: Tensor) -> object:
    exact = (torch.neg, torch.abs, torch.sign, torch.floor, torch.ceil, torch.round, torch.trunc)
    roots = (torch.sqrt, torch.rsqrt, torch.reciprocal, torch.exp, torch.expm1)
    logarithms = (torch.log, torch.log1p, torch.log2, torch.log10)
    curves = (torch.sin, torch.cos, torch.tanh, torch.erf, torch.erfc, torch.sigmoid)
    tests = (torch.isnan, torch.isinf, torch.isfinite)
    whole = (2.0 ** torch.arange(24)).log2().floor()
    return [f(v) for f in exact + roots + logarithms + curves + tests for v in (x, n)], whole


@CASES.add(lambda: (extremes().unsqueeze(1), extremes(), integers(-3, 3, 13)))
def comparisons(x: Tensor, y: Tensor, n: Tensor) -> object:
    operators = (torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge)
    return (
        [f(a, b) for f in operators for a, b in ((x, y), (n, y))],
        [x > 0.5, n <= 0.5, n == 1, torch.maximum(x, y), torch.minimum(x, y), y.clamp(-1, 1)],
    )


@CASES.add(lambda: (flags(2, 4), flags(4), integers(-9, 9, 4), normal(2, 4)))
def logic(p: Tensor, q: Tensor, n: Tensor, x: Tensor) -> object:
    return (
        [p & q, p | q, p ^ q, ~p, n & 6, n | p, n ^ 3, ~n, p + q, p * q, p.sign()],
        [torch.bitwise_and(n, 5), torch.bitwise_or(p, q), torch.bitwise_xor(n, n + 1)],
        [torch.logical_and(x, n), torch.logical_or(p, n), torch.logical_xor(p, x), n.logical_not()],
        [
            torch.where(p, x, n),
            torch.where(q, x, 0.5),
            torch.where(p, 1, n),
            torch.where(p, 1, 2.0),
        ],
        [x.masked_fill(q, float("-inf")), n.masked_fill(q, 2.7), x.masked_fill(p, x.sum())],
    )


@CASES.add(lambda: (torch.cat([extremes()[:-3], normal(14) * 3]).view(2, 3, 4), normal(3)))
def activations(x: Tensor, slopes: Tensor) -> object:
    plain = (F.relu, F.relu6, F.silu, F.mish, F.hardsigmoid, F.hardswish, F.selu, F.gelu, F.elu)
    return (
        [f(x) for f in plain],
        [F.gelu(x, approximate="tanh"), F.elu(x, 0.5), F.celu(x, 2.0), F.hardtanh(x, -2, 0.5)],
        [F.leaky_relu(x), F.leaky_relu(x, 1.5), F.softplus(x), F.softplus(x, 5, 4), F.glu(x)],
        [F.prelu(x, slopes), F.prelu(x, slopes[:1]), F.glu(x, 0), x.long().relu()],
        [F.dropout(x, 0.5, False), F.dropout(x, 0.0, True), F.dropout1d(x, 0.5, False)],
        F.alpha_dropout(x, 0.5, False),
    )


@CASES.add(lambda: one_of_each(3), UNDECOMPOSED)
def promotion_of_tensors(*tensors: Tensor) -> object:
    return [x + y for x, y in product(tensors, repeat=2)]


@CASES.add(lambda: one_of_each(3) + one_of_each(), UNDECOMPOSED)
def promotion_by_rank(*tensors: Tensor) -> object:
    return [x * y for x, y in product(tensors[: len(DTYPES)], tensors[len(DTYPES) :])]


@CASES.add(lambda: (*one_of_each(3), integers(1, 9, dtype=torch.int8), normal(dtype=torch.half)))
def promotion_of_numbers(*tensors: Tensor) -> object:
    return tuple((x + 2, x * 2.5, x * True, x / 2, x > 2.5, x.sum()) for x in tensors)


@CASES.add(lambda: (normal(8, dtype=torch.float16) / 100, normal(8, dtype=torch.bfloat16)))
def half_with_scalars(x: Tensor, y: Tensor) -> object:
    # 100000 is beyond float16, but the products are not.
    large = torch.tensor(100000.0)
    return x * 100000.0, x * 1000 / 100000.0, x * large, y * 0.3 + 0.1, y**3, F.gelu(y), x + y


@CASES.add(lambda: (normal(6) * 50, integers(0, 300, 6)))
def conversions(x: Tensor, n: Tensor) -> object:
    wide = (torch.uint16, torch.uint32, torch.uint64)
    return (
        [x.to(dtype) for dtype in DTYPES if dtype not in (torch.uint8, torch.int8)],
        [n.to(dtype) for dtype in DTYPES + wide],
        [n.to(dtype).float() for dtype in wide],
        [x.type_as(n), x.to(n), x.to("cpu"), x.to("cpu", torch.float64), x.to(x.dtype, copy=True)],
        [x.clone(), x.detach(), n.detach()],
    )


@CASES.add(lambda: (normal(), integers(1, 9)))
def scalars(x: Tensor, n: Tensor) -> object:
    return (
        [x + n, x.exp(), x.sum(0), x.mean(), x.amax(-1), *x.max(0), x.argmax(), x.softmax(0)],
        [x.flatten(), x.unsqueeze(0), x.squeeze(0), x.t(), x.transpose(0, -1), x.expand(2, 3)],
        [x.view(1, 1).view(()), torch.stack([x, x]), x.flip(0), x.any(0), x.repeat(2)],
        [x.index_select(0, n * 0), x.gather(0, n * 0)],
    )


@CASES.add(lambda: (normal(0, 3), normal(2, 3), normal(0), integers(0, 2, 0)))
def empty_tensors(e: Tensor, x: Tensor, legacy: Tensor, no_indices: Tensor) -> object:
    return (
        [
            e + 1,
            e.relu(),
            e.sum(0),
            e.sum(1),
            e.sum(),
            e.mean(0),
            e.prod(0),
            e.amax(1),
            e.softmax(1),
        ],
        [e.any(0), e.all(0), e.t(), e.reshape(3, 0, 5), e.view(-1), x[1:1], x[5:], *e.chunk(2)],
        [torch.cat([e, x]), torch.cat([legacy, x], 1), e @ x.t(), e.t() @ e, F.linear(e, x)],
        [
            x.index_select(0, no_indices),
            F.embedding(no_indices, x),
            F.pad(e, (0, 0, 1, 1), value=2),
        ],
        [torch.arange(0), x.new_zeros(0, 2), F.layer_norm(e, (3,)), x.repeat(0, 2)],
    )


@CASES.add(lambda: (extremes(), extremes().half(), integers(-5, 5, 3)))
def made_finite(x: Tensor, half: Tensor, n: Tensor) -> object:
    return x.nan_to_num(), x.nan_to_num(1.5, 7.0, -9.0), half.nan_to_num(), n.nan_to_num()


@CASES.add(lambda: (normal(3, 13), flags(2, 9), integers(-9, 9, 70, dtype=torch.int8), normal()))
def running_sums(x: Tensor, p: Tensor, n: Tensor, number: Tensor) -> object:
    return (
        [x.cumsum(0), x.cumsum(-1), x.half().cumsum(1), x[:0].cumsum(0), number.cumsum(0)],
        [p.cumsum(1), n.cumsum(0), n.cumsum(0, dtype=torch.float64)],
        [
            x.diff(),
            x.diff(2, 0),
            x.diff(5, 0),
            x.diff(prepend=x[:, :1], append=x),
            p.diff(),
            n.diff(),
        ],
    )


@CASES.add(lambda: (normal(4, 3, 2), normal(4, 1, 1), normal(1, 3, 1), normal()), UNDECOMPOSED)
def weight_norms(v: Tensor, per_row: Tensor, per_column: Tensor, gain: Tensor) -> object:
    return [torch._weight_norm(v, g, dim) for g, dim in [(per_row, 0), (per_column, 1), (gain, -1)]]
