"""Resizing, and sampling at a grid."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cases.harness import UNDECOMPOSED, Cases, normal

CASES = Cases()
aten = torch.ops.aten


@CASES.add(lambda: (normal(1, 2, 3, 4, 7),))
def nearest_resizing(volume: Tensor) -> object:
    return [
        F.interpolate(x, size, scale, mode)
        for x in (volume[:, 0, 0], volume[:, 0], volume)
        for mode in ("nearest", "nearest-exact")
        for size, scale in ((5, None), (None, 1.7), (None, 2.0))
    ]


@CASES.add(lambda: (normal(1, 2, 3, 4, 7),))
def smooth_resizing(volume: Tensor) -> object:
    image = volume[:, 0]
    modes = {"linear": image[:, 0], "bilinear": image, "bicubic": image, "trilinear": volume}
    return [
        F.interpolate(x, size, scale, mode, corners)
        for mode, x in modes.items()
        for size, scale, corners in ((5, None, True), (None, 1.7, False))
    ]


@CASES.add(lambda: (normal(1, 2, 5, 17),))
def antialiased_resizing(x: Tensor) -> object:
    return [
        F.interpolate(x, size, scale, mode, antialias=True)
        for mode in ("bilinear", "bicubic", "lanczos")
        for size, scale in (((8, 3), None), (None, 0.7))
    ]


@CASES.add(lambda: (normal(1, 2, 3, 4, 7),), UNDECOMPOSED)
def resizing_by_kernel(volume: Tensor) -> object:
    """With scales that differ from the ratios of the sizes, which only some kernels disregard."""
    line, image = volume[:, 0, 0], volume[:, 0]
    smooth = aten.upsample_bilinear2d, aten.upsample_bicubic2d, aten._upsample_lanczos2d_aa
    filtered = aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa
    return (
        [f(line, [7], 1.1) for f in (aten.upsample_nearest1d, aten._upsample_nearest_exact1d)],
        [
            f(x, [4, width], 1.2, width / 7 + 0.1)
            for f in (aten.upsample_nearest2d, aten._upsample_nearest_exact2d)
            for x, width in ((image, 14), (image, 130), (image.double(), 23))
        ],
        [f(volume, [2, 8, 3]) for f in (aten.upsample_nearest3d, aten._upsample_nearest_exact3d)],
        [f(image, [4, 5], False, 1.2, 0.8) for f in smooth + filtered],
        aten.upsample_linear1d(line, [1], True),
        aten.upsample_trilinear3d(volume, [3, 5, 2], False, 1.2),
    )


@CASES.add(lambda: (normal(2, 3, 2, 4, 5), normal(2, 2, 3, 4, 3) * 1.5))
def grid_sampling(volume: Tensor, grid: Tensor) -> object:
    image, points = volume[:, :, 0], grid[:, 0, :, :, :2]
    return (
        [
            F.grid_sample(image, points, mode, padding, corners)
            for mode in ("bilinear", "nearest", "bicubic")
            for padding, corners in (("zeros", False), ("border", True), ("reflection", False))
        ],
        F.grid_sample(volume, grid, "bilinear", "reflection", True),
        torch.grid_sampler_2d(image[:, :, :1], points, 0, 2, True),
        torch.grid_sampler_3d(volume, grid, 1, 0, False),
    )


# PyTorch cannot decompose it.
@CASES.add(lambda: (normal(2, 3, 4),), UNDECOMPOSED)
def affine_grids(theta: Tensor) -> object:
    return (
        F.affine_grid(theta[:, :2, :3], [2, 1, 3, 4], True),
        F.affine_grid(theta, [2, 1, 1, 3, 4], False),
    )
