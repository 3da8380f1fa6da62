"""Random ops. Their draws are not PyTorch's, so each result is one that every draw gives."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cases.harness import UNDECOMPOSED, Cases, normal

CASES = Cases()
aten = torch.ops.aten


def within(x: Tensor, low: float, high: float) -> Tensor:
    """All true, in the shape of `x`."""
    return (x >= low) & (x < high)


def described(x: Tensor, low: float, high: float) -> list[Tensor]:
    """The range, the type, and that the elements differ."""
    return [within(x, low, high), torch.zeros_like(x), x.min() < x.max()]


def either(x: Tensor, one: Tensor | float, other: Tensor | float) -> Tensor:
    return ((x - one).abs() < 1e-4) | ((x - other).abs() < 1e-4)


@CASES.add(lambda: (normal(8, 9),))
def continuous_draws(x: Tensor) -> object:
    half, std = x.half(), x.abs()
    return [
        described(torch.rand(3, 40), 0, 1),
        described(torch.rand_like(half), 0, 1),
        described(x.clone().uniform_(-3, -2), -3, -2),
        described(torch.randn(50, dtype=torch.float64), -10, 10),
        described(torch.randn_like(x, dtype=torch.bfloat16), -8, 8),
        described(torch.normal(100.0, 0.5, (4, 5)), 96, 104),
        described(x.clone().normal_(50), 42, 58),
        described(x.clone().normal_(), -8, 8),
        described(torch.normal(x, 0.125) - x, -1, 1),
        [(torch.normal(x[0], std) - x[0]).abs() < 8 * std, torch.normal(3.0, std * 0)],
        described(x.clone().exponential_(4), 0, 12),
        described(half.clone().exponential_().log(), -17, 4),
        described(x.clone().log_normal_(2, 0.125), 2.7, 20.1),
        described(x.clone().cauchy_(5, 1e-9), 4, 6)[:2],
        [torch.rand(()) < 1, torch.randn(0, 3)],
    ]


@CASES.add(lambda: (normal(8, 9),))
def discrete_draws(x: Tensor) -> object:
    small, sure = x.to(torch.int8), (x > 0).float()
    one_each = F.one_hot(x.argmax(1), 9).float()
    return [
        described(torch.randint(7, (3, 40)), 0, 7),
        described(torch.randint(-(2**40), -5, (30,)), -(2**40), -5),
        described(torch.randint_like(x, 4), 0, 4),
        described(torch.randint_like(x, -3, 3, dtype=torch.int16), -3, 3),
        [torch.randperm(33).sort().values, torch.randperm(5, dtype=torch.float32).sum()],
        [torch.bernoulli(sure), torch.bernoulli(x, 1.0), small.clone().bernoulli_(sure[0])],
        described(x.clone().bernoulli_(), 0, 2),
        described(small.long().geometric_(0.5), 1, 70),
        [torch.multinomial(one_each, 1), torch.multinomial(one_each, 3, replacement=True)],
        torch.multinomial(x[0].exp(), 9).sort().values,
    ]


@CASES.add(lambda: (normal(8, 9),), UNDECOMPOSED)
def draws_of_distributions(x: Tensor) -> object:
    shape, share = x.abs() + 0.5, x.sigmoid()
    counts = torch.poisson(shape * 8)
    # PyTorch only approximates the gradients.
    slopes = [
        torch._standard_gamma_grad(shape, shape + x / 8),
        torch._dirichlet_grad(share, shape, shape + 2),
    ]
    return [
        described(torch._standard_gamma(shape), 1e-38, 40),
        torch._sample_dirichlet(shape).sum(1),
        [described(counts, 0, 90), counts.frac(), torch.poisson(x * 0)],
        described(torch.binomial(torch.full_like(x, 50), share), 0, 51),
        torch.binomial(counts * 0 + 7, (x > 0).float()),
        [torch._is_all_true(slope > 0) for slope in slopes],
        [torch._is_any_true(x > 0), torch._is_any_true(x[:0] > 0), torch._is_all_true(x > 0)],
    ]


# PyTorch cannot export the overload `from`, which is a keyword of Python.
@CASES.add(lambda: (normal(8, 9),), ("model.pt",))
def random_in_place(x: Tensor) -> object:
    return [
        described(x.to(torch.int16).random_(), 0, 2**15 - 0.5),
        described(x.clone().random_(5), 0, 5),
        described(x.long().random_(-9, -2), -9, -2),
    ]


@CASES.add(lambda: (normal(6, 8, 3),))
def dropouts_in_training(x: Tensor) -> object:
    kept, mask = torch.native_dropout(x, 0.75, True)
    is_dropped = F.dropout1d(x, 0.5) == 0
    in_place = x.clone()
    F.dropout(in_place, 0.5, inplace=True)
    # At p = 0.5, the gain is 0.88640 and the shifts are ±0.77919.
    alphas = [F.alpha_dropout(x, 0.5, True), F.feature_alpha_dropout(x, 0.5, True)]
    noise = torch.zeros_like(x)
    leaked = aten.rrelu_with_noise(x, noise, 0.25, 0.5, True)
    return [
        [either(F.dropout(x, 0.2), 0, x * 1.25), kept - x * mask * 4],
        [either(in_place, 0, x * 2), (in_place == 0).any()],
        is_dropped.all(2) == is_dropped.any(2),
        [either(y, -0.77919, x * 0.88640 + 0.77919) for y in alphas],
        [F.dropout(x, 1.0), F.alpha_dropout(x, 1.0, True), torch.native_dropout(x, 0.5, False)],
        [within(F.rrelu(-x.abs(), 0.25, 0.5, True) / -x.abs(), 0.24, 0.51), leaked - x * noise],
        F.rrelu(x.abs(), training=True, inplace=True),
        F.gumbel_softmax(x, hard=True).sum(2),
    ]


@CASES.add(lambda: (normal(2, 2, 5, 4),), UNDECOMPOSED)
class DropoutWithinLayers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(4, 3, num_layers=2, dropout=1.0)

    def forward(self, x: Tensor) -> object:
        output, weights = aten._scaled_dot_product_attention_math(x, x, x, None, 0.5)
        return (
            F.scaled_dot_product_attention(x, x, x, dropout_p=1.0),
            output - weights @ x,
            self.gru.train()(x[0]),
            F.fractional_max_pool2d(torch.ones_like(x), 2, (3, 2)),
        )
