"""One capture, from its inputs to the finished graph."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from poptile._capture import autograd_calls, outputs, reassignment
from poptile._capture.interception import intercepting
from poptile._capture.layouts import LayoutNeeds
from poptile._capture.snapshot import Snapshot
from poptile._capture.stand_ins import memory_of
from poptile._capture.tracer import Tracer
from poptile._strategies import Placer

if TYPE_CHECKING:
    from poptile import _native

# A capture puts stand-ins into its module, which another thread may be about to capture too.
_LOCK = threading.RLock()


@dataclass(frozen=True)
class InputSpec:
    """A tensor argument. It is strided if the caller's is not contiguous."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    is_strided: bool
    requires_grad: bool = False
    """Whether its gradient is anchored."""


@dataclass(frozen=True)
class Capture:
    """A graph, and what it takes to run it."""

    graph: _native.Graph
    """Its data inputs are in the order of the specs."""

    weights: Mapping[str, Callable[[], Tensor]]
    """By name in the graph: the tensor that the module has now, or a closed-over tensor's copy."""

    host_functions: Mapping[str, _native._HostFunction]

    rebuild: Callable[[Sequence[Tensor]], object]
    """Puts the graph's outputs into the structure that `forward` returned."""

    decomposed: frozenset[str]
    """The ops that were recorded through PyTorch's decompositions."""

    layout_needs: LayoutNeeds | None


def capture(
    module: nn.Module,
    call: Callable[[Sequence[Tensor]], object],
    inputs: Sequence[InputSpec],
    training: bool = False,
    placer: Placer | None = None,
) -> Capture:
    """Records `call`, which takes one stand-in for each input and calls `module` with them.

    The module is left as it was, whether or not this succeeds.
    """
    # If the caller is itself under `torch.compile`, Dynamo must not trace the tracer.
    untraced = torch.compiler.disable(_capture)
    captured: Capture = untraced(module, call, inputs, training, placer or Placer())
    return captured


def _capture(
    module: nn.Module,
    call: Callable[[Sequence[Tensor]], object],
    inputs: Sequence[InputSpec],
    training: bool,
    placer: Placer,
) -> Capture:
    if training:
        autograd_calls.check_hooks(module)
    with _LOCK, Snapshot(module):
        tracer = Tracer(module, training, placer)
        arguments = [tracer.input(s.name, s.dtype, s.shape, s.is_strided) for s in inputs]
        if tracer.flow is not None:
            for argument, spec in zip(arguments, inputs, strict=True):
                tracer.flow.start(argument, spec.requires_grad)
        tracer.held.install(tracer.held.stand_in)
        with intercepting(tracer):
            returned, rebuild = outputs.flatten(call(arguments))
            returned = reassignment.record(tracer, returned)
            values = [tracer.value(tensor) for tensor in returned]
        tracer.held.check_writes(tracer.is_written)
        graph = tracer.recorder.finish(values)
    needs = None
    if tracer.addressing_op is not None:
        at_start = (at for at, x in enumerate(arguments) if memory_of(x) in tracer.addressed)
        needs = LayoutNeeds(tracer.addressing_op, frozenset(at_start))
    decomposed = frozenset(tracer.decomposed)
    return Capture(graph, tracer.held.weights, tracer.host_functions, rebuild, decomposed, needs)
