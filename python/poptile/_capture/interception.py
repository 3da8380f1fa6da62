"""The hooks through which PyTorch hands its calls to a tracer.

Ops are taken at the dispatcher with autograd switched off. Autograd is where `linear` would become
`addmm` and attention a dozen ops, so they arrive whole. What never reaches the dispatcher, such as
`tolist`, is taken a level higher.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode

from poptile._capture import (
    autocast,
    batched_nms,
    control_flow,
    cumulative_norm,
    custom_gradients,
    distributions,
    host_state,
    observers,
    read_numbers,
    registered_ops,
    scalar_indices,
    sync_norm,
    torch_settings,
)
from poptile._capture.aten_calls import OpHook
from poptile._capture.autograd_calls import AutogradCalls
from poptile._capture.checks import READS_VALUE
from poptile._capture.counts import SYMBOLIC
from poptile._capture.dropped_arguments import restored
from poptile._capture.fakes import is_fake, is_wrapper, memory_of, on_host
from poptile._capture.function_hook import taking_functions
from poptile._capture.nests import tensors_in
from poptile._capture.packed import PackedSequences
from poptile._capture.tracer import Tracer, activated, active
from poptile._logging import log_no_effect

aten = torch.ops.aten

_ELEMENT_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
# `torch.Tensor([x])` calls these with the dispatcher's hook switched off.
_CONVERSIONS = {Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__bool__}
_MEMORY_ACCESSES = {Tensor.data_ptr, Tensor.__dlpack__, Tensor.apply_, Tensor.map_, Tensor.map2_}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_INDEXINGS = {Tensor.__getitem__, Tensor.__setitem__}
_DIFFERENTIATIONS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_GET_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
_GET_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]

_CHUNKED_LOSS = getattr(F, "linear_cross_entropy", None)


@contextmanager
def intercepting(tracer: Tracer) -> Iterator[None]:
    """Within it, this thread's calls of PyTorch go to `tracer`."""
    try:
        with (
            torch_settings.for_capture(),
            host_state.noticed(tracer),
            distributions.without_branches(),
            batched_nms.without_branches(),
            torch.set_grad_enabled(tracer.flow is not None),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            activated(tracer),
            tracer.fakes.mode,
            OpHook(tracer) as ops,
            _Functions(tracer, ops),
            _for_training(tracer),
        ):
            yield
    except Exception as error:
        # That is what C code raises if it is given a number of `read_numbers`.
        if tracer.failure is None and not (tracer.unchecked and isinstance(error, TypeError)):
            raise
    if tracer.failure is not None:
        raise tracer.failure
    if tracer.unchecked:
        raise tracer.unchecked[0]


@contextmanager
def _for_training(tracer: Tracer) -> Iterator[None]:
    if tracer.flow is None:
        yield
        return
    with taking_functions(), _answering_autograd(tracer):
        yield
        tracer.flow.check_end()


def _answering_autograd(tracer: Tracer) -> AbstractContextManager[object]:
    return nullcontext() if tracer.flow is None else AutogradCalls(tracer, tracer.flow)


class _Functions(TorchFunctionMode):
    """Takes the calls that would otherwise get past the dispatcher."""

    def __init__(self, tracer: Tracer, ops: OpHook) -> None:
        super().__init__()
        self._tracer, self._ops = tracer, ops
        self._packed = PackedSequences(tracer, ops.known)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        # The module keeps its real tensors. Some methods, such as `.data`, would use one without
        # any op, so each gets the fake tensor. One that returns its tensor returns the real one.
        kwargs = {key: self._fake(value) for key, value in restored(func, kwargs).items()}
        given = [self._fake(argument) for argument in args]
        result = self._call(func, given, kwargs)
        return args[0] if args and result is given[0] else result

    def _fake(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor) or is_fake(argument) or is_wrapper(argument):
            return argument
        return self._tracer.held.fake(argument)

    def _call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> object:
        tracer = self._tracer
        if func == _GET_REQUIRES_GRAD:
            tracer.reads_requires_grad = True
        if func == _GET_GRAD and (held := tracer.held.get(args[0])) and held.kind == "parameter":
            with on_host():
                tracer.watch.attribute(f"{held.name}.grad", held.tensor, "grad")
                return held.tensor.grad
        if isinstance(func, HigherOrderOperator):
            if active() is not tracer:
                raise tracer.refuse(f"the higher-order op {func.name()} is not supported here")
            # A mode is off while it handles a call, and the bodies need it. The keywords only say
            # what those write to, which the capture sees for itself.
            with self, _answering_autograd(tracer):
                return control_flow.higher_order_op(tracer, func.name(), args)
        is_op = isinstance(func, OpOverload | OpOverloadPacket) and active() is tracer
        if is_op and (definition := custom_gradients.library_definition(func)) is not None:
            own = registered_ops.find(definition._qualname)
            if own is None or own.gradient is None:
                kernel = None if own is None else own.expansion
                with self, _answering_autograd(tracer):
                    return custom_gradients.library_op(tracer, definition, kernel, args, kwargs)
        if func is Tensor.__bool__ and _asks_for_a_hint(_caller()):
            return False
        if active() is tracer and (packed := self._packed.find(func, args, _caller())):
            with self, _answering_autograd(tracer):
                return packed(*args, **kwargs)
        if func in (Tensor.__float__, Tensor.item) and cumulative_norm.reads_count(tracer, args[0]):
            return math.nan
        if func is F.batch_norm and (count := cumulative_norm.count_for(kwargs)) is not None:
            with self, _answering_autograd(tracer):
                return cumulative_norm.batch_norm(count, *args, **kwargs)
        if func is F.batch_norm and sync_norm.is_synchronized(tracer):
            return sync_norm.record(tracer, *args, **kwargs)
        if func is torch.fused_moving_avg_obs_fake_quant:
            with self, _answering_autograd(tracer):
                return observers.observe_and_quantize(*args, **kwargs)
        if func is Tensor.item and self._is_number_of_tiles(args[0]):
            with self, _answering_autograd(tracer):
                return read_numbers.read(tracer, args[0])
        if func in _ELEMENT_READS or (func in _CONVERSIONS and _is_hidden()):
            return self._read(func, args, kwargs)
        if func in _MEMORY_ACCESSES:
            raise tracer.refuse(f"{func.__name__} {READS_VALUE}")
        if func in _DIFFERENTIATIONS:
            raise tracer.refuse(f"{func.__name__} cannot be called within forward")
        if func in _INDEXINGS and active() is tracer:
            args = [
                args[0],
                scalar_indices.with_bounds(tracer, args[1], self._ops.known),
                *args[2:],
            ]
        if func in _INDEXINGS and (taken := scalar_indices.take_out(tracer, args[0], args[1])):
            return taken.read() if func is Tensor.__getitem__ else taken.write(args[2])
        if func in _CONSTRUCTORS - {Tensor.new} and args and isinstance(args[-1], SYMBOLIC):
            own = args[0].dtype if len(args) > 1 else None
            return tracer.as_tensor(args[-1], kwargs.get("dtype") or own)
        if func in _CONSTRUCTORS:
            args = [self._numbers(func, argument) for argument in args]
            kwargs = {key: self._numbers(func, value) for key, value in kwargs.items()}
        elif func in _INDEXINGS and isinstance(args[1], list | tuple):
            index = [self._numbers(func, item) for item in args[1]]
            args = [args[0], index if isinstance(args[1], list) else tuple(index), *args[2:]]
        elif func == _SET_DATA:
            self._set_data(*args)
            return None
        elif func is _CHUNKED_LOSS and _only_saves_memory(kwargs.get("options"), args[0]):
            log_no_effect("linear_cross_entropy's options", "the logits are computed whole")
            return _in_one_chunk(func, args, kwargs)
        elif func is Tensor.__deepcopy__:
            return args[0].clone()
        elif func is Tensor.contiguous and tracer.has_made_up_strides:
            # The method would trust the fake tensor's strides, and return it without any op.
            return aten.contiguous(*args, **kwargs)
        with self._ops.under_autocast(autocast.current()):
            return func(*args, **kwargs)

    def _is_number_of_tiles(self, tensor: Tensor) -> bool:
        is_number = tensor.numel() == 1 and tensor.dtype is not torch.bool
        is_real = is_number and not tensor.is_complex()
        return is_real and active() is self._tracer and self._ops.known(tensor) is None

    def _read(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> object:
        constant = self._tracer.constant(args[0])
        if constant is None:
            raise self._tracer.refuse(f"{func.__name__} {READS_VALUE}")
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
        tensors = list(tensors_in(data))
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
            for t in map(self._tracer.held.fake, (tensor, data))
        )
        if old != new:
            raise self._tracer.refuse("assigning to `.data` is not supported; use `.data.copy_`")


def _caller() -> FrameType:
    """The frame whose call the modes are handling."""
    frame = sys._getframe(2)
    while frame.f_code.co_name == "__torch_function__" and frame.f_back is not None:
        frame = frame.f_back
    return frame


def _asks_for_a_hint(frame: FrameType) -> bool:
    """Whether `nn.Transformer` is asking if its mask is causal.

    On a no it applies the mask as given, which is right for every mask.
    """
    name = frame.f_globals.get("__name__"), frame.f_code.co_name
    return name == ("torch.nn.modules.transformer", "_detect_is_causal_mask")


def _only_saves_memory(options: Any, features: Tensor) -> bool:
    """Whether these options choose chunks, but no precision beyond that of `_in_one_chunk`."""
    wide = torch.promote_types(features.dtype, torch.float32)
    return options is not None and options.acc_dtype in (None, features.dtype, wide)


def _in_one_chunk(loss: Callable[..., Tensor], args: Sequence[Any], kwargs: Any) -> Tensor:
    """The loss without its options. On 16-bit floats it computes in f32, and rounds once."""
    dtype = args[0].dtype

    def widened(value: object) -> object:
        if isinstance(value, Tensor) and value.dtype is dtype:
            return value.to(torch.promote_types(dtype, torch.float32))
        return value

    named = {key: widened(value) for key, value in kwargs.items() if key != "options"}
    return loss(*map(widened, args), **named).to(dtype)


def _is_hidden() -> bool:
    """Whether ops would get past the dispatcher's hook."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
