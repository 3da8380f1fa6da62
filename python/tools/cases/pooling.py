"""Pooling with indices, with uneven windows, and backwards."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cases.harness import Cases, extremes, integers, normal

CASES = Cases()
aten = torch.ops.aten


def with_ties() -> Tensor:
    """Few values, among them both zeros, infinities and NaN."""
    return extremes()[integers(0, 13, 2, 3, 6, 7)]


@CASES.add(lambda: (with_ties(),))
def pooling_with_indices(x: Tensor) -> object:
    def image(x: Tensor) -> object:
        return F.max_pool2d_with_indices(x, (3, 2), (2, 1), (1, 1), (1, 2), True)

    return (
        (image(x), image(x.double()), image(x[0].half()), image(x.nan_to_num(0, 9, -9).long())),
        F.max_pool1d_with_indices(x[0], [3], [2], [1]),
        F.max_pool3d_with_indices(x, [2] * 3, [2] * 3, [1] * 3),
        (
            F.adaptive_max_pool1d_with_indices(x[0], [4]),
            F.adaptive_max_pool2d_with_indices(x, (4, 9)),
        ),
        (F.adaptive_max_pool2d_with_indices(x, (3, 1)), F.adaptive_max_pool3d_with_indices(x, 2)),
    )


@CASES.add(lambda: (normal(2, 3, 6, 7), torch.rand(2, 3, 3)))
def fractional_pooling_and_unpooling(x: Tensor, samples: Tensor) -> object:
    values, indices = F.max_pool2d_with_indices(x, [3, 3], [2, 2], [1, 1])
    blocks, places = F.max_pool3d_with_indices(x, [2] * 3)
    return (
        aten.fractional_max_pool2d(x, [2, 3], [4, 3], samples[..., :2]),
        aten.fractional_max_pool3d(x, [1, 2, 2], [2, 1, 4], samples[:1, :2]),
        F.max_unpool2d(values, indices, [3, 3], [2, 2], [1, 1], (6, 7)),
        F.max_unpool3d(blocks, places, [2] * 3, output_size=(3, 6, 7)),
    )


@CASES.add(lambda: (normal(2, 3, 6, 7),))
def uneven_averages(x: Tensor) -> object:
    return (
        [F.adaptive_avg_pool1d(x[0], 5), F.adaptive_avg_pool2d(x, (4, 9))],
        [F.adaptive_avg_pool3d(x, (2, 6, 3)), F.adaptive_avg_pool2d(x[:0], 4)],
        [F.avg_pool2d(x, 3, 2, 1, True, False, 5), F.avg_pool3d(x, 2, divisor_override=-3)],
        [F.avg_pool2d((x * 9).long(), 3, 2, 1, True, False), F.avg_pool2d(x.half(), 2)],
    )


@CASES.add(lambda: (normal(2, 3, 6, 7),))
def pooling_gradients(x: Tensor) -> object:
    def average(*geometry: object) -> object:
        return aten.avg_pool2d_backward(aten.avg_pool2d(x, *geometry).sin(), x, *geometry)

    window = [3, 3], [2, 1], [1, 1], [1, 2], True
    values, indices = aten.max_pool2d_with_indices(x, *window)
    return (
        average([3, 2], [2, 3], [1, 1], True, False, None),
        average([2, 4], [2, 1], [0, 2], False, True, 3),
        aten.max_pool2d_with_indices_backward(values.sin(), x, *window, indices),
        aten._adaptive_avg_pool2d_backward(F.adaptive_avg_pool2d(x, (4, 9)).sin(), x),
    )
