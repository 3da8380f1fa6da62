"""What a training `forward` asks of autograd: each is answered, or else refused."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.nn.modules import module as nn_module
from torch.overrides import TorchFunctionMode

from poptile._capture.dropped_arguments import restored
from poptile._capture.gradient_flow import GradientFlow
from poptile._capture.nests import tensors_in
from poptile._capture.places import source_line
from poptile._capture.saved_tensors import SEEN_BY_BACKWARD, Reader, op_saves
from poptile._capture.tracer import Tracer, activated, active
from poptile._errors import Error

_NO_HOOKS = "the device runs no hooks in backward; change a gradient with an autograd.Function"
_HOOKS = {Tensor.register_hook, Tensor.register_post_accumulate_grad_hook}

_REQUIRES_GRAD, _IS_LEAF, _GRAD_FN, _DATA = (
    getattr(Tensor, name) for name in ("requires_grad", "is_leaf", "grad_fn", "data")
)

# The losses that PyTorch writes in Python, always or when they are given a weight.
_COMPOSED_LOSSES = {
    F.gaussian_nll_loss,
    F.multilabel_soft_margin_loss,
    F.triplet_margin_with_distance_loss,
}
_WEIGHTED_LOSSES = {F.l1_loss, F.mse_loss}
# Autograd takes no note of these, so a float tensor keeps its history, as under `no_grad`.
_UNSEEN_WRITES = {Tensor.logical_and_, Tensor.logical_not_, Tensor.logical_or_, Tensor.logical_xor_}


class AutogradCalls(TorchFunctionMode):
    """Answers from what the tracer has tracked, since autograd is switched off."""

    def __init__(self, tracer: Tracer, flow: GradientFlow) -> None:
        super().__init__()
        self._tracer, self._flow = tracer, flow

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        tracer, flow, kwargs = self._tracer, self._flow, restored(func, kwargs)
        if active() is not tracer:
            return func(*args, **kwargs)
        if func in _HOOKS:
            raise tracer.refuse(f"{func.__name__}: {_NO_HOOKS}")
        if func == _REQUIRES_GRAD.__get__:
            return flow.requires_grad(args[0])
        if func == _REQUIRES_GRAD.__set__ or func is Tensor.requires_grad_:
            flow.set_requires_grad(args[0], [*args[1:], *kwargs.values(), True][0])
            return args[0] if func is Tensor.requires_grad_ else None
        if func == _IS_LEAF.__get__:
            return flow.is_leaf(args[0])
        if func == _GRAD_FN.__get__:
            return None if flow.is_leaf(args[0]) else _Node(tracer)
        if func == _DATA.__get__:
            alias = args[0].detach()
            flow.note_data(alias)
            return alias
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone()
        if func is Tensor.retain_grad:
            return None
        if func in _UNSEEN_WRITES:
            with torch.no_grad():
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if kwargs.get("requires_grad") is True and isinstance(result, Tensor):
            flow.set_requires_grad(result, True)
        is_weighted = func in _WEIGHTED_LOSSES and kwargs.get("weight") is not None
        if is_weighted or func in _COMPOSED_LOSSES:
            return as_loss(tracer, result)
        return result


class _Node:
    """A `grad_fn`, of which only its presence can be known."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise self._tracer.refuse(f"grad_fn.{name}: there is no autograd graph, and {_NO_HOOKS}")


def as_loss(tracer: Tracer, value: Tensor) -> Tensor:
    """An alias of `value` that counts as a loss."""
    with activated(None):
        loss: Tensor = torch.ops.aten.alias(value)
    tracer.call("poptile.loss", [value], {}, [loss])
    return loss


def note_reader(
    tracer: Tracer,
    op: OpOverload,
    arguments: tuple[Sequence[Any], Mapping[str, Any]],
    results: Sequence[Tensor],
) -> None:
    """Remembers a recorded call, if it may have saved tensors for backward."""
    flow, operands = tracer.flow, list(tensors_in([*arguments[0], *arguments[1].values()]))
    if flow is None or not flow.reaches(operands):
        return
    requiring = [x for x in operands if flow.requires_grad(x)]
    saves = partial(op_saves, op, arguments, results, requiring)
    reader = Reader(str(op.overloadpacket), results, tracer.is_in_region, saves)
    for tensor in (*operands, *results):
        flow.note_reader(reader, tensor)


def check_repeat(tracer: Tracer, target: Tensor) -> None:
    """Refuses a write to the module's state that PyTorch's backward would make again."""
    is_repeated = tracer.flow is not None and tracer.flow.is_checkpointed
    held = tracer.held.owner(target) if is_repeated else None
    if held is not None and held.kind != "made in forward":
        raise tracer.refuse(
            f"a function under torch.utils.checkpoint changes `{held.name}`, and PyTorch's "
            "backward would change it again. Call the function directly; to save memory, use "
            "poptile.recomputationCheckpoint"
        )


def check_write(tracer: Tracer, target: Tensor) -> None:
    """Refuses a write that PyTorch's backward would see or repeat. It comes before the write."""
    if (flow := tracer.flow) is None:
        return
    check_repeat(tracer, target)
    for reader in flow.take_unaware_readers(target):
        message = SEEN_BY_BACKWARD.format(op=reader.name)
        if reader.is_in_region:
            raise tracer.refuse(message)
        # Only the compiler knows whether the loss depends on that call.
        with torch.enable_grad():
            for result in reader.results:
                tracer.call("poptile.forbid_gradient", [result, message], {}, [])


def check_op(tracer: Tracer, args: Sequence[Any]) -> None:
    """Refuses an op whose gradient PyTorch would give other values."""
    if tracer.flow is None or not tracer.flow.reaches(list(tensors_in(args))):
        return
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    # PyTorch's own only move or recompute what is saved.
    if hooks is not None and not getattr(hooks[0], "__module__", "").startswith("torch."):
        raise tracer.refuse(f"saved_tensors_hooks: {_NO_HOOKS}")


def check_hooks(root: nn.Module) -> None:
    """Refuses the hooks that backward would call."""
    everywhere = nn_module._global_backward_hooks, nn_module._global_backward_pre_hooks
    _refuse_any("every module has a backward hook", everywhere)
    for path, module in root.named_modules():
        hooks = module._backward_hooks, module._backward_pre_hooks
        _refuse_any(f"`{path or type(root).__name__}` has a backward hook", hooks)
    for name, parameter in root.named_parameters():
        if parameter.requires_grad:
            on_gradient = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
            _refuse_any(f"`{name}` has a hook on its gradient", on_gradient)


def _refuse_any(what: str, tables: Iterable[Mapping[Any, Any] | None]) -> None:
    for hook in (hook for table in tables for hook in (table or {}).values()):
        code = getattr(hook, "__code__", None)
        line = source_line(code.co_filename, code.co_firstlineno) if code else ""
        raise Error(f"{what}, but {_NO_HOOKS}", location=line)
