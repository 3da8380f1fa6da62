"""Loops and branches that run on the device. Each body is traced once.

PyTorch's `scan` and `map` are here too, but are unrolled.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from poptile._capture.fakes import describe
from poptile._capture.nests import Structure, join, split
from poptile._capture.tracer import Tracer

# It gives its tensors, and a description of their structure that both branches must agree on.
Branch = Callable[[list[Tensor]], tuple[list[Tensor], Any]]


def for_loop(
    tracer: Tracer, count: int, body: Callable[[list[Tensor]], list[Tensor]], inputs: list[Tensor]
) -> list[Tensor]:
    values = [tracer.operand(tensor) for tensor in inputs]
    region, outputs, _ = tracer.region(inputs, lambda carried: (body(carried), None))
    _check_carried(tracer, "for_loop", inputs, outputs)
    results = tracer.recorder.for_loop(count, region, values, tracer.places.here())
    return tracer.define(results, outputs, tracer.passes_gradient(outputs))


def cond(
    tracer: Tracer,
    condition: Tensor,
    then: tuple[Branch, list[Tensor]],
    otherwise: tuple[Branch, list[Tensor]],
) -> tuple[list[Tensor], Any]:
    """The results and their structure. `condition` has one element."""
    if condition.dim() > 0:
        condition = condition.reshape(())
    if condition.dtype != torch.bool:
        condition = condition != 0
    chosen = tracer.value(condition)
    sides, results = [], []
    for branch, inputs in (then, otherwise):
        values = [tracer.operand(tensor) for tensor in inputs]
        region, outputs, structure = tracer.region(inputs, branch)
        sides.append((region, values))
        results.append((outputs, structure))
    (outputs, structure), (other_outputs, other_structure) = results
    if _types(outputs) != _types(other_outputs):
        raise tracer.refuse(
            f"the branches of a cond must return the same types, but one returns "
            f"{_types(outputs)} and the other {_types(other_outputs)}"
        )
    if structure != other_structure:
        raise tracer.refuse(
            "the branches of a cond must return the same structure, and may differ only in tensors"
        )
    values = tracer.recorder.cond(chosen, sides[0], sides[1], tracer.places.here())
    requires_grad = tracer.passes_gradient(outputs + other_outputs)
    return tracer.define(values, outputs, requires_grad), structure


def higher_order_op(tracer: Tracer, name: str, arguments: Sequence[object]) -> object:
    """Records one of PyTorch's own loops and branches."""
    if name not in _HIGHER_ORDER_OPS:
        raise tracer.refuse(
            f"the higher-order op {name} is not supported; poptile.for_loop, poptile.cond and "
            "PyTorch's cond, while_loop, scan and map are"
        )
    if tracer.flow is None:
        return _HIGHER_ORDER_OPS[name](tracer, *arguments)
    with tracer.listing_reads() as read:
        results, structure = split(_HIGHER_ORDER_OPS[name](tracer, *arguments))
    # To autograd it is one op, so all that it reads gets a gradient, if only of zeros.
    for source in read.values():
        if tracer.passes_gradient([source]):
            results = [_regardless(tracer, result, source) for result in results]
    return join(results, structure)


def _regardless(tracer: Tracer, tensor: Tensor, source: Tensor) -> Tensor:
    """A copy of `tensor` that passes `source` a gradient of zeros."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    marked = tracer.fakes.new(tensor.dtype, tensor.shape)
    tracer.call("poptile.regardless", [tensor, source], {}, [marked])
    return marked


def _torch_cond(
    tracer: Tracer,
    pred: Tensor | bool,
    true_fn: Callable[..., object],
    false_fn: Callable[..., object],
    operands: Sequence[object],
) -> object:
    """`torch.cond`, whose operands and results may be nested."""
    if isinstance(pred, torch.SymBool):
        pred = tracer.as_tensor(pred)
    if not isinstance(pred, Tensor):
        return (true_fn if pred else false_fn)(*operands)
    inputs, signature = split(tuple(operands))

    def branch(function: Callable[..., object]) -> tuple[Branch, list[Tensor]]:
        return lambda tensors: split(function(*join(tensors, signature))), inputs

    return join(*cond(tracer, pred, branch(true_fn), branch(false_fn)))


def _torch_while_loop(
    tracer: Tracer,
    cond_fn: Callable[..., object],
    body_fn: Callable[..., object],
    carried: Sequence[Any],
    fixed: Sequence[object],
) -> object:
    """`torch.while_loop`. What it carries is flat by now, but the body may return a nest."""

    def tensors_of(nest: object) -> tuple[list[Tensor], Structure]:
        tensors, structure = split(nest)
        if len(tensors) < len(structure.leaves):
            raise tracer.refuse(
                "a while_loop can carry only tensors, since its results stay on the device; "
                "start a counter as torch.tensor(0)"
            )
        return tensors, structure

    def goes_on(tensors: list[Tensor]) -> Tensor:
        condition = cond_fn(*tensors, *fixed)
        if isinstance(condition, bool):
            return torch.full((), condition)
        if not isinstance(condition, Tensor) or condition.numel() != 1:
            found = describe(condition) if isinstance(condition, Tensor) else repr(condition)
            raise tracer.refuse(f"a while_loop's condition must have one element, but is {found}")
        return condition

    def body(tensors: list[Tensor]) -> tuple[list[Tensor], Structure]:
        outputs, structure = tensors_of(body_fn(*tensors, *fixed))
        _check_carried(tracer, "while_loop", tensors, outputs)
        return [goes_on(outputs), *outputs], structure

    inputs, _ = tensors_of(carried)
    first = tracer.value(goes_on(inputs))
    values = [tracer.operand(tensor) for tensor in inputs]
    region, (_, *outputs), structure = tracer.region(inputs, body)
    results = tracer.recorder.while_loop(first, region, values, tracer.places.here())
    return join(tracer.define(results, outputs, tracer.passes_gradient(outputs)), structure)


def _scan(
    tracer: Tracer,
    combine_fn: Callable[..., object],
    first: Sequence[Tensor],
    sequences: Sequence[Tensor],
    fixed: Sequence[object],
) -> object:
    """PyTorch's `scan`, unrolled. Each round returns what it carries, and then its items."""
    if not sequences or len(sequences[0]) == 0:
        raise tracer.refuse("a scan or a map must have at least one item")
    carried, rounds = list(first), []
    for items in zip(*sequences, strict=True):
        tensors, structure = split(combine_fn(*carried, *items, *fixed))
        carried = tensors[: len(first)]
        rounds.append(tensors[len(first) :])
    stacked = [torch.stack(items) for items in zip(*rounds, strict=True)]
    return join([*(tensor.clone() for tensor in carried), *stacked], structure)


def _map(
    tracer: Tracer,
    function: Callable[..., object],
    sequences: Sequence[Tensor],
    fixed: Sequence[object],
) -> object:
    return _scan(tracer, function, [], sequences, fixed)


_HIGHER_ORDER_OPS: Mapping[str, Callable[..., object]] = {
    "cond": _torch_cond,
    "while_loop": _torch_while_loop,
    "scan": _scan,
    "map_impl": _map,
}


def _check_carried(
    tracer: Tracer, loop: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    if _types(outputs) != _types(inputs):
        raise tracer.refuse(
            f"the body of a {loop} takes {_types(inputs)} but returns {_types(outputs)}; its "
            "results are the next round's inputs, so they must have the same types"
        )


def _types(tensors: Sequence[Tensor]) -> str:
    return f"({', '.join(map(describe, tensors))})"
