"""Non-maximum suppression, against torchvision."""

import math

import poptile
import pytest
import torch
from torch import nn
from torchvision.ops import nms

LIBRARY = torch.library.Library("poptile", "FRAGMENT")
LIBRARY.define(
    "nms_marks(Tensor boxes, Tensor scores, Tensor valid, float iou_threshold) -> (Tensor, Tensor)"
)


@torch.library.register_fake("poptile::nms_marks", lib=LIBRARY)
def _(boxes, scores, valid, iou_threshold):
    return torch.empty_like(scores, dtype=torch.int64), torch.empty_like(valid)


class Marks(nn.Module):
    def __init__(self, threshold):
        super().__init__()
        self.threshold = threshold

    def forward(self, boxes, scores, valid):
        return torch.ops.poptile.nms_marks(boxes, scores, valid, self.threshold)


def scattered(*shape):
    corners = torch.rand(*shape, 2) * 100
    return torch.cat([corners, corners + 5 + torch.rand(*shape, 2) * 30], -1)


def check(boxes, scores, threshold, valid=None, options=None):
    valid = torch.ones_like(scores, dtype=torch.bool) if valid is None else valid
    model = poptile.inferenceModel(Marks(threshold), options or poptile.Options())
    results = model(boxes, scores, valid)
    sets = [x.reshape(-1, *x.shape[scores.dim() - 1 :]) for x in (boxes, scores, valid, *results)]
    for boxes, scores, valid, order, kept in zip(*sets, strict=True):
        expected = valid.nonzero()[:, 0][nms(boxes[valid], scores[valid], threshold)]
        assert order[kept].tolist() == expected.tolist()
        assert sorted(order.tolist()) == list(range(len(order)))


@pytest.mark.parametrize("count", [1, 1000, 2051])
def test_it_keeps_the_boxes_that_torchvision_does(count):
    check(scattered(count), torch.rand(count), 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("threshold", [-0.1, 0.0, 0.2, 1 / 3, 0.5])
def test_ties_and_degenerate_boxes(threshold, dtype):
    """Small integers give ties, boxes that are empty or inside out, and ratios at the threshold."""
    boxes, scores = torch.randint(5, (20, 40, 4)).to(dtype), torch.randint(4, (20, 40)).to(dtype)
    boxes[..., 2:] += boxes[..., :2] - 1
    for odd in (math.nan, math.inf, -math.inf, -0.0):
        boxes[torch.rand(boxes.shape) < 0.02] = odd
        scores[torch.rand(scores.shape) < 0.05] = odd
    check(boxes, scores, threshold)


def test_a_chain_in_which_each_box_decides_the_next():
    boxes = torch.arange(101.0)[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 4, 1])
    check(boxes, -torch.arange(101.0), 0.5)


def test_boxes_that_are_not_valid_take_no_part_and_raise_nothing():
    boxes, scores, valid = scattered(2, 2, 90), torch.rand(2, 2, 90), torch.rand(2, 2, 90) < 0.6
    valid[0, 0] = False
    boxes[0][~valid[0]], scores[0][~valid[0]] = math.inf, math.nan
    options = poptile.Options()
    options.Precision.enableFloatingPointExceptions(True)
    check(boxes, scores, 0.3, valid, options)


def test_no_boxes():
    model = poptile.inferenceModel(Marks(0.5))
    order, kept = model(torch.zeros(0, 4), torch.zeros(0), torch.zeros(0, dtype=torch.bool))
    assert order[kept].shape == (0,)


@pytest.mark.parametrize("shape", [(5000,), (50_000,), (80, 1000)])
def test_many_boxes_fit_one_chip(shape):
    inputs = scattered(*shape), torch.rand(shape), torch.ones(shape, dtype=torch.bool)
    assert poptile.inferenceModel(Marks(0.5)).review(*inputs).report()["fits"]
