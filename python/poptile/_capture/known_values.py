"""Tensors that `forward` computes from constants alone, and whose values Python may so read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from poptile._capture.fakes import on_host
from poptile._capture.held import HeldTensors
from poptile._capture.nests import tensors_in

aten = torch.ops.aten


@dataclass(frozen=True)
class _Call:
    op: OpOverload
    arguments: tuple[Sequence[Any], Mapping[str, Any]]
    results: Sequence[Tensor]
    default_dtype: torch.dtype


class KnownValues:
    """Notes the ops on such tensors, and runs them on the host only if a value is asked for."""

    def __init__(
        self,
        held: HeldTensors,
        constant: Callable[[Tensor], Tensor | None],
        is_written: Callable[[Tensor], bool],
    ) -> None:
        self._held, self._constant, self._is_written = held, constant, is_written
        # By the `id` of each fake result.
        self._calls: dict[int, _Call] = {}
        self._values: dict[int, Tensor] = {}
        # Tensors made from data, as the first op found them. An array behind one may change later.
        self._copies: dict[int, Tensor] = {}

    def note(
        self,
        op: OpOverload,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        results: Sequence[Tensor],
    ) -> None:
        # Each result of these has the elements of one operand, and only the type of the others.
        if op is aten.broadcast_tensors.default:
            for source, result in zip(args[0], results, strict=True):
                self.note(aten.expand.default, [source, result.shape], {}, [result])
            return
        if op is aten.type_as.default:
            op, args = aten.to.dtype, [args[0], results[0].dtype]
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if op.namespace == "aten" and not (is_random or op._schema.is_mutable or _is_empty(op)):
            call = _Call(op, (args, kwargs), results, torch.get_default_dtype())
            operands = {id(it): it for it in _operands(call)}
            for key in (key for key in operands if key not in self._copies):
                if (held := self._held.get(operands[key])) and held.kind == "made in forward":
                    with on_host():
                        self._copies[key] = held.tensor.detach().clone()
            self._calls |= {id(it): call for it in results if id(it) not in operands}

    def get(self, fake: Tensor) -> Tensor | None:
        """The real tensor, unless it depends on an input or a weight, or anything is written."""
        if id(fake) not in self._calls:
            return self._constant(fake)
        pending, done = [fake], set[int]()
        while pending:
            tensor = pending[-1]
            call = self._calls.get(id(tensor))
            if call is None:
                if (constant := self._constant(tensor)) is None:
                    return None
                self._values[id(tensor)] = self._copies.get(id(tensor), constant)
            elif self._is_written(tensor):
                return None
            elif needed := [it for it in _operands(call) if id(it) not in done]:
                pending += needed
                continue
            elif id(tensor) not in self._values:
                self._run(call)
            done.add(id(pending.pop()))
        return self._values[id(fake)]

    def _run(self, call: _Call) -> None:
        args, kwargs = pytree.tree_map_only(Tensor, lambda it: self._values[id(it)], call.arguments)
        default_dtype = torch.get_default_dtype()
        try:
            with on_host(), torch.no_grad(), torch.autocast("cpu", enabled=False):
                torch.set_default_dtype(call.default_dtype)
                results = list(tensors_in(call.op(*args, **kwargs)))
        finally:
            torch.set_default_dtype(default_dtype)
        self._values |= {id(fake): real for fake, real in zip(call.results, results, strict=True)}


def _operands(call: _Call) -> list[Tensor]:
    args, kwargs = call.arguments
    return list(tensors_in([*args, *kwargs.values()]))


def _is_empty(op: OpOverload) -> bool:
    """Whether its result is memory that nothing has set."""
    return "empty" in op._schema.name
