"""Batch norm with `momentum=None`, whose running statistics are the mean over all batches.

PyTorch reads `num_batches_tracked` into Python, and passes one over it as the momentum. Here that
read gives NaN, and the call of `F.batch_norm` that gets it divides by the count on the tiles.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from poptile._capture.sync_norm import nearest_forward
from poptile._capture.tracer import Tracer

# These use the count for nothing else. Another `forward` might, and would then compute with NaN.
_FORWARDS = (_BatchNorm.forward.__code__, nn.SyncBatchNorm.forward.__code__)


def reads_count(tracer: Tracer, tensor: Tensor) -> bool:
    """Whether PyTorch's own batch norm is reading its count. Any other class's is refused."""
    frame = nearest_forward()
    norm = frame and frame.f_locals.get("self")
    if frame is None or not _is_cumulative(norm):
        return False
    if tensor is not tracer.held.fake(frame.f_locals["self"].num_batches_tracked):
        return False
    if frame.f_code not in _FORWARDS:
        raise tracer.refuse(
            f"with momentum=None, the forward of {type(norm).__name__} reads num_batches_tracked "
            "into Python, where it would be fixed at compile time. Give it a momentum, such as "
            "0.1, or use one of PyTorch's own batch norms"
        )
    return True


def count_for(settings: Mapping[str, Any]) -> Tensor | None:
    """The count of batches, if the momentum of this `F.batch_norm` stands for one over it."""
    frame = nearest_forward() if math.isnan(settings["momentum"]) else None
    if frame is None or frame.f_code not in _FORWARDS or not _is_cumulative(frame.f_locals["self"]):
        return None
    count: Tensor = frame.f_locals["self"].num_batches_tracked
    return count


def batch_norm(count: Tensor, x: Tensor, mean: Tensor, variance: Tensor, **settings: Any) -> Tensor:
    """Takes the arguments of `F.batch_norm` after the count."""
    # With a momentum of 1, these become the statistics of this batch.
    latest = torch.zeros_like(mean), torch.zeros_like(variance)
    settings["momentum"] = 1.0
    result = F.batch_norm(x, *latest, **settings)
    if x.numel():
        wide = torch.promote_types(mean.dtype, torch.float32)
        share = count.to(wide).reciprocal()
        with torch.no_grad():
            for running, new in zip((mean, variance), latest, strict=True):
                running.copy_(running.to(wide) * (1 - share) + new.to(wide) * share)
    return result


def _is_cumulative(norm: object) -> bool:
    is_tracking = isinstance(norm, _BatchNorm) and norm.num_batches_tracked is not None
    return is_tracking and getattr(norm, "momentum", 0) is None
