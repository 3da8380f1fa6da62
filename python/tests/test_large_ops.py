"""Ops that are far larger than a tile, on one `mk2`. They run if `POPTILE_ALL_MODELS` is set."""

import os

import poptile
import pytest
import torch
from capturing import plain
from torch import nn

pytestmark = pytest.mark.skipif(not os.environ.get("POPTILE_ALL_MODELS"), reason="they are slow")

NODES, EDGES, FEATURES = 170_000, 1_200_000, 16
VALUES = 128_000


def on_mk2(model, *inputs):
    model = model if isinstance(model, nn.Module) else plain(model)
    return poptile.inferenceModel(model.eval(), poptile.Options().target("mk2"))(*inputs)


def by_index_add(x, source, target):
    return torch.zeros_like(x).index_add_(0, target, x[source])


def by_scatter_add(x, source, target):
    messages = x.index_select(0, source)
    return torch.zeros_like(x).scatter_add_(0, target[:, None].expand_as(messages), messages)


@pytest.mark.parametrize("layer", [by_index_add, by_scatter_add])
def test_a_graph_layer(layer):
    inputs = torch.randn(NODES, FEATURES), *torch.randint(NODES, (2, EDGES))
    torch.testing.assert_close(on_mk2(layer, *inputs), layer(*inputs))


def test_top_k():
    # The values are distinct, so the indices are too.
    x = torch.randperm(VALUES).float()
    torch.testing.assert_close(on_mk2(lambda x: x.topk(50), x), x.topk(50), rtol=0, atol=0)


def test_sort():
    x = torch.randn(VALUES)
    found = on_mk2(lambda x: x.sort(stable=True), x)
    torch.testing.assert_close(found, x.sort(stable=True), rtol=0, atol=0)


def test_cumsum():
    # Probabilities, as in sampling from a vocabulary.
    x = torch.randn(VALUES).softmax(0)
    torch.testing.assert_close(on_mk2(lambda x: x.cumsum(0), x), x.cumsum(0))


def test_a_convolution_in_3d():
    model, x = nn.Conv3d(8, 8, 3, padding=1), torch.randn(1, 8, 96, 96, 96)
    with torch.no_grad():
        torch.testing.assert_close(on_mk2(model, x), model(x))
