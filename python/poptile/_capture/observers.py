"""The fused observer of `torch.ao.quantization`, in ops that compile.

PyTorch's op follows the range of its input, chooses a scale and a zero point for that, and rounds.
"""

from __future__ import annotations

import torch
from torch import Tensor

from poptile._errors import Error

# PyTorch takes no smaller scale, and gives a range of nothing the other one.
_LEAST_SCALE, _SCALE_OF_NOTHING = 6.1e-5, 0.1


def observe_and_quantize(
    input: Tensor,
    observer_on: Tensor,
    fake_quant_on: Tensor,
    running_min: Tensor,
    running_max: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    averaging_const: float,
    quant_min: int,
    quant_max: int,
    ch_axis: int,
    per_row_fake_quant: bool = False,
    symmetric_quant: bool = False,
) -> Tensor:
    """`torch.fused_moving_avg_obs_fake_quant`."""
    rows = input.detach().movedim(ch_axis, 0) if per_row_fake_quant else input.detach()[None]
    if running_min.numel() != len(rows):
        raise Error("an observer has yet to size its buffers; call the model once on the CPU first")
    is_observing, is_rounding = (flag.reshape(()) != 0 for flag in (observer_on, fake_quant_on))
    extremes = rows.reshape(len(rows), -1).float().aminmax(dim=1)
    for running, found in zip((running_min, running_max), extremes, strict=True):
        found = found.reshape(running.shape)
        moved = torch.where(running.isinf(), found, running + averaging_const * (found - running))
        running.copy_(torch.where(is_observing, moved, running))
    chosen = _parameters(running_min, running_max, quant_min, quant_max, symmetric_quant)
    for old, new in zip((scale, zero_point), chosen, strict=True):
        old.copy_(torch.where(is_rounding, new.reshape(old.shape).to(old.dtype), old))
    if per_row_fake_quant:
        rounded = torch.fake_quantize_per_channel_affine(
            input, scale, zero_point, ch_axis % input.dim(), quant_min, quant_max
        )
    else:
        rounded = torch.fake_quantize_per_tensor_affine(
            input, scale, zero_point, quant_min, quant_max
        )
    return torch.where(is_rounding, rounded, input)


def _parameters(
    least: Tensor, most: Tensor, first: int, last: int, is_symmetric: bool
) -> tuple[Tensor, Tensor]:
    """The scale and the zero point that put `least`, `most` and 0 on steps `first` to `last`."""
    steps = last - first
    is_centred = (least < 0) & (most > 0) & is_symmetric
    below, above = -(steps // 2 + 1), max(steps // 2, 1)
    step = torch.maximum(least / below, most / above)
    least = torch.where(is_centred, step * below, least.clamp(max=0)).double()
    most = torch.where(is_centred, step * above, most.clamp(min=0)).double()
    scale = ((most - least) / steps).float()
    scale = torch.where(scale.reciprocal().isinf(), _SCALE_OF_NOTHING, scale)
    low, high = least / scale, most / scale
    # Both ends give the same zero point, unless the range is empty.
    zero_point = torch.where(abs(first) - low < abs(last) + high, first - low, last - high)
    zero_point = torch.where(is_centred, (first + last) / 2, zero_point)
    return scale.clamp(min=_LEAST_SCALE), zero_point.clamp(first, last).round()
