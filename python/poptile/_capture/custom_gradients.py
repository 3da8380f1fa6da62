"""`autograd.Function`, and `torch.library` ops with a formula, whose backward is the user's.

Forward is recorded without gradients. Backward runs once, right after it, into a region.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library import custom_ops, utils
from torch._ops import OpOverload
from torch.autograd.function import FunctionCtx

from poptile._capture.fakes import describe, memory_of
from poptile._capture.nests import tensors_in
from poptile._capture.saved_tensors import Reader
from poptile._capture.tracer import Tracer


class Context(FunctionCtx):
    """The `ctx` of forward and backward."""

    to_save: tuple[Tensor, ...] = ()
    dirty_tensors: tuple[Tensor, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()
    materialize_grads = True
    needs_input_grad: tuple[bool, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Tensor | None, ...]:
        return self.to_save


def function(tracer: Tracer, cls: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`cls.apply(*args, **kwargs)`. Each tensor that it gives is a new fake tensor."""
    has_setup = cls.setup_context is not torch.autograd.Function.setup_context
    if has_setup or kwargs:
        bound = inspect.signature(cls.forward).bind(*[None] * (not has_setup), *args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args[not has_setup :], bound.kwargs

    def forward(ctx: Context) -> Any:
        if not has_setup:
            return cls.forward(ctx, *args, **kwargs)
        output = cls.forward(*args, **kwargs)
        cls.setup_context(ctx, args, output)
        return output

    def backward(ctx: Context, *gradients: Tensor | None) -> Any:
        own = cls.backward if cls.vjp is torch.autograd.Function.vjp else cls.vjp
        is_boxed = getattr(cls, "boxed_grads_call", False)
        return own(ctx, list(gradients)) if is_boxed else own(ctx, *gradients)

    return record(tracer, cls.__name__, args, forward, backward)


def library_definition(op: object) -> Any:
    """What `torch.library.custom_op` made, if `op` is such an op with an autograd formula."""
    name = op.name() if isinstance(op, OpOverload) else getattr(op, "_qualified_op_name", None)
    definition = custom_ops.OPDEFS.get(name) if name else None
    if definition is None or definition._backward_fn is None:
        return None
    schema = definition._opoverload._schema
    has_lists = any(
        utils.is_tensorlist_like_type(x.type) for x in schema.arguments + schema.returns
    )
    return None if has_lists else definition


def library_op(
    tracer: Tracer,
    definition: Any,
    expansion: Callable[..., Any] | None,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """Records `expansion` or the op's own implementation, with its formula if the model trains."""
    args, kwargs = utils.fill_defaults(definition._opoverload._schema, args, kwargs)
    kernels = definition._backend_fns
    kernel = expansion or kernels.get("cpu") or kernels.get(None)
    if kernel is None:
        raise tracer.refuse(f"{definition._qualname} has no implementation for the CPU")
    if tracer.flow is None:
        return kernel(*args, **kwargs)

    def forward(ctx: Context) -> Any:
        output = kernel(*args, **kwargs)
        if definition._setup_context_fn is not None:
            keywords = {"keyword_only_inputs": kwargs} if kwargs else {}
            definition._setup_context_fn(ctx=ctx, inputs=args, output=output, **keywords)
        return output

    return record(tracer, definition._qualname, args, forward, definition._backward_fn)


def record(
    tracer: Tracer,
    name: str,
    args: Sequence[Any],
    forward: Callable[[Context], Any],
    backward: Callable[..., Any],
) -> Any:
    """Records `forward` with `backward` as its gradient, both as in an `autograd.Function`."""
    flow, ctx = tracer.flow, Context()
    assert flow is not None
    needs = tuple(isinstance(x, Tensor) and flow.requires_grad(x) for x in args)
    ctx.needs_input_grad = needs
    with torch.no_grad():
        returned = forward(ctx)
    outputs = list(returned) if isinstance(returned, tuple) else [returned]
    results = [x.detach() if isinstance(x, Tensor) else x for x in outputs]
    varying = [at for at, x in enumerate(outputs) if _is_differentiable(ctx, x)]

    if varying and any(needs) and torch.is_grad_enabled():

        def body(given: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            # Backward may write to its gradients.
            own = {at: gradient.clone() for at, gradient in zip(varying, given, strict=True)}
            gradients = [own[at] if at in own else _unused(ctx, x) for at, x in enumerate(outputs)]
            try:
                found = backward(ctx, *gradients)
            except NotImplementedError as error:
                raise tracer.refuse(f"the backward of {name} is not implemented: {error}") from None
            return _input_gradients(tracer, name, args, needs, found)

        like = [results[at] for at in varying]
        with torch.no_grad():
            region, _, inputs = tracer.region(like, body)
        values, sources = [tracer.value(x) for x in like], [tracer.operand(x) for x in inputs]
        marked = tracer.recorder.custom_gradient(values, sources, region, tracer.places.here())
        defined = tracer.define(marked, like, True)
        if not ctx.materialize_grads and len(defined) > 1:
            defined = _used_together(tracer, name, defined)
        for at, result in zip(varying, defined, strict=True):
            results[at] = _in_place_of(tracer, name, ctx, args, outputs[at], result)
        _note_saved(tracer, name, ctx, [(outputs[at], results[at]) for at in varying])
    return tuple(results) if isinstance(returned, tuple) else results[0]


def _used_together(tracer: Tracer, name: str, results: Sequence[Tensor]) -> list[Tensor]:
    """Backward was recorded with a gradient for each result, so none may be left without one."""
    message = (
        f"the loss may depend on only some results of {name}, whose backward would then get None "
        "for the others. Leave out set_materialize_grads(False), or mark them non-differentiable"
    )
    checked = [tracer.fakes.new(result.dtype, result.shape) for result in results]
    tracer.call("poptile.all_or_no_gradients", [results, message], {}, checked)
    return checked


def _note_saved(
    tracer: Tracer, name: str, ctx: Context, pairs: Sequence[tuple[Tensor, Tensor]]
) -> None:
    """Notes what `ctx` holds. `pairs` has each output of forward, and the caller's copy."""
    assert tracer.flow is not None
    reader = Reader(name, [result for _, result in pairs], tracer.is_in_region, lambda _: True)
    for key, value in vars(ctx).items():
        if key in ("dirty_tensors", "non_differentiable"):
            continue
        for tensor in tensors_in([value]):
            for alias in (tensor, *(result for output, result in pairs if output is tensor)):
                tracer.flow.note_reader(reader, alias, is_counted=key == "to_save")


def _is_among(tensor: Tensor, tensors: Sequence[Tensor]) -> bool:
    return any(tensor is each for each in tensors)


def _is_differentiable(ctx: Context, output: object) -> bool:
    if not isinstance(output, Tensor) or _is_among(output, ctx.non_differentiable):
        return False
    return output.is_floating_point() or output.is_complex()


def _unused(ctx: Context, output: Any) -> Tensor | None:
    """What backward is given for an output that has no gradient."""
    is_zero = isinstance(output, Tensor) and ctx.materialize_grads
    return torch.zeros_like(output) if is_zero else None


def _input_gradients(
    tracer: Tracer, name: str, args: Sequence[Any], needs: Sequence[bool], returned: object
) -> tuple[list[Tensor], list[Tensor]]:
    """The gradients that backward gives and that are needed, and the inputs whose they are."""
    found = list(returned) if isinstance(returned, tuple) else [returned]
    if len(found) < len(args) or any(extra is not None for extra in found[len(args) :]):
        raise tracer.refuse(
            f"the backward of {name} returns {len(found)} gradients for {len(args)} arguments"
        )
    gradients, inputs = [], []
    for at, (x, is_needed, gradient) in enumerate(zip(args, needs, found, strict=False)):
        if gradient is None or not is_needed:
            continue
        if not isinstance(gradient, Tensor) or not _broadcasts(x.shape, gradient.shape):
            given = describe(gradient) if isinstance(gradient, Tensor) else repr(gradient)
            raise tracer.refuse(
                f"the backward of {name} returns {given} for argument {at}, which is {describe(x)}"
            )
        gradients.append(gradient.sum_to_size(x.shape).to(x.dtype))
        inputs.append(x)
    return gradients, inputs


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, other) for size, other in pairs)


def _in_place_of(
    tracer: Tracer, name: str, ctx: Context, args: Sequence[Any], output: Tensor, result: Tensor
) -> Tensor:
    """What the caller gets for `output`, of which `result` is a copy with the gradient."""
    if _is_among(output, ctx.dirty_tensors):
        return output.copy_(result).view_as(output)
    memory = memory_of(tracer.held.fake(output))
    if any(isinstance(x, Tensor) and memory_of(tracer.held.fake(x)) == memory for x in args):
        tracer.note_false_view(result, output, f"the argument `x` that {name} returns")
    return result
