"""Batch norm with `momentum=None` averages over all the batches that it has seen."""

import copy

import poptile
import pytest
import torch
from capturing import Call, refusal
from torch import nn
from torch.testing import assert_close


def with_loss(norm):
    return Call(
        lambda self, x: poptile.identity_loss(self.layers(x).sin(), "mean"),
        layers=nn.Sequential(nn.Linear(3, 4, bias=False), norm),
    )


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.SyncBatchNorm])
@pytest.mark.parametrize("iterations", [1, 3])
def test_training_follows_pytorch(kind, iterations):
    model = with_loss(kind(4, momentum=None))
    reference = copy.deepcopy(model)
    options = poptile.Options().deviceIterations(iterations)
    training = poptile.trainingModel(model, options, torch.optim.SGD(model.parameters(), 0.1))
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    for batches in torch.randn(3, iterations, 5, 3) * 2 + 1:
        training(batches.flatten(0, 1))
        for batch in batches:
            optimizer.zero_grad()
            reference(batch).backward()
            optimizer.step()
        assert_close(model.state_dict(), reference.state_dict())
    assert model.layers[1].num_batches_tracked == 3 * iterations


def test_statistics_that_span_replicas():
    norm, reference = nn.SyncBatchNorm(3, momentum=None), nn.BatchNorm1d(3, momentum=None)
    model = with_loss(nn.Identity())
    model.layers = nn.Sequential(norm)
    options = poptile.Options().replicationFactor(2)
    training = poptile.trainingModel(model, options, torch.optim.SGD(model.parameters(), 0.0))
    for x in torch.randn(3, 8, 3):
        training(x)
        reference(x)
    assert_close(norm.state_dict(), reference.state_dict())


def test_another_forward_that_reads_the_count_is_refused_with_the_cause():
    class Clamped(nn.BatchNorm1d):
        def forward(self, x):
            self.num_batches_tracked.add_(1)
            return x * max(0.1, 1 / float(self.num_batches_tracked))

    message = refusal(Clamped(3, momentum=None), torch.ones(2, 3))
    assert "momentum=None, the forward of Clamped" in message and "Give it a momentum" in message
