"""The hooks through which PyTorch hands its calls to a tracer.

Ops are taken at the dispatcher with autograd switched off. Autograd is where `linear` would become
`addmm` and attention a dozen ops, so they arrive whole. What never reaches the dispatcher, such as
`tolist`, is taken a level higher.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import fake_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from poptile._capture import control_flow, torch_settings
from poptile._capture.stand_ins import is_stand_in, memory_of, on_host
from poptile._capture.tracer import Tracer, activated, active

aten = torch.ops.aten

_READS_VALUE = (
    "reads a tensor's value into Python, where it would be fixed at compile time. Keep it a "
    "tensor: choose with torch.where or poptile.cond, index with index_select or "
    "poptile.dynamic_slice, or run this code in a poptile.CPU block"
)
_SHAPE_FROM_DATA = (
    "gives a shape that depends on a tensor's values, but shapes are fixed at compile time. Keep "
    "the whole tensor and mask it with torch.where"
)

_DEVICE = torch.ops.prim.device.default
_SCALAR_READS = {aten.item.default, aten._local_scalar_dense.default, aten.is_nonzero.default}
_ELEMENT_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
# `torch.Tensor([x])` calls these with the dispatcher's hook switched off.
_CONVERSIONS = {Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__bool__}
_MEMORY_ACCESSES = {Tensor.data_ptr, Tensor.__dlpack__, Tensor.apply_, Tensor.map_, Tensor.map2_}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_INDEXINGS = {Tensor.__getitem__, Tensor.__setitem__}
_DIFFERENTIATIONS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


@contextmanager
def intercepting(tracer: Tracer) -> Iterator[None]:
    """Within it, this thread's calls of PyTorch go to `tracer`."""
    try:
        with (
            torch_settings.for_capture(),
            torch.no_grad(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            activated(tracer),
            tracer.stand_ins.mode,
            _Ops(tracer),
            _Functions(tracer),
        ):
            yield
    except Exception:
        if tracer.failure is None:
            raise
    if tracer.failure is not None:
        raise tracer.failure


@dataclass(frozen=True)
class _Schema:
    name: str
    # The position and name of each argument that is written to.
    writes: tuple[tuple[int, str], ...]
    changes_shape: bool
    # Whether it only informs a profiler or checks types.
    is_note: bool


@cache
def _schema(op: OpOverload) -> _Schema:
    arguments = enumerate(op._schema.arguments)
    name = op._schema.name.replace("::", ".")
    return _Schema(
        name,
        tuple((at, a.name) for at, a in arguments if a.alias_info and a.alias_info.is_write),
        torch.Tag.inplace_view in op.tags,
        op.namespace == "profiler" or name == "aten._assert_tensor_metadata",
    )


class _Ops(TorchDispatchMode):
    """Has PyTorch infer each op's results, and records the op."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracer = tracer
        # The result of the last op, if that had no tensor arguments.
        self._just_made: Any = None

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        if func is _DEVICE and is_stand_in(args[0]):
            return args[0].fake_device
        with torch._C.DisableTorchFunction():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        tracer, schema = self._tracer, _schema(op)
        if op is aten.lift_fresh.default and not is_stand_in(args[0]):
            stand_in = tracer.held.lift(args[0])
            if active() is tracer:
                # It belongs to the region that makes it, which need not be the first to use it.
                tracer.value(stand_in)
            return stand_in
        if op in _SCALAR_READS and (constant := tracer.constant(args[0])) is not None:
            with on_host():
                return op(constant)
        if op is aten.detach_.default and tracer.constant(args[0]) is not None:
            return args[0]
        if schema.changes_shape and not is_stand_in(args[0]):
            raise tracer.refuse(f"{schema.name} changes the shape of a closed-over tensor in place")

        args = self._prepare(args)
        kwargs = {key: self._prepare(value) for key, value in kwargs.items()}
        result = self._infer(op, args, kwargs)
        results = list(_tensors(result))
        # What gives Python a number without reading elements asks about types, which are fixed.
        is_query = result is not None and not results and not schema.writes
        if is_query or schema.is_note or active() is not tracer:
            return result
        if op is aten.detach.default and args[0] is self._just_made:
            # PyTorch ends each factory so, if anything else refers to the result.
            tracer.bind(result, tracer.value(args[0]))
            return result
        self._just_made = None if any(True for _ in _tensors(args)) else result
        if tracer.has_strided_input and not schema.writes and args and result is args[0]:
            # The op might have copied if the stand-in had the input's strides. That is for the
            # compiler to judge, so the result must have a value of its own.
            result = aten.alias(result)
            results = [result]
        tracer.call(schema.name, args, kwargs, results)
        for at, name in schema.writes:
            for tensor in _tensors(args[at] if at < len(args) else kwargs.get(name)):
                tracer.note_write(tensor)
        return result

    def _prepare(self, argument: Any) -> Any:
        """`argument` with stand-ins for real tensors."""
        tracer = self._tracer
        if isinstance(argument, Tensor):
            stand_in = tracer.held.stand_in(argument)
            if active() is tracer:
                tracer.value(stand_in)
            return stand_in
        if isinstance(argument, list | tuple):
            return [self._prepare(item) for item in argument]
        if isinstance(argument, torch.device) and argument.type != "cpu":
            raise tracer.refuse(
                f"the device `{argument}` is not supported; within forward, tensors on the IPU "
                "have the device `cpu`"
            )
        return argument

    def _infer(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            return op(*args, **kwargs)
        except fake_tensor.DataDependentOutputException:
            reason = _READS_VALUE
        except fake_tensor.DynamicOutputShapeException:
            reason = _SHAPE_FROM_DATA
        except fake_tensor.UnsupportedOperatorException:
            reason = "is not supported: PyTorch cannot find its result's type without running it"
        raise self._tracer.refuse(f"{_schema(op).name} {reason}")


class _Functions(TorchFunctionMode):
    """Takes the calls that would otherwise get past the dispatcher."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        tracer, kwargs = self._tracer, kwargs or {}
        if isinstance(func, HigherOrderOperator):
            if func.name() != "cond" or active() is not tracer:
                raise tracer.refuse(
                    f"the higher-order op {func.name()} is not supported; poptile.for_loop, "
                    "poptile.cond and torch.cond are"
                )
            # A mode is off while it handles a call, and the branches need it.
            with self:
                return control_flow.torch_cond(tracer, *args, **kwargs)
        if func is Tensor.__bool__ and _asks_for_a_hint(sys._getframe(1)):
            return False
        if func in _ELEMENT_READS or (func in _CONVERSIONS and _is_hidden()):
            return self._read(func, args, kwargs)
        if func in _MEMORY_ACCESSES:
            raise tracer.refuse(f"{func.__name__} {_READS_VALUE}")
        if func in _DIFFERENTIATIONS:
            raise tracer.refuse(f"{func.__name__} cannot be called within forward")
        if func in _CONSTRUCTORS:
            args = [self._numbers(func, argument) for argument in args]
            kwargs = {key: self._numbers(func, value) for key, value in kwargs.items()}
        elif func in _INDEXINGS and isinstance(args[1], list | tuple):
            index = [self._numbers(func, item) for item in args[1]]
            args = [args[0], index if isinstance(args[1], list) else tuple(index), *args[2:]]
        elif func == _SET_DATA:
            self._set_data(*args)
            return None
        elif func is Tensor.__deepcopy__:
            return args[0].clone()
        elif func is Tensor.contiguous and tracer.has_strided_input:
            # The method would trust the stand-in's strides, and return it without any op.
            return aten.contiguous(*args, **kwargs)
        return func(*args, **kwargs)

    def _read(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> object:
        constant = self._tracer.constant(args[0])
        if constant is None:
            raise self._tracer.refuse(f"{func.__name__} {_READS_VALUE}")
        with on_host():
            result = func(constant.detach().clone(), *args[1:], **kwargs)
        if not isinstance(result, list | int | float | complex):
            # A write to the array would not reach the tensor.
            result.flags.writeable = False
        return result

    def _numbers(self, func: Callable[..., Any], data: object) -> object:
        """`data` with numbers for tensors in lists, which PyTorch would read behind every hook."""
        if not isinstance(data, list | tuple):
            return data
        tensors = list(_tensors(data))
        if not tensors:
            return data
        if any(self._tracer.constant(tensor) is None for tensor in tensors):
            raise self._tracer.refuse(
                f"{func.__name__} reads the values of the tensors in a list into Python; join "
                "them with torch.stack"
            )
        constant = self._tracer.constant
        return [constant(x) if isinstance(x, Tensor) else self._numbers(func, x) for x in data]

    def _set_data(self, tensor: Tensor, data: Tensor) -> None:
        """Only `x.data += y` is allowed, which ends by giving `x` the data that it has."""
        old, new = (
            (memory_of(t), t.dtype, t.shape, t.stride(), t.storage_offset())
            for t in map(self._tracer.held.stand_in, (tensor, data))
        )
        if old != new:
            raise self._tracer.refuse("assigning to `.data` is not supported; use `.data.copy_`")


def _asks_for_a_hint(frame: FrameType) -> bool:
    """Whether `nn.Transformer` is asking if its mask is causal.

    On a no it applies the mask as given, which is right for every mask.
    """
    name = frame.f_globals.get("__name__"), frame.f_code.co_name
    return name == ("torch.nn.modules.transformer", "_detect_is_causal_mask")


def _is_hidden() -> bool:
    """Whether ops would get past the dispatcher's hook."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
