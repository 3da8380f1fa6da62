"""Non-maximum suppression, against torchvision."""

import math

import poptile
import pytest
import torch
from torch import nn
from torchvision.ops import batched_nms, nms


class Suppression(nn.Module):
    def __init__(self, threshold):
        super().__init__()
        self.threshold = threshold

    def forward(self, boxes, scores, valid=None):
        if valid is None:
            return nms(boxes, scores, self.threshold)
        return nms(boxes[valid], scores[valid], self.threshold)


def scattered(*shape):
    corners = torch.rand(*shape, 2) * 100
    return torch.cat([corners, corners + 5 + torch.rand(*shape, 2) * 30], -1)


def check(boxes, scores, threshold, valid=None, options=None):
    """The last axis of the scores is one call's."""
    module = Suppression(threshold)
    model = poptile.inferenceModel(module, options or poptile.Options())
    given = [boxes, scores] if valid is None else [boxes, scores, valid]
    sets = [x.reshape(scores.shape[:-1].numel(), *x.shape[scores.dim() - 1 :]) for x in given]
    for inputs in zip(*sets, strict=True):
        assert torch.equal(model(*inputs), module(*inputs))


@pytest.mark.parametrize("count", [0, 1, 1000, 2051])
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


@pytest.mark.parametrize("count", [5000, 50_000])
def test_many_boxes_fit_one_chip(count):
    review = poptile.inferenceModel(Suppression(0.5)).review(scattered(count), torch.rand(count))
    assert review.report()["fits"]


class LastStep(nn.Module):
    def forward(self, boxes, scores, labels):
        likely = torch.where(scores > 0.3)[0]
        boxes, scores, labels = boxes[likely], scores[likely], labels[likely]
        kept = batched_nms(boxes, scores, labels, 0.4)[:100]
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}


@pytest.mark.parametrize("count", [60, 1600])
def test_a_detectors_last_step(count):
    model = poptile.inferenceModel(LastStep())
    for top in (1.0, 0.31, 0.2):
        inputs = scattered(count), torch.rand(count) * top, torch.randint(5, (count,))
        torch.testing.assert_close(model(*inputs), LastStep()(*inputs), rtol=0, atol=0)
