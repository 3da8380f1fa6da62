"""Turns a module into the `aten` graph, by running its `forward` on fake tensors.

A fake tensor has a dtype, a shape and the CPU's strides, but no elements. So no
arithmetic runs here, and no value can reach Python unnoticed. Ops are recorded as they are called;
every rewrite is left to the compiler.
"""

from poptile._capture.run import (
    Capture,
    Dependencies,
    InputSpec,
    Request,
    capture,
    is_of_argument,
    once_for_all_batches,
)
from poptile._capture.tracer import state

__all__ = [
    "Capture",
    "Dependencies",
    "InputSpec",
    "Request",
    "capture",
    "is_of_argument",
    "once_for_all_batches",
    "state",
]
