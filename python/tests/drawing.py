"""What the tests of random ops share. Each bound fails a faultless op about once in a million."""

import math

import poptile
import torch
from capturing import plain
from torch import nn

DEVIATIONS = 5


def seeded(seed=1):
    return poptile.Options().randomSeed(seed)


def on_device(model, options=None):
    model = model if isinstance(model, nn.Module) else plain(model)
    return poptile.inferenceModel(model, options or seeded())


def drawn(function, *inputs):
    """One call's results. A function without inputs gets one to ignore."""
    if inputs:
        return on_device(function)(*inputs)
    return on_device(lambda _: function())(torch.zeros(1))


def assert_mean(values, mean):
    values = values.double().flatten()
    assert abs(values.mean() - mean) <= DEVIATIONS * values.std() / math.sqrt(len(values))


def assert_moments(values, mean, variance):
    assert_mean(values, mean)
    assert_mean((values.double() - mean) ** 2, variance)


def assert_follows(values, cdf):
    """Kolmogorov's test."""
    levels, count = cdf(values.double().flatten().sort().values), values.numel()
    distance = (levels - (torch.arange(count) + 0.5) / count).abs().max()
    assert distance <= math.sqrt(math.log(2e6) / (2 * count))


def assert_frequencies(values, chances):
    """Pearson's test that each value `i` has the chance `chances[i]`."""
    chances = torch.as_tensor(chances, dtype=torch.float64)
    counts = torch.bincount(values.long().flatten(), minlength=len(chances))
    assert len(counts) == len(chances)
    assert not counts[chances == 0].any()
    counts, expected = counts[chances > 0], chances[chances > 0] * values.numel()
    statistic = ((counts - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2), statistic / 2) > 1e-6


def assert_uncorrelated(rows):
    rows = torch.stack([row.double().flatten() for row in rows])
    correlations = torch.corrcoef(rows) - torch.eye(len(rows))
    assert correlations.abs().max() <= DEVIATIONS / math.sqrt(rows.shape[1])
