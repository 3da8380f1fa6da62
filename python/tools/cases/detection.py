"""torchvision's ops."""

import torch
from torch import Tensor
from torchvision import ops  # type: ignore[import-untyped]

from cases.harness import Cases, normal

CASES = Cases()


@CASES.add(lambda: (normal(2, 3, 6, 9), normal(5, 2) * 4 + 3, normal(5, 2).abs() * 8))
def regions_of_interest(x: Tensor, corners: Tensor, sizes: Tensor) -> object:
    boxes = torch.cat([corners, corners + sizes], 1)
    pooled = ops.roi_pool(x, [boxes], (2, 3), 0.5)
    return pooled, [
        ops.roi_align(x, [boxes[:2], boxes[2:]], (2, 3), 0.5, ratio, aligned)
        for ratio, aligned in ((-1, False), (2, True))
    ]


@CASES.add(lambda: (normal(30, 2) * 4, normal(30, 2).abs() * 8, normal(30)))
def suppression(corners: Tensor, sizes: Tensor, scores: Tensor) -> object:
    boxes = torch.cat([corners, corners + sizes], 1)
    return ops.nms(boxes, scores, 0.2), ops.nms(boxes[scores > 0], scores[scores > 0], 0.2)


@CASES.add(
    lambda: (normal(2, 4, 5, 6), normal(2, 24, 3, 4), normal(6, 2, 3, 2), normal(2, 12, 3, 4))
)
def deformable_convolutions(x: Tensor, offset: Tensor, weight: Tensor, mask: Tensor) -> object:
    return [
        ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 0), (1, 2), factors)
        for bias, factors in ((None, None), (weight[:, 0, 0, 0], mask))
    ]
