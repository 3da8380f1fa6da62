"""The hook at PyTorch's dispatcher, where each aten op arrives whole."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from poptile import _native
from poptile._capture import (
    autocast,
    autograd_calls,
    checks,
    decomposition,
    large_calls,
    registered_ops,
)
from poptile._capture.count_branches import CountBranches
from poptile._capture.fakes import is_fake, is_wrapper, on_host, type_of
from poptile._capture.known_values import KnownValues
from poptile._capture.nests import tensors_in
from poptile._capture.tracer import Tracer, active

aten = torch.ops.aten

_SHAPE_FROM_DATA = (
    "gives shapes that depend on a tensor's values, which this op has no masked form for. Keep "
    "the whole tensor and mask it with torch.where"
)
# What PyTorch's C++ says when it reaches for a fake tensor's memory.
_NO_ELEMENTS = ("Cannot access data pointer", "its data is not allocated yet")
# PyTorch infers other shapes than it computes: for the losses without a batch axis, and for `istft`
# of an odd length.
_MISTYPED = {"aten.multi_margin_loss", "aten.multilabel_margin_loss", "aten.istft"}
# PyTorch's own way to the types of these ends in a warning.
_SELECTING = {"torchvision.nms"}

_DEVICE = torch.ops.prim.device.default
_RESHAPES = {aten.view.default: aten.reshape.default, aten.view_as.default: aten.reshape_as.default}
_CASTS = {aten.to.dtype, aten.to.device, aten.to.other, aten.type_as.default}
# These update their running statistics, although their schemas do not say so.
_UPDATING_NORMS = {
    aten.batch_norm.default,
    aten.native_batch_norm.default,
    aten.instance_norm.default,
}
_SCALAR_READS = {aten.item.default, aten._local_scalar_dense.default, aten.is_nonzero.default}


@dataclass(frozen=True)
class _Schema:
    name: str
    # The position and name of each argument that is written to.
    writes: tuple[tuple[int, str], ...]
    changes_shape: bool
    # Whether it only informs a profiler or checks types.
    is_note: bool
    has_rule: bool
    # Whether it has a kernel of its own, and its schema gives each result new memory.
    has_new_results: bool
    has_output_mask: bool
    # The position of `storage_offset`, if the op addresses memory.
    offset: int | None
    # Whether it returns nothing else.
    gives_tensors: bool


@cache
def _schema(op: OpOverload) -> _Schema:
    arguments = list(enumerate(op._schema.arguments))
    name = op._schema.name.replace("::", ".")
    return _Schema(
        name,
        tuple((at, a.name) for at, a in arguments if a.alias_info and a.alias_info.is_write),
        torch.Tag.inplace_view in op.tags,
        op.namespace == "profiler" or name == "aten._assert_tensor_metadata",
        _native.Recorder.has_rule(name),
        all(each.alias_info is None for each in op._schema.returns)
        and not autocast.is_composite(op),
        any(a.name == "output_mask" for _, a in arguments),
        next((at for at, a in arguments if a.name == "storage_offset"), None),
        all(str(each.type) in ("Tensor", "List[Tensor]") for each in op._schema.returns),
    )


class OpHook(TorchDispatchMode):
    """Has PyTorch infer each op's results, and records the op."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracer = tracer
        self._known = KnownValues(tracer.held, tracer.constant, tracer.is_written)
        # The result of the last op, if that had no tensor arguments.
        self._just_made: Any = None
        self._autocast: torch.dtype | None = None
        branches = CountBranches(tracer)
        tracer.counts.decide, tracer.counts.require = branches.decide, branches.require

    def known(self, tensor: Tensor) -> Tensor | None:
        """The real tensor, if it is the same in every call."""
        return self._known.get(tensor)

    @contextmanager
    def under_autocast(self, dtype: torch.dtype | None) -> Iterator[None]:
        """Notes the caller's autocast, which PyTorch switches off before it calls the hook."""
        outer, self._autocast = self._autocast, dtype
        try:
            yield
        finally:
            self._autocast = outer

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        if func is _DEVICE and is_fake(args[0]):
            return args[0].fake_device
        if any(hasattr(kind, "__tensor_flatten__") for kind in types) and any(
            map(is_wrapper, tensors_in((args, kwargs)))
        ):
            # The wrapper takes the op, and those that it makes of it come back here.
            return NotImplemented
        kwargs, dtype = kwargs or {}, self._autocast
        with torch._C.DisableTorchFunction():
            if dtype is None:
                return self._dispatch(func, args, kwargs)
            if self._is_cast_in_parts(func, args, kwargs):
                with self, torch.autocast("cpu", dtype):
                    return autocast.in_parts(func, args, kwargs)
            with self.under_autocast(None):
                return self._dispatch(func, args, kwargs)

    def _is_cast_in_parts(
        self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> bool:
        if not autocast.may_reach_parts(op) or op in _SCALAR_READS or checks.gives_bool(op, args):
            return False
        kwargs = {key: self._prepare(value) for key, value in kwargs.items()}
        return autocast.reaches_parts(op, self._prepare(args), kwargs)

    def _dispatch(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        tracer, schema = self._tracer, _schema(op)
        if op is aten.lift_fresh.default and not is_fake(args[0]):
            fake = tracer.held.lift(args[0])
            if active() is tracer:
                # It belongs to the region that makes it, which need not be the first to use it.
                tracer.value(fake)
            return fake
        if op in _SCALAR_READS and (constant := self._known.get(args[0])) is not None:
            with on_host():
                return op(constant)
        if checks.gives_bool(op, args) and active() is tracer:
            with self:
                return checks.answer_op(tracer, op, self._prepare(args), kwargs)
        if op is aten.detach_.default and tracer.constant(args[0]) is not None:
            return args[0]
        if op is aten.detach_.default and tracer.flow is not None and active() is tracer:
            tracer.detach_in_place(tracer.held.fake(args[0]))
            return args[0]
        if schema.changes_shape and not is_fake(args[0]):
            raise tracer.refuse(f"{schema.name} changes the shape of a closed-over tensor in place")

        if op is aten.tensor_split.tensor_indices_or_sections:
            # The tensor gives the shapes, so it can only be one that is the same in every call.
            if (constant := self._known.get(args[1])) is None:
                raise tracer.refuse(f"{schema.name} {_SHAPE_FROM_DATA}")
            with on_host():
                args = [args[0], constant.tolist(), *args[2:]]
            op = aten.tensor_split.indices if constant.dim() else aten.tensor_split.sections

        args = self._prepare(args)
        kwargs = {key: self._prepare(value) for key, value in kwargs.items()}
        if schema.offset is not None and active() is tracer:
            offset = [*args[schema.offset :], kwargs.get("storage_offset")][0]
            tracer.note_addressing(schema.name, args[0], is_from_start=offset is not None)
        is_counted = tracer.counts.are_in([args, *kwargs.values()]) and active() is tracer
        if active() is tracer:
            autograd_calls.check_op(tracer, args)
        if active() is tracer and not is_counted:
            large_calls.check(tracer, op, schema.name, args)
        if active() is tracer and (definition := registered_ops.find(schema.name)):
            expected = _inferred(op, args, kwargs)
            with self:
                return registered_ops.record(tracer, definition, args, kwargs, expected)
        operands = [*args, *kwargs.values()]
        if not schema.has_rule and (parts := decomposition.find(tracer, schema.name, op, operands)):
            # A mode is off while it handles a call, and the parts need it.
            with self:
                result = decomposition.run(tracer, schema.name, parts, args, kwargs)
            if result is not NotImplemented:
                return result
        is_counted |= schema.name in _SELECTING and active() is tracer
        if is_counted and schema.gives_tensors and not schema.is_note:
            return self._record_counted(op, args, kwargs)
        if tracer.has_made_up_strides and op in _RESHAPES and not _is_possible(op, args, kwargs):
            # It may be possible with the input's strides. The compiler refuses a write that would
            # show the difference.
            op, kwargs, args = _RESHAPES[op], {}, [*args, *kwargs.values()]
        if schema.name in _MISTYPED and active() is tracer:
            return self._record_untyped(op, args, kwargs, "is not supported in this form")
        try:
            # Some ops would lay their results out differently with gradients on.
            with nullcontext() if tracer.flow is None else torch.no_grad():
                result = op(*args, **kwargs)
        except RuntimeError as error:
            if isinstance(error, fake_tensor.DynamicOutputShapeException) and active() is tracer:
                return self._record_counted(op, args, kwargs)
            if (reason := _why_untyped(error)) is None:
                raise
            return self._record_untyped(op, args, kwargs, reason)
        return self._record(op, args, kwargs, result)

    def _record(
        self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
    ) -> object:
        tracer, schema = self._tracer, _schema(op)
        if schema.has_new_results and args and any(x is args[0] for x in tensors_in(result)):
            # PyTorch's type rules may return an operand that its kernel copies.
            result = pytree.tree_map_only(Tensor, aten.clone, result)
        results = list(tensors_in(result))
        # What gives Python a number without reading elements asks about types, which are fixed.
        is_query = result is not None and not results and not schema.writes
        if is_query or schema.is_note or active() is not tracer:
            return result
        if op is aten.detach.default and args[0] is self._just_made:
            # PyTorch ends each factory so, if anything else refers to the result.
            tracer.bind(result, tracer.value(args[0]))
            self._known.note(op, args, kwargs, results)
            return result
        self._just_made = None if any(True for _ in tensors_in(args)) else result
        if op in _CASTS and result is args[0] and result.dtype is torch.float32:
            self._record_cast(result)
        if tracer.has_made_up_strides and not schema.writes and args and result is args[0]:
            # The op might have copied if the fake tensor had the input's strides. That is for the
            # compiler to judge, so the result must have a value of its own.
            result = aten.alias(result)
            results = [result]
        if schema.has_output_mask and isinstance(result, tuple):
            # A result that is masked out is `None`, but keeps its place among the rule's.
            results = [tracer.fakes.new(torch.float32, [0]) if x is None else x for x in result]
        self._check_writes(op, args, kwargs)
        tracer.call(schema.name, args, kwargs, results)
        if not schema.has_output_mask:
            self._known.note(op, args, kwargs, results)
        self._note_effects(op, args, kwargs, results)
        return result

    def _record_cast(self, tensor: Tensor) -> None:
        """Makes later ops read an f32 tensor through a cast to f32, which counts in an f16 run.

        PyTorch returns the tensor itself, so the cast passes gradients whatever the grad mode.
        """
        tracer, ty = self._tracer, type_of(tensor)
        value, dtype, here = tracer.value(tensor), _native.DType(ty[0]), tracer.places.here()
        (cast,) = tracer.recorder.call("aten.to", [(None, value), ("dtype", dtype)], [ty], here)
        tracer.bind(tensor, cast)

    def _record_untyped(
        self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], reason: str
    ) -> object:
        """PyTorch reads values in some ops whose types do not depend on any, such as `ctc_loss`."""
        tracer, schema, returns = self._tracer, _schema(op), op._schema.returns
        is_new = [str(each.type) == "Tensor" and each.alias_info is None for each in returns]
        is_in_place = len(returns) == 1 and [at for at, _ in schema.writes] == [0]
        is_view = op is aten.narrow.Tensor
        has_form = returns and (all(is_new) or is_in_place or is_view)
        if not (schema.has_rule and has_form and active() is tracer):
            raise tracer.refuse(f"{schema.name} {reason}") from None
        self._check_writes(op, args, kwargs)
        results = tracer.call_untyped(schema.name, args, kwargs)
        self._note_effects(op, args, kwargs, results)
        if is_view:
            tracer.note_false_view(results[0], args[0])
        return args[0] if is_in_place else results[0] if len(returns) == 1 else tuple(results)

    def _record_counted(
        self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> object:
        """Where a size depends on data, the rule alone gives the types."""
        tracer, schema, returns = self._tracer, _schema(op), op._schema.returns
        self._check_writes(op, args, kwargs)
        is_view = returns and returns[0].alias_info is not None and not schema.writes
        viewed = args[0] if is_view else None
        results = tracer.call_untyped(schema.name, args, kwargs, viewed)
        self._note_effects(op, args, kwargs, results)
        self._just_made, tracer.has_made_up_strides = None, True
        if schema.changes_shape:
            with on_host():
                args[0].as_strided_(results[0].shape, results[0].stride())
        if schema.writes and returns and returns[0].alias_info is not None:
            results = list(_written(op, args, kwargs))
        if [str(each.type) for each in returns] == ["List[Tensor]"]:
            return results
        return None if not returns else results[0] if len(returns) == 1 else tuple(results)

    def _check_writes(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        for tensor in _written(op, args, kwargs):
            autograd_calls.check_write(self._tracer, tensor)
        for tensor in _updated_statistics(op, args):
            autograd_calls.check_repeat(self._tracer, tensor)

    def _note_effects(
        self,
        op: OpOverload,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        results: Sequence[Tensor],
    ) -> None:
        for tensor in _written(op, args, kwargs):
            self._tracer.note_write(tensor)
            if (flow := self._tracer.flow) is not None:
                flow.note_write(tensor, list(tensors_in([*args, *kwargs.values()])))
        for tensor in _updated_statistics(op, args):
            self._tracer.note_write(tensor)
        autograd_calls.note_reader(self._tracer, op, (args, kwargs), results)

    def _prepare(self, argument: Any) -> Any:
        """`argument` with fake tensors for real tensors."""
        tracer = self._tracer
        if isinstance(argument, Tensor):
            fake = tracer.held.fake(argument)
            if active() is tracer:
                tracer.value(fake)
            return fake
        if isinstance(argument, list | tuple):
            return [self._prepare(item) for item in argument]
        if isinstance(argument, torch.device) and argument.type != "cpu":
            raise tracer.refuse(
                f"the device `{argument}` is not supported; within forward, tensors on the IPU "
                "have the device `cpu`"
            )
        return argument


def _written(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Tensor]:
    for at, name in _schema(op).writes:
        yield from tensors_in(args[at] if at < len(args) else kwargs.get(name))


def _updated_statistics(op: OpOverload, args: Sequence[Any]) -> Iterator[Tensor]:
    if op in _UPDATING_NORMS:
        running_mean, running_var, is_updating = args[3:6]
        yield from tensors_in([running_mean, running_var] if is_updating else [])


def _inferred(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Tensor] | None:
    """Results of the types that PyTorch infers for the call, if it can."""
    try:
        with torch.no_grad():
            return list(tensors_in(op(*args, **kwargs)))
    except RuntimeError:
        return None


def _is_possible(view: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    try:
        view(*args, **kwargs)
    except (RuntimeError, ValueError):
        return False
    return True


def _why_untyped(error: RuntimeError) -> str | None:
    """Why PyTorch found no types for a call, unless that is because the call is wrong."""
    if isinstance(error, fake_tensor.DataDependentOutputException):
        return checks.READS_VALUE
    if isinstance(error, fake_tensor.DynamicOutputShapeException):
        return _SHAPE_FROM_DATA
    is_unsupported = isinstance(error, fake_tensor.UnsupportedOperatorException)
    if is_unsupported or any(words in str(error) for words in _NO_ELEMENTS):
        return "is not supported: PyTorch cannot find its result's type without running it"
    return None
