"""Each random op has its distribution."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from capturing import refusal
from drawing import (
    assert_follows,
    assert_frequencies,
    assert_mean,
    assert_moments,
    drawn,
    on_device,
    seeded,
)
from torch import distributions as D

SHAPE = (200, 500)


def empty(dtype=torch.float32):
    return torch.empty(SHAPE, dtype=dtype)


CONTINUOUS = {
    "rand": (lambda t: torch.rand(SHAPE, dtype=t), D.Uniform(0, 1)),
    "uniform": (lambda t: empty(t).uniform_(-3, 5), D.Uniform(-3, 5)),
    "randn": (lambda t: torch.randn(SHAPE, dtype=t), D.Normal(0, 1)),
    "normal": (lambda t: torch.normal(2, 3, SHAPE, dtype=t), D.Normal(2, 3)),
    "normal_": (lambda t: empty(t).normal_(4), D.Normal(4, 1)),
    "normal of a mean": (lambda t: torch.normal(empty(t).fill_(4), 2), D.Normal(4, 2)),
    "normal of a std": (lambda t: torch.normal(1, empty(t).fill_(4)), D.Normal(1, 4)),
    "exponential": (lambda t: empty(t).exponential_(2.5), D.Exponential(2.5)),
    "log_normal": (lambda t: empty(t).log_normal_(1, 0.5), D.LogNormal(1, 0.5)),
    "cauchy": (lambda t: empty(t).cauchy_(1, 2), D.Cauchy(1, 2)),
}


@pytest.mark.parametrize("name", CONTINUOUS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_continuous_distribution(name, dtype):
    function, distribution = CONTINUOUS[name]
    values = drawn(lambda: function(dtype))
    assert (values.dtype, values.shape) == (dtype, SHAPE)
    assert_follows(values, distribution.cdf)
    if name != "cauchy":
        assert values.isfinite().all()
        assert_moments(values, distribution.mean, distribution.variance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_uniform_never_reaches_its_upper_bound(dtype):
    step = torch.finfo(dtype).eps
    unit, narrow = drawn(lambda: (empty(dtype).uniform_(), empty(dtype).uniform_(1, 1 + 4 * step)))
    assert unit.min() >= 0
    assert unit.max() < 1
    assert_frequencies((narrow - 1) / step, [0.25] * 4)


def test_the_tails_of_normal_and_exponential():
    shape = (1000, 1000)
    z, time = drawn(lambda: (torch.randn(shape), torch.empty(shape).exponential_()))
    assert_mean(z.abs() > 3.5, math.erfc(3.5 / math.sqrt(2)))
    assert_mean(time > 8, math.exp(-8))
    assert_mean(time < 3e-4, -math.expm1(-3e-4))
    assert time.min() > 0


@pytest.mark.parametrize(
    ("function", "chances"),
    [
        (lambda: torch.randint(7, SHAPE), [1 / 7] * 7),
        (lambda: torch.randint_like(empty(), -8, 8) + 8, [1 / 16] * 16),
        (lambda: empty(torch.bool).random_(), [0.5] * 2),
        (lambda: empty(torch.int8).random_(), [1 / 128] * 128),
        (lambda: empty(torch.bfloat16).random_(), [1 / 257] * 257),
        (lambda: empty(torch.uint8).random_(250, None) - 250, [1 / 6] * 6),
        (lambda: (empty(torch.int64).random_(-(2**63), None) >> 61) + 4, [1 / 8] * 8),
        (lambda: empty().fill_(0.1).bernoulli_(), [0.5, 0.5]),
        (lambda: empty().bernoulli_(0.001), [0.999, 0.001]),
        (lambda: torch.bernoulli(empty(torch.float16).fill_(0.25)), [0.75, 0.25]),
        (lambda: empty().geometric_(0.5).clamp(max=4), [0, 1 / 2, 1 / 4, 1 / 8, 1 / 8]),
        (lambda: empty(torch.int64).geometric_(0.1).clamp(max=3), [0, 0.1, 0.09, 0.81]),
    ],
)
def test_a_discrete_distribution(function, chances):
    assert_frequencies(drawn(function), chances)


@pytest.mark.parametrize(("low", "part"), [(0, 2**30), (0, 2**61), (-(2**63), 5 * 2**60 + 1)])
def test_a_wide_range_of_integers_is_even_in_its_high_and_low_digits(low, part):
    values = drawn(lambda: torch.randint(low, low + 3 * part, SHAPE))
    thirds = sum((values >= low + count * part).long() for count in (1, 2, 3))
    assert_frequencies(thirds, [1 / 3] * 3)
    assert_frequencies(values % 24, [1 / 24] * 24)


def test_each_permutation_is_as_likely():
    orders = seeded().deviceIterations(2400)
    found = on_device(lambda _: torch.randperm(4)[None], orders)(torch.zeros(2400))
    known = list(itertools.permutations(range(4)))
    assert_frequencies(torch.tensor([known.index(tuple(x)) for x in found.tolist()]), [1 / 24] * 24)
    assert torch.equal(drawn(lambda: torch.randperm(5000)).sort().values, torch.arange(5000))


@pytest.mark.parametrize("scale", [1, 1e-30, 5e37])
def test_multinomial(scale):
    def draws(weights):
        rows = weights.expand(20_000, -1)
        return weights.multinomial(50_000, True), rows.multinomial(1), rows.multinomial(2)

    p = torch.tensor([0, 0.1, 0.6, 0, 0.3, 0])
    repeated, single, pairs = drawn(draws, p * 10 * scale)
    assert_frequencies(repeated, p)
    assert_frequencies(single, p)
    of_pairs = (p[:, None] * p / (1 - p[:, None])).fill_diagonal_(0)
    assert_frequencies(pairs[:, 0] * 6 + pairs[:, 1], of_pairs.flatten())


def test_gumbel_softmax_chooses_by_the_softmax():
    logits = torch.tensor([0.0, 1.0, -1.0])
    chosen = drawn(lambda x: F.gumbel_softmax(x.expand(20_000, 3), hard=True), logits)
    assert_frequencies(chosen.argmax(1), logits.softmax(0))


@pytest.mark.parametrize(
    ("function", "values", "why"),
    [
        (lambda x: x.multinomial(1), [1, -1], "negative, infinite or NaN"),
        (lambda x: x.multinomial(2), [1, math.nan], "negative, infinite or NaN"),
        (lambda x: x.multinomial(3, True), [1, math.inf], "negative, infinite or NaN"),
        (lambda x: x.multinomial(3, True), [[1, 1], [0, 0]], "weights of a distribution are 0"),
        (torch.bernoulli, [0.5, 1.5], "from 0 to 1"),
        (torch.bernoulli, [math.nan], "from 0 to 1"),
        (lambda x: torch.normal(0, x), [1, -1], "`std`"),
        (lambda x: x.char().random_(200), [1], "does not fit i8"),
        (lambda x: x.half().random_(5000), [1], "does not hold each integer"),
    ],
)
def test_bad_parameters_are_errors(function, values, why):
    assert why in refusal(function, torch.tensor(values, dtype=torch.float32))
