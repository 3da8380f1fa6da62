"""Python functions that the tile program calls on the host."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from poptile._capture.fakes import describe, is_fake, on_host, type_of
from poptile._capture.host_sharing import Sharing
from poptile._capture.nests import Structure, join, split
from poptile._capture.tracer import Tracer, activated
from poptile._capture.watch import Watch
from poptile._errors import Error
from poptile._tensors import from_native, to_native

if TYPE_CHECKING:
    from poptile import _native

_Function = Callable[[list[Tensor]], tuple[list[Tensor], Structure]]


def effect(tracer: Tracer, name: str, function: Callable[[Tensor], None], tensor: Tensor) -> None:
    """Has each call show `tensor` to `function`."""

    def run(arrays: list[_native.Array]) -> list[_native._Data]:
        function(from_native(arrays[0]))
        return []

    _record(tracer, name, run, [tensor], [])


def block(tracer: Tracer, name: str, function: Callable[..., object], arguments: object) -> object:
    """Records `function(*args, **kwargs)`, where `arguments` is that pair."""
    if torch.is_autocast_enabled("cpu"):
        raise tracer.refuse(
            f"the CPU block `{name}` is called under autocast, which does not reach the host; "
            "call it within torch.autocast('cpu', enabled=False)"
        )
    inputs, signature = split(arguments)

    def flat(tensors: list[Tensor]) -> tuple[list[Tensor], Structure]:
        args, kwargs = join(tensors, signature)
        return split(function(*args, **kwargs))

    with _with_autograd() if tracer.flow is not None else nullcontext():
        like, structure, reads = _probe(tracer, name, flat, function, inputs)
    sharing = Sharing(tracer, name, reads)
    with on_host():
        is_trained = tracer.flow is not None and any(result.requires_grad for result in like)
    if is_trained and torch.is_grad_enabled():
        raise tracer.refuse(
            f"the CPU block `{name}` uses parameters that require a gradient, but the host has no "
            "backward; freeze them, or call the block within torch.no_grad()"
        )
    for leaf in structure.leaves:
        if isinstance(leaf, int | float | complex) or hasattr(leaf, "__array__"):
            raise tracer.refuse(
                f"the CPU block `{name}` returns a {type(leaf).__name__}, which would be fixed at "
                "compile time; return a tensor"
            )
    types, line = [describe(tensor) for tensor in like], tracer.places.here().line

    def failure(what: str) -> Error:
        return Error(f"the CPU block `{name}` {what}", location=line)

    def run(arrays: list[_native.Array]) -> list[_native._Data]:
        # Outside inference mode, tensors count the writes to them.
        with torch.inference_mode(False), torch.no_grad():
            tensors = [from_native(array) for array in arrays]
            versions = [tensor._version for tensor in tensors]
            with sharing.unchanged(failure):
                results, found = flat(tensors)
        if versions != [tensor._version for tensor in tensors]:
            raise failure("writes to its argument, which is a copy; return the new value instead")
        if any(map(is_fake, results)):
            raise failure("closes over a tensor of forward; pass it as an argument")
        if (given := [describe(result) for result in results]) != types:
            raise failure(
                f"returned ({', '.join(given)}), but was compiled for ({', '.join(types)}); the "
                "types of its results must not depend on values"
            )
        if found != structure:
            raise failure("returned another structure than it did at compile time")
        return [to_native(result) for result in results]

    return join(_record(tracer, name, run, inputs, like), structure)


@contextmanager
def _with_autograd() -> Iterator[None]:
    """Within it, `requires_grad` spreads from the parameters as it does in an eager call."""
    is_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_enabled):
        yield


def _record(
    tracer: Tracer,
    name: str,
    run: _native._HostFunction,
    inputs: Sequence[Tensor],
    like: Sequence[Tensor],
) -> list[Tensor]:
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
    name = next(each for each in names if each not in tracer.host_functions)
    tracer.host_functions[name] = run
    values = [tracer.operand(tensor) for tensor in inputs]
    types = [type_of(tensor) for tensor in like]
    results = tracer.recorder.host_call(name, values, types, tracer.places.here())
    return tracer.define(results, like, tracer.passes_gradient(inputs))


def _probe(
    tracer: Tracer, name: str, function: _Function, users: object, inputs: list[Tensor]
) -> tuple[list[Tensor], Structure, dict[str, object]]:
    """Tensors of the types that `function` returns, and the attributes that it reads.

    It is tried on fake tensors. If it needs values, as NumPy does, it is run on zeros. What that
    does to the model, and to what the user's own function reaches, is undone.
    """
    with activated(None):
        try:
            with _undone(tracer, users) as watch:
                given = [tracer.fakes.new(x.dtype, x.shape) for x in inputs]
                return *function(given), watch.attributes_read
        except Exception:
            pass  # If the fault is the function's own, it comes again below.
        try:
            with _undone(tracer, users) as watch, on_host():
                # Buffers are copied, so that statistics learn nothing from the zeros.
                for shadow in watch.shadows.values():
                    buffers = shadow.tables.get("_buffers", {})
                    buffers |= {key: x.clone() for key, x in buffers.items() if x is not None}
                zeros = [torch.zeros(x.shape, dtype=x.dtype) for x in inputs]
                return *function(zeros), watch.attributes_read
        except Exception as error:
            cause = error
    raise tracer.refuse(
        f"the CPU block `{name}` was run on zeros to find the types of its results, and raised "
        f"{type(cause).__name__}: {cause}"
    ) from cause


@contextmanager
def _undone(tracer: Tracer, function: object) -> Iterator[Watch]:
    """The function runs in every call, so the program depends on nothing that it reads."""
    with (watch := Watch(tracer.held.root, {})).watching():
        watch.visit("the function", function)
        yield watch
