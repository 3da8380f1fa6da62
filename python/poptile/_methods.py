"""Methods of the user's module that are called through an executor.

A method is Python, and runs on the host. But wherever it calls the module or one of its parts, that
call runs on the device, and so does the `generate` of a model from `transformers`.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from poptile._arguments import Arguments, Callee, Parameters
from poptile._capture import shadows
from poptile._errors import Error
from poptile._runner import Runner


def routed(module: nn.Module, name: str, runner: Callable[[bool], Runner]) -> Callable[..., Any]:
    """The method `name` of `module`. Each call of the model asks for a `runner`, and says whether
    it is `generate`."""

    @functools.wraps(getattr(module, name))
    def method(*args: object, **kwargs: object) -> object:
        router = _Router(module, runner)
        with router.routing():
            result = getattr(module, name)(*args, **kwargs)
        return _resumed(result, router) if inspect.isgenerator(result) else result

    return method


class _Router:
    """Gives the methods that run the model a form that does so on the device."""

    def __init__(self, module: nn.Module, runner: Callable[[bool], Runner]) -> None:
        self._paths = {id(part): path for path, part in module.named_modules()}
        self._runner = runner

    def routing(self) -> AbstractContextManager[None]:
        return shadows.redirected(self._redirect)

    def _redirect(self, part: Any, name: str, value: Any) -> object:
        if name not in ("forward", "generate") or id(part) not in self._paths:
            return value
        path = self._paths[id(part)]
        if name == "forward":
            return functools.wraps(value)(functools.partial(self._forward, part, path))
        # A program that has such a model has imported this.
        utils = sys.modules.get("transformers.generation.utils")
        if utils is None or not isinstance(part, utils.GenerationMixin):
            return value
        from poptile._generation import generating

        return generating(part, path, self._runner(True)).generate

    def _forward(self, part: nn.Module, path: str, /, *args: object, **kwargs: object) -> object:
        if torch._C._functorch.peek_interpreter_stack() is not None:
            raise Error(
                "a method cannot run the model on the device within a transform such as "
                "torch.vmap. Move the transform into `forward`, or call the method of `model`"
            )
        with shadows.redirected(None):
            callee = Callee(f"{path}.forward".lstrip("."), lambda *a, **k: part.forward(*a, **k))
            arguments = Arguments(Parameters(part.forward), args, kwargs, callee)
            outputs = self._runner(False).call(arguments)
            sources = [x for x in (*arguments.tensors, *part.parameters()) if x.requires_grad]
        for tensor in pytree.tree_leaves(outputs) if sources and torch.is_grad_enabled() else ():
            if isinstance(tensor, Tensor) and tensor.is_floating_point():
                _NoGradient.apply(tensor, sources[0])
        return outputs


class _NoGradient(torch.autograd.Function):
    """Marks a result that PyTorch would differentiate, so no gradient silently lacks a term."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, source: Tensor) -> Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise Error(
            "a method that is called through an executor runs the model on the device, which "
            "gives it no gradient. Call the method of the executor's `model` to use the host"
        )


def _resumed(steps: Generator[Any, Any, Any], router: _Router) -> Generator[Any, Any, Any]:
    """A generator's code runs only when it is resumed."""
    sent = None
    try:
        while True:
            with router.routing():
                item = steps.send(sent)
            sent = yield item
    except StopIteration as end:
        return end.value
    finally:
        steps.close()
