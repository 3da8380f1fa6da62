"""Elementary and special functions, the bits of numbers, and the rarer activations."""

import torch
import torch.nn.functional as F
from torch import Tensor, special

from cases.harness import Cases, extremes, flags, integers, normal

CASES = Cases()


def reals(dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.cat([extremes(), torch.tensor([1.0, -1.0]), normal(9) * 2]).to(dtype)


def both_precisions(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.float(), x.double()


@CASES.add(lambda: (reals(), integers(-4, 5, 6)))
def trigonometry(x: Tensor, n: Tensor) -> object:
    names = [p + name for name in ("sin", "cos", "tan") for p in ("a", "arc")]
    names += [name + "h" for name in names] + ["tan", "sinh", "cosh", "deg2rad", "rad2deg", "sinc"]
    column = x.unsqueeze(1)
    return (
        [getattr(torch, name)(x) for name in names],
        [n.atan(), n.sinc(), n.deg2rad(), special.sinc(x.half()), x.angle(), n.angle()],
        [column.atan2(x), n.arctan2(n.flip(0)), column.hypot(x), (x * 1e30).hypot(x * 1e30)],
    )


@CASES.add(lambda: (reals().unsqueeze(1), reals(), torch.rand(7)))
def logarithms(x: Tensor, y: Tensor, p: Tensor) -> object:
    return (
        [y.exp2(), special.exp2(y), special.expm1(y), special.log1p(y), special.entr(y)],
        [x.logaddexp(y), x.logaddexp2(y), (p * 1000).logaddexp(p * 999), x.half().logaddexp(y)],
        [x.xlogy(y), special.xlogy(x.half(), p), special.xlog1py(x, y)],
        [y.logit(), p.logit(), y.logit(0.1), special.logit(y, 1e-6), special.expit(y)],
    )


@CASES.add(lambda: (reals().unsqueeze(1), reals(), integers(-9, 9, 5), flags(5)))
def other_names(x: Tensor, y: Tensor, n: Tensor, p: Tensor) -> object:
    comparisons = (x.not_equal, x.less, x.less_equal, x.greater, x.greater_equal)
    return (
        [f(y) for f in (*comparisons, x.subtract, x.multiply, x.divide, x.true_divide)],
        [n.divide(3, rounding_mode="floor"), y.negative(), y.absolute(), y.fix(), y.sgn(), p.sgn()],
        [y.real, y.conj(), y.conj_physical(), y.resolve_conj(), y.resolve_neg(), y.isreal()],
    )


@CASES.add(lambda: (reals().unsqueeze(1), reals(), integers(-3, 4, 9), normal(3, 4)))
def choices(x: Tensor, y: Tensor, n: Tensor, z: Tensor) -> object:
    return (
        [x.fmax(y), x.fmin(y), n.fmax(-n), x.heaviside(y), n.heaviside(n + 7)],
        [x.isclose(y), x.isclose(y, 0.3, 0.1, True), n.isclose(n + 1, 0.4), x.isclose(y, 0, 0)],
        [y.isposinf(), y.isneginf(), n.isposinf()],
        [z.lerp(z[0], 0.3), z.lerp(z[0], z[1]), z.lerp(z[0], 1), z.half().lerp(z[0].half(), 0.7)],
        [z.abs().float_power(z), n.float_power(2), torch.float_power(2, z), n.float_power(-1)],
    )


def with_subnormals() -> Tensor:
    return torch.cat([reals(), torch.tensor([1e-45, -3e-40, 3.4028235e38])])


@CASES.add(lambda: (with_subnormals(), torch.tensor([[-300], [-140], [0], [3], [130], [200]])))
def float_bits(x: Tensor, n: Tensor) -> object:
    def exactly(value: Tensor) -> Tensor:
        return (value.nan_to_num(7.0).frexp()[0].double() * 2**53).long()

    numbers, column = x.nan_to_num(1.0), x.unsqueeze(1)
    return (
        [numbers.signbit(), n.signbit(), column.copysign(numbers), n.copysign(-0.0), x.frac()],
        [exactly(column.to(t).nextafter(x.to(t))) for t in (torch.half, torch.float, torch.double)],
        [*x.frexp(), *x.double().frexp(), *x.half().frexp(), n.ldexp(n.sign()), x.ldexp(x.sin())],
        [x.round(decimals=1), x.round(decimals=-2), special.round(x, decimals=3)],
        x.ldexp(n.clamp(-100, 100)),
    )


@CASES.add(lambda: (integers(-99, 99, 7, 1), torch.tensor([-70, -1, 0, 1, 6, 8, 33, 63, 64])))
def integer_bits(m: Tensor, n: Tensor) -> object:
    pairs = [(m.to(t), n.to(t)) for t in (torch.int64, torch.int32, torch.int8, torch.uint8)]
    return (
        tuple((a << b, a >> b) for a, b in pairs),
        [m.bitwise_left_shift(3), torch.bitwise_right_shift(1000, n), m << 2],
        [m.gcd(n), m.lcm(n), n.lcm(n), n.int().gcd(n.int())],
    )


# PyTorch's erfcx rounds the square of a negative operand, so these have exact squares.
@CASES.add(lambda: both_precisions(torch.cat([reals(), torch.arange(-8.875, 30, 1.75)])))
def error_functions(*operands: Tensor) -> object:
    def of(x: Tensor) -> list[Tensor]:
        tail = special.ndtr(-x.abs().clamp(max=5).double()).to(x.dtype)
        return [
            *(f(x) for f in (special.erf, special.erfc, special.ndtr, special.log_ndtr)),
            *(f(x) for f in (special.erfcx, special.ndtri, special.erfinv)),
            (x / 30.001).erfinv(),
            special.ndtri(x.abs() * 1e-15),
            special.ndtri((tail * 2**20).ceil() / 2**20),
        ]

    return tuple(of(x) for x in operands)


@CASES.add(lambda: (reals(), torch.linspace(-4.3, 40, 25, dtype=torch.float64), 1 + torch.rand(5)))
def gamma_functions(x: Tensor, y: Tensor, s: Tensor) -> object:
    orders = torch.arange(5.0).unsqueeze(1)
    return (
        [x.lgamma(), special.gammaln(y), (s + 2).mvlgamma(5), special.multigammaln(s, 1)],
        [x.digamma(), special.digamma(y), special.psi(s), x.polygamma(0)],
        [y.polygamma(1), s.polygamma(1), special.polygamma(2, y), s.polygamma(5)],
        [special.zeta(orders, y), special.zeta(s.unsqueeze(1), x[:10]), special.zeta(2, s)],
    )


@CASES.add(lambda: both_precisions(torch.cat([extremes()[:8], torch.linspace(-25, 60, 40)])))
def bessel_functions(*operands: Tensor) -> object:
    names = ["i0", "i0e", "i1", "i1e", "spherical_bessel_j0"]
    names += [f"modified_bessel_{kind}" for kind in ("i0", "i1", "k0", "k1")]
    names += [f"scaled_modified_bessel_k{order}" for order in (0, 1)]
    return [getattr(special, name)(x) for name in names for x in operands], operands[0].i0()


@CASES.add(lambda: (torch.cat([reals(), torch.tensor([1e3, -1e3])]), integers(-3, 4, 9), flags(26)))
def rarer_activations(x: Tensor, n: Tensor, kept: Tensor) -> object:
    finite = x.nan_to_num(0.0, 10.0, -10.0)
    return (
        [F.logsigmoid(x), F.threshold(x, 0.5, 7), F.threshold(n, 1, -5), F.hardtanh(n, -1, 2)],
        [F.hardshrink(x), F.hardshrink(x, 1.5), F.softshrink(finite), F.softshrink(finite, 0)],
        [F.rrelu(x), F.rrelu(x, 0.1, 0.9), F.softsign(x), F.tanhshrink(x)],
        [f(finite) for f in (F.silu, F.mish, F.elu, F.softplus, torch.sigmoid)],
        [F.feature_alpha_dropout(x), torch.ops.aten.native_dropout_backward(x, kept, 2.0)],
    )
