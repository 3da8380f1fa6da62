"""One capture, from its inputs to the finished graph."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from poptile._arguments import Arguments, TensorType
from poptile._capture import autograd_calls, effects, outputs, signals
from poptile._capture.effects import Effects
from poptile._capture.fakes import memory_of, on_host
from poptile._capture.interception import intercepting
from poptile._capture.layouts import LayoutNeeds
from poptile._capture.shadows import observed_by, redirected
from poptile._capture.tracer import Spread, Tracer
from poptile._capture.watch import Watch
from poptile._errors import Error
from poptile._guards import AllGuards, Binding, Guards, items_of
from poptile._structure import storage_of

if TYPE_CHECKING:
    from poptile import _native

# A capture changes classes and settings of the whole process.
_LOCK = threading.RLock()
_ARGUMENT = "the argument "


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
class Request:
    """A call to capture."""

    module: nn.Module
    arguments: Arguments
    inputs: Sequence[InputSpec]
    """One batch of each of the call's tensors."""
    batches: int
    modes: Mapping[int, bool]
    """The mode that each module is to run in, by its `id`."""
    is_training: bool
    spread: Spread
    keeps_values: bool = True
    """Whether the graph keeps the tensors that `forward` only stores. An export does not."""


@dataclass(frozen=True)
class Dependencies:
    """What must stay as it is for a graph to be the model's."""

    guards: Guards | AllGuards
    modes: Sequence[tuple[str, nn.Module, bool]]
    """The modules whose mode `forward` has read, each with its path and that mode."""
    volatile: str | None
    """What `forward` reads that is other in each call, so that the graph serves only one."""


@dataclass(frozen=True)
class Capture:
    """A graph, and what it takes to run it."""

    graph: _native.Graph
    """Its data inputs are in the order of the specs."""

    weights: Mapping[str, Binding]
    """By name in the graph."""

    written: frozenset[str]
    """The weights that `forward` itself writes to."""

    state: frozenset[str]
    """The weights that the program has of its own. Their tensors have no values."""

    host_functions: Mapping[str, _native._HostFunction]

    output_types: Sequence[TensorType]

    rebuild: Callable[[Sequence[Tensor]], object]
    """Puts the graph's outputs into the structure that `forward` returned."""

    effects: Effects
    dependencies: Dependencies

    layout_needs: LayoutNeeds | None

    overlapped: tuple[list[int], list[int]]
    """The positions of the inputs, and of the outputs, whose streams use the IO tiles."""


def capture(request: Request) -> Capture:
    """Records the call on fake tensors. The module is left as it was, even if this fails."""
    # If the caller is itself under `torch.compile`, Dynamo must not trace the tracer.
    captured: Capture = torch.compiler.disable(_capture)(request)
    return captured


def is_of_argument(label: str) -> bool:
    """Whether a guard's label is that of an object among the call's arguments, or of its parts."""
    return label.startswith(_ARGUMENT)


def once_for_all_batches(label: str, batches: int) -> Error:
    """The refusal of Python state that each batch of a call would have to see anew."""
    return Error(
        f"forward reads and changes `{label}`, but its Python code runs once for all {batches} "
        "batches of a call. Keep that state in a tensor of a fixed shape; to fill a cache, call "
        "the model once on the CPU first"
    )


def _capture(request: Request) -> Capture:
    module, specs = request.module, request.inputs
    if request.is_training:
        autograd_calls.check_hooks(module)
    with _LOCK, signals.handled_outside(), redirected(None):
        watch = Watch(module, request.modes)
        tracer = Tracer(module, request.is_training, request.spread, watch)
        inputs = [tracer.input(s.name, s.dtype, s.shape, s.is_strided) for s in specs]
        if tracer.flow is not None:
            for fake, spec in zip(inputs, specs, strict=True):
                tracer.flow.start(fake, spec.requires_grad)
        arguments = request.arguments.with_tensors(inputs)
        containers = [(each, items_of(storage_of(each))) for each in arguments.containers]
        with watch.watching():
            for path, value in arguments.objects.items():
                watch.visit(_ARGUMENT + path, value)
            with intercepting(tracer):
                returned, rebuild = outputs.flatten(arguments.pass_to(module))
                marked_outputs = tracer.overlaps.positions("output", returned)
                for tensor in returned:
                    tracer.value(tensor)
                for check in tracer.at_end:
                    check(request.batches)
                with on_host():
                    tracer.held.check_writes(tracer.is_written)
                returned, found = effects.record(
                    tracer, returned, inputs, containers, request.batches, request.keeps_values
                )
                values = [tracer.value(tensor) for tensor in returned]
            labels = [change.label for change in watch.changes()]
        with observed_by(None):
            graph = tracer.recorder.finish(values)
            guards = watch.guards(tracer.reads_requires_grad)
            written = [held for held in tracer.held.used() if tracer.is_written(held.fake)]

    # The next call may bring an equal object, which these effects would not reach.
    volatile = watch.volatile or next(filter(is_of_argument, labels), None)
    if volatile is not None and request.batches > 1:
        raise once_for_all_batches(volatile, request.batches)
    if watch.reads_clock:
        volatile = volatile or "the clock"
    modes = [(path, part, request.modes[id(part)]) for path, part in watch.modes_read.values()]
    needs = None
    if tracer.addressing_op is not None:
        at_start = (at for at, x in enumerate(inputs) if memory_of(x) in tracer.addressed)
        needs = LayoutNeeds(tracer.addressing_op, frozenset(at_start))
    return Capture(
        graph=graph,
        weights=tracer.held.weights,
        written=frozenset(held.name for held in written),
        state=frozenset(it.name for it in tracer.held.used() if it.kind == "state"),
        host_functions=tracer.host_functions,
        output_types=[TensorType(it.dtype, tracer.counts.capacities(it)) for it in returned],
        rebuild=rebuild,
        effects=found,
        dependencies=Dependencies(guards, modes, volatile),
        layout_needs=needs,
        overlapped=(tracer.overlaps.positions("input", inputs), marked_outputs),
    )
