"""Records a library's op that has no rule as the ops that it is built from.

The parts run on fake tensors like any other code, so they keep the op's scope and line, and a part
that reads a value or draws a random number is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from poptile._capture.fakes import memory_of
from poptile._capture.nests import tensors_in
from poptile._capture.tracer import Tracer, active

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_CPU = torch._C.DispatchKey.CPU


def find(
    tracer: Tracer, name: str, op: OpOverload, operands: Sequence[object]
) -> Callable[..., Any] | None:
    """The decomposition of `op`, if it is a library's op that has no other definition, or is
    itself part of a decomposition."""
    from torch._decomp import decomposition_table

    is_composite = op.namespace not in ("aten", "prim", "prims") and _is_composite(op)
    if not tracer.decomposing and not is_composite:
        return None
    # One overload often calls another, but an op may also be defined by way of itself.
    if active() is not tracer or tracer.decomposing.count(name) > 2:
        return None
    if op.namespace == "prims":
        aten_form: Callable[..., Any] | None = getattr(op, "impl_aten", None)
        return aten_form
    if _is_composite(op):
        # This is what eager PyTorch runs, so its results alias as they should.
        return partial(op._op_dk, _COMPOSITE)
    is_pure = all(argument.alias_info is None for argument in op._schema.arguments)
    if is_pure and op in decomposition_table:
        if tracer.passes_gradient(list(tensors_in(operands))):
            raise tracer.refuse(
                f"{name} has a gradient of its own, which may differ from that of its "
                "decomposition; detach its operands"
            )
        return partial(with_own_memory, decomposition_table[op])
    return None


def _is_composite(op: OpOverload) -> bool:
    """Whether eager PyTorch runs it as other ops."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel(_COMPOSITE) and (op.namespace == "aten" or not has_kernel(_CPU))


def run(
    tracer: Tracer,
    name: str,
    parts: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """The op's result, or `NotImplemented` if the decomposition does not cover these arguments."""
    tracer.decomposing.append(name)
    try:
        return parts(*args, **kwargs)
    finally:
        tracer.decomposing.pop()


def with_own_memory(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """PyTorch's table is written for graphs without writes, so it may give a view for a copy."""
    taken = {memory_of(tensor) for tensor in tensors_in([args, list(kwargs.values())])}

    def own(tensor: Tensor) -> Tensor:
        if memory_of(tensor) in taken or 0 in tensor.stride():
            tensor = tensor.clone()
        taken.add(memory_of(tensor))
        return tensor

    return pytree.tree_map_only(Tensor, own, function(*args, **kwargs))
