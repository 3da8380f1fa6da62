"""Transposed convolutions, the gradients of convolutions, and windows as columns."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cases.harness import EXPORTED, Cases, normal

CASES = Cases()


@CASES.add(lambda: (normal(2, 4, 4, 5), normal(4, 3, 3, 4), normal(6)))
def transposed_convolutions(x: Tensor, w: Tensor, bias: Tensor) -> object:
    line, taps, volume, cube = x[:, :, 0], w[:, :, 0], x.unsqueeze(2), w.unsqueeze(2)
    image = F.conv_transpose2d
    return (
        [image(x, w), image(x, w, bias[:3], 2, 1, 1), image(x[0], w, bias, (3, 2), groups=2)],
        # Padding that crops whole windows, strides that leave gaps, and taps that skip phases.
        [image(x, w, None, 2, (4, 5)), image(x, w, None, 5, 0, (4, 0)), image(x[:0], w, None, 2)],
        [image(x, w, None, (2, 4), 1, (2, 1), 1, (3, 6)), image(x, w[:, :, :1, :1], None, 2, 1)],
        [F.conv_transpose1d(line, taps, None, 1, 2, 1, 4, 2), image(x.long(), w.long(), None, 2)],
        F.conv_transpose3d(volume, cube.expand(4, 3, 2, 3, 4), bias[3:], (2, 1, 3), (0, 1, 2), 0),
        torch.conv_tbc(line.reshape(5, 2, 4), taps.reshape(4, 4, 3), bias[:3], 2),
    )


@CASES.add(lambda: (normal(2, 4, 7, 8), normal(4, 2, 3, 2)), EXPORTED)
def convolution_gradients(x: Tensor, w: Tensor) -> object:
    def gradients(x: Tensor, w: Tensor, *geometry: object) -> object:
        dy = torch.ops.aten.convolution(x, w, None, *geometry).sin()
        return torch.ops.aten.convolution_backward(dy, x, w, [dy.shape[1]], *geometry, [True] * 3)

    pointwise, only_weight = ([1, 1], [0, 0], [1, 1], False, [0, 0], 2), [False, True, False]
    return (
        gradients(x, w, [2, 3], [1, 0], [1, 2], False, [0, 0], 2),
        gradients(x[:, :2], w[:, :, :1, :1], [2, 2], [0, 0], [1, 1], False, [0, 0], 1),
        gradients(x, w, [2, 1], [1, 1], [1, 3], True, [1, 2], 2),
        gradients(x[:, :, 0], w[:, :1, :, 0], [1], [4], [1], False, [0], 4),
        torch.ops.aten.convolution_backward(x, x, w[..., :1, :1], None, *pointwise, only_weight)[1],
    )


@CASES.add(lambda: (normal(2, 3, 6, 7), normal(1, 1, 1, 40)))
def columns(x: Tensor, line: Tensor) -> object:
    def there_and_back(x: Tensor, *geometry: tuple[int, int]) -> object:
        patches = F.unfold(x, *geometry)
        return patches, F.fold(patches.sin(), x.shape[-2:], *geometry)

    return (
        there_and_back(x, (3, 2), (1, 2), (1, 2), (2, 1)),
        there_and_back(x[0], (2, 2), (1, 2), (0, 0), (2, 4)),
        there_and_back(line, (1, 20)),
    )
