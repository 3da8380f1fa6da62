"""Loops and branches that run on the device. Each body is traced once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from poptile._capture.fakes import describe
from poptile._capture.nests import join, split
from poptile._capture.tracer import Tracer

# It gives its tensors, and a description of their structure that both branches must agree on.
Branch = Callable[[list[Tensor]], tuple[list[Tensor], Any]]


def for_loop(
    tracer: Tracer, count: int, body: Callable[[list[Tensor]], list[Tensor]], inputs: list[Tensor]
) -> list[Tensor]:
    values = [tracer.operand(tensor) for tensor in inputs]
    region, outputs, _ = tracer.region(inputs, lambda carried: (body(carried), None))
    if _types(outputs) != _types(inputs):
        raise tracer.refuse(
            f"the body of a for_loop takes {_types(inputs)} but returns {_types(outputs)}; its "
            "results are the next round's inputs, so they must have the same types"
        )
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


def torch_cond(
    tracer: Tracer,
    pred: Tensor | bool,
    true_fn: Callable[..., object],
    false_fn: Callable[..., object],
    operands: Sequence[object],
) -> object:
    """`torch.cond`, whose operands and results may be nested."""
    if not isinstance(pred, Tensor):
        return (true_fn if pred else false_fn)(*operands)
    inputs, signature = split(tuple(operands))

    def branch(function: Callable[..., object]) -> tuple[Branch, list[Tensor]]:
        return lambda tensors: split(function(*join(tensors, signature))), inputs

    return join(*cond(tracer, pred, branch(true_fn), branch(false_fn)))


def _types(tensors: Sequence[Tensor]) -> str:
    return f"({', '.join(map(describe, tensors))})"
