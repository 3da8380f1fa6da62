"""torchvision's `batched_nms`, which branches on the number of boxes and loops over the classes.

It has two ways to keep the classes apart, and both are replaced by one call of `nms` on boxes that
are moved by their class.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from poptile._capture.shadows import replace
from poptile._capture.tracer import active

_MODULE = "torchvision.ops.boxes"


def is_choosing(frame: FrameType) -> bool:
    """Whether it is the frame of `batched_nms`, which only asks which way is faster."""
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == (_MODULE, "batched_nms")


@contextmanager
def without_branches() -> Iterator[None]:
    ways = {"_batched_nms_coordinate_trick": _moved, "_batched_nms_vanilla": _moved_exactly}
    with ExitStack() as cleanup:
        if (module := sys.modules.get(_MODULE)) is not None:
            for name in ways.keys() & vars(module):
                replace(module, name, partial(_in_capture, ways[name], vars(module)[name]), cleanup)
        yield


def _in_capture(ours: Any, theirs: Any, *args: Any) -> Any:
    """Other threads keep torchvision's."""
    return (theirs if active() is None else ours)(*args)


def _greatest(x: Tensor) -> Tensor:
    """It is 0 if there are no elements."""
    return (
        torch.cat([x.new_full([1], -math.inf), x.flatten()]).max().nan_to_num(math.nan, math.inf, 0)
    )


def _moved(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    """With torchvision's rounding."""
    moved = boxes + (classes.to(boxes) * (_greatest(boxes) + 1))[:, None]
    kept: Tensor = torch.ops.torchvision.nms(moved, scores, threshold)
    return kept


def _moved_exactly(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    """In `f64`, where a move loses no digit of a coordinate."""
    wide = boxes.double()
    return _moved(wide + _greatest(-wide), scores.double(), classes, threshold)
