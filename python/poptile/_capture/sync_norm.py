"""`nn.SyncBatchNorm`, whose statistics span the batches of several replicas.

Without a process group, that module falls back on `F.batch_norm`. So the call is taken there.
"""

from __future__ import annotations

import sys
from types import FrameType

from torch import Tensor, nn

from poptile._capture.tracer import Tracer


def nearest_forward() -> FrameType | None:
    """The frame of the innermost `forward` that is running."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "forward":
        frame = frame.f_back
    return frame


def is_synchronized(tracer: Tracer) -> bool:
    """Whether this call of `F.batch_norm` is one that PyTorch would synchronize among replicas."""
    frame = nearest_forward()
    if frame is None or frame.f_code is not nn.SyncBatchNorm.forward.__code__:
        return False
    if not frame.f_locals["self"].training or tracer.norm_replicas == 1:
        return False
    if frame.f_locals["self"].process_group is not None:
        raise tracer.refuse(
            "SyncBatchNorm's process_group is not supported; use Options.syncBatchNormReplicas"
        )
    return True


def record(
    tracer: Tracer,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """Takes the arguments of `F.batch_norm`."""
    if tracer.norm_replicas is None:
        raise tracer.refuse(
            "SyncBatchNorm cannot span processes; give Options.syncBatchNormReplicas a number of "
            "replicas within one"
        )
    result = tracer.fakes.new(x.dtype, x.shape)
    arguments = x, weight, bias, running_mean, running_var, momentum, eps, tracer.norm_replicas
    tracer.call("poptile.sync_batch_norm", arguments, {}, [result])
    for statistic in running_mean, running_var:
        if statistic is not None:
            tracer.note_write(statistic)
    return result
