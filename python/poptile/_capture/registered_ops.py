"""Ops that the user defines as Python functions of other ops."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from poptile import _native
from poptile._capture import custom_gradients, decomposition
from poptile._capture.fakes import describe
from poptile._capture.nests import tensors_in
from poptile._capture.tracer import Tracer
from poptile._errors import Error


@dataclass(frozen=True)
class Definition:
    name: str
    expansion: Callable[..., Any]
    gradient: Callable[..., Any] | None

    def gradients(
        self, incoming: tuple[Tensor | None, ...], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Tensor | None, ...]:
        """One for each of `args`."""
        assert self.gradient is not None
        given = self.gradient(incoming if incoming[1:] else incoming[0], *args, **kwargs)
        found = list(given) if isinstance(given, tuple | list) else [given]
        if len(found) != (count := sum(isinstance(x, Tensor) for x in args)):
            raise Error(f"the gradient of {self.name} has {len(found)} values for {count} tensors")
        return tuple(found.pop(0) if isinstance(x, Tensor) else None for x in args)


_definitions: dict[str, Definition] = {}


def registerOp(
    name: str, expansion: Callable[..., Any], gradient: Callable[..., Any] | None = None
) -> None:
    """Defines an op that Poptile lacks, for all later compiles.

    `name` is "aten::NAME", a `torch.library` op's "NAMESPACE::NAME", or "DOMAIN::NAME" for
    `custom_op`. `expansion` takes the op's arguments, and computes it with other ops. `gradient`
    replaces the expansion's own: it takes the result's gradient (a tuple, for several results) and
    then the op's arguments, and gives a gradient or `None` for each positional tensor.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[^:]+::[^:.]+", name):
        raise Error(f'an op is named as "NAMESPACE::NAME", with no overload, but got {name!r}')
    if not callable(expansion) or not (gradient is None or callable(gradient)):
        raise Error(f"the expansion and the gradient of {name} must be functions")
    if _native.Recorder.has_rule(_key(name)):
        raise Error(f"Poptile has {name} already, and it cannot be redefined")
    _definitions[_key(name)] = Definition(name, expansion, gradient)


def find(name: str) -> Definition | None:
    return _definitions.get(_key(name))


def record(
    tracer: Tracer,
    definition: Definition,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    expected: Sequence[Tensor] | None,
) -> Any:
    """Records one use. Its results must have the types of `expected`, where that is known."""
    name = definition.name
    if name in tracer.expanding:
        raise tracer.refuse(f"the expansion of {name} uses {name} itself")

    def forward(ctx: object = None) -> Any:
        result = decomposition.with_own_memory(definition.expansion, *args, **kwargs)
        return tuple(result) if isinstance(result, list) and ctx is not None else result

    def backward(ctx: object, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return definition.gradients(incoming, args, kwargs)

    tracer.expanding.append(name)
    try:
        if definition.gradient is None or tracer.flow is None:
            result = forward()
        elif list(tensors_in([*(x for x in args if not isinstance(x, Tensor)), *kwargs.values()])):
            raise tracer.refuse(f"{name} has a gradient, so its tensors must be passed by position")
        else:
            result = custom_gradients.record(tracer, name, args, forward, backward)
    finally:
        tracer.expanding.pop()
    if expected is not None:
        ours, theirs = (", ".join(map(describe, tensors_in(x))) for x in (result, expected))
        if ours != theirs:
            raise tracer.refuse(
                f"the expansion of {name} gives ({ours}), but should give ({theirs})"
            )
    return result


def on_cpu(definition: Definition, args: Sequence[Tensor], kwargs: Mapping[str, Any]) -> Any:
    """Computes one use eagerly, with the same gradient as on the device."""
    if definition.gradient is None:
        return definition.expansion(*args, **kwargs)

    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
            ctx.save_for_backward(*tensors)
            return tuple(tensors_in(definition.expansion(*tensors, **kwargs)))

        @staticmethod
        def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
            return definition.gradients(incoming, ctx.saved_tensors, kwargs)

    return Op.apply(*args)


def _key(name: str) -> str:
    return name.replace("::", ".")
