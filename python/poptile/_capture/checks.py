"""Values that Python reads only to decide whether to raise.

Python gets the answer with which it goes on, and the tiles check in each call that it is the true
one. So the answer is right in every call that returns.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from poptile._capture import lookahead
from poptile._capture.places import ENTRY
from poptile._capture.tracer import Tracer

aten = torch.ops.aten

READS_VALUE = (
    "reads a tensor's value into Python, where it would be fixed at compile time. Keep it a "
    "tensor: choose with torch.where or poptile.cond, index with index_select or "
    "poptile.dynamic_slice, or run this code in a poptile.CPU block"
)
NO_CHECK = (
    f"{READS_VALUE}. It would be a check on the tiles if one answer led straight to a `raise`, "
    "with no other effect, and with no `try` or `with` around it that may catch that"
)

# The ops that give a `bool`, each with the ways in which Python may call it.
_READS = {
    aten.is_nonzero.default: ("bool", "is_nonzero"),
    aten.item.default: ("item",),
    aten._local_scalar_dense.default: ("item",),
    aten.equal.default: ("equal",),
    aten.allclose.default: ("allclose",),
}
# What lies between the code that reads a value and the hook that gets the call.
_HOOKS = (
    os.path.join(os.path.dirname(__file__), ""),
    os.path.join(os.path.dirname(torch.__file__), "_compile.py"),
    os.path.join(os.path.dirname(torch.__file__), "fx", "experimental", "sym_node.py"),
    os.path.join(os.path.dirname(torch.__file__), "_dynamo", "eval_frame.py"),
)


def gives_bool(op: OpOverload, args: Sequence[Any]) -> bool:
    return op in _READS and (_READS[op] != ("item",) or args[0].dtype is torch.bool)


def answer_op(
    tracer: Tracer, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    """The result of an op that `gives_bool`."""
    if op is aten.equal.default and args[0].shape != args[1].shape:
        return False
    if op is aten.equal.default:
        truth = torch.eq(*args).all()
    elif op is aten.allclose.default:
        truth = torch.isclose(*args, **kwargs).all()
    elif (truth := args[0]).numel() != 1:
        raise RuntimeError(f"a tensor with {truth.numel()} elements is neither true nor false")
    if (found := answer(truth, _READS[op])) is None:
        reason = NO_CHECK if op is aten.is_nonzero.default else READS_VALUE
        raise tracer.refuse(f"{op.overloadpacket} {reason}")
    return found


def answer(truth: Tensor, ways: Sequence[str]) -> bool | None:
    """What Python may take `truth` for, if the other answer only raises. Records that check.

    `ways` are those of `lookahead.Read.by` that may have led here.
    """
    frames = reading_frames()
    for way in ways:
        for failing in (False, True):
            if message := lookahead.failure(lookahead.Read(frames, way), failing):
                torch._assert_async(truth.logical_not() if failing else truth.bool(), message)
                return not failing
    return None


def reading_frames() -> list[FrameType]:
    """From the one that reads a value to the outermost of the model."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename != ENTRY:
        code = frame.f_code
        is_of_size = code.co_filename == torch.__file__ and code.co_qualname.startswith("Sym")
        if frames or not (is_of_size or code.co_filename.startswith(_HOOKS)):
            frames.append(frame)
        frame = frame.f_back
    return frames
