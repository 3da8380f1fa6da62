"""The layers that draw in training mode, and the judge of their distributions."""

import math

import pytest
import torch
import torch.nn.functional as F
from drawing import assert_follows, assert_frequencies, assert_moments, drawn, on_device
from suites import random_draws
from suites.case import Case, Key, Outcome, Sample
from torch import nn


@pytest.mark.parametrize("p", [0.001, 0.3, 0.9])
def test_dropout_drops_its_share_and_scales_the_rest(p):
    x = torch.randn(200, 500)
    y = drawn(nn.Dropout(p), x)
    assert_frequencies(y != 0, [p, 1 - p])
    torch.testing.assert_close(y, x * (y != 0) / (1 - p))


def test_dropout_keeps_nan():
    x = torch.full((50,), math.nan)
    assert all(y.isnan().all() for y in drawn(lambda x: (F.dropout(x), F.dropout(x, 1)), x))


def test_feature_dropout_drops_whole_channels():
    y = drawn(nn.Dropout2d(0.25), torch.ones(100, 100, 2, 3))
    assert (y == y[..., :1, :1]).all()
    assert_frequencies(y[..., 0, 0] != 0, [0.25, 0.75])


def test_alpha_dropout_keeps_the_mean_and_the_variance():
    assert_moments(drawn(nn.AlphaDropout(0.3), torch.randn(200, 500)), 0, 1)


def test_rrelu():
    x, layer = torch.randn(200, 500), nn.RReLU(0.1, 0.4)
    y = drawn(layer, x)
    assert torch.equal(y[x > 0], x[x > 0])
    slopes = (y / x)[x < 0]
    assert_moments(slopes, 0.25, 0.3**2 / 12)
    assert_follows(slopes, lambda slope: (slope - 0.1) / 0.3)
    assert torch.equal(on_device(layer.eval())(x), layer(x))


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda: nn.LSTM(3, 4, 3, dropout=0.4, bidirectional=True), [(2, 2, 3)]),
        (lambda: nn.MultiheadAttention(4, 2, dropout=0.4), [(3, 2, 4)] * 3),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.3), [(3, 2, 4)]),
        (lambda: nn.FeatureAlphaDropout(0.4), [(3, 4, 5)]),
        (lambda: nn.FractionalMaxPool2d(2, output_size=3), [(1, 2, 7, 8)]),
    ],
)
def test_a_layer_has_pytorchs_distribution(make, shapes):
    sample = Sample(make(), [torch.randn(shape) for shape in shapes])
    verdict = random_draws.check(Case(Key("", "", ""), list, random_draws.check), sample)
    assert verdict.outcome is Outcome.PASS, verdict.reason
    assert random_draws.BY_DISTRIBUTION in verdict.allowances


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (F.dropout, lambda x: F.dropout(x) * 1.001),
        (F.dropout, lambda x: 2.0 * (torch.rand_like(x) < 0.45)),
        (F.dropout, F.dropout1d),
        (torch.randn_like, lambda x: torch.randn_like(x) * 1.1),
        (torch.randn_like, lambda x: torch.randn_like(x[0]).expand_as(x)),
        (torch.randn_like, lambda x: (torch.rand_like(x) - 0.5) * 12**0.5),
    ],
)
def test_the_judge_tells_distributions_apart(right, wrong):
    x = torch.ones(random_draws.RUNS, 25, 20)
    assert random_draws.difference(right(x), right(x)) is None
    assert random_draws.difference(wrong(x), right(x)) is not None
