"""The back end for `torch.compile(model, backend="poptile")`.

Dynamo hands over a graph whose arguments are the model's inputs, its weights, and sizes and numbers
that may vary. The graph is compiled once for each set of types and numbers. Weights stay on the
device, and are uploaded again when their bytes change.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

import poptile
from poptile._backend_views import Views
from poptile._capture.nests import join, split
from poptile._capture.places import is_library, source_line
from poptile._capture.read_numbers import TensorItem
from poptile._capture.tracer import Tracer, active
from poptile._errors import Error, SharedMemoryError

# Each program of a graph holds the weights on its device.
_MOST_PROGRAMS = 8
_ASSERT = torch.ops.aten._assert_scalar.default
_COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt)


def backend(
    graph_module: fx.GraphModule, example_inputs: Sequence[object], **settings: Any
) -> Callable[..., Any]:
    """`torch.compile(..., options={"options": poptile.Options()})` sets the executors' options."""
    given = dict(settings.pop("options", None) or {})
    options = given.pop("options", None)
    if unknown := sorted([*settings, *given]):
        raise Error(
            f"the poptile back end does not take {', '.join(unknown)}; its one setting is "
            'options={"options": poptile.Options()}'
        )
    if options is None:
        options = poptile.Options()
    if not isinstance(options, poptile.Options):
        raise Error(f"the option `options` must be a poptile.Options, not {options!r}")
    if options.device_iterations != 1:
        raise Error(
            "torch.compile fixes the batch that a graph sees, so deviceIterations must be 1"
        )
    return _Compiled(graph_module, options)


class _Compiled:
    def __init__(self, graph: fx.GraphModule, options: poptile.Options) -> None:
        self._graph = graph
        self._options = options
        self._numbers = {at for at, node in enumerate(_placeholders(graph)) if _is_number(node)}
        # Dynamo drops the sources of the arguments once the back end has returned.
        self._names = [_users_name(node) for node in _placeholders(graph)]
        # The most recently used is last.
        self._programs: dict[Hashable, _Program] = {}

    def __call__(self, *arguments: Any) -> Any:
        # `repr` tells 1 from 1.0 and 0.0 from -0.0, and makes NaN equal to itself.
        key = tuple(
            (x.dtype, x.shape, x.stride(), at in self._numbers and repr(x.item()))
            if isinstance(x, Tensor)
            else repr(x)
            for at, x in enumerate(arguments)
        )
        program = self._programs.pop(key, None)
        if program is None:
            program = _Program(self._graph, arguments, self._numbers, self._names, self._options)
        self._programs[key] = program
        if len(self._programs) > _MOST_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        with torch.no_grad():
            returned = program(arguments)
        sources = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
        if not sources or not torch.is_grad_enabled():
            return returned
        outputs, structure = split(returned)
        return join([_without_gradient(output, sources) for output in outputs], structure)


class _Model(nn.Module):
    """Dynamo's graph as a module that has the weights as buffers, and takes the other tensors."""

    def __init__(self, graph: fx.GraphModule, arguments: Sequence[Any], numbers: set[int]) -> None:
        super().__init__()
        self._graph = graph
        self._count = len(arguments)
        self._fixed: dict[int, object] = {}
        # Each of these holds positions among the graph's arguments.
        self.data: list[int] = []
        self.weight_names: dict[int, str] = {}
        for at, (node, argument) in enumerate(zip(_placeholders(graph), arguments, strict=True)):
            if not isinstance(argument, Tensor):
                self._fixed[at] = argument
            elif at in numbers:
                self._fixed[at] = argument.detach().clone()
            elif isinstance(argument, nn.Parameter) or "_buffers_" in node.name:
                self.weight_names[at] = node.name
                self.register_buffer(node.name, argument)
            else:
                self.data.append(at)

    def forward(self, *data: Tensor) -> Any:
        tracer = active()
        assert tracer is not None, "only an executor calls this"
        weights = {at: self.get_buffer(name) for at, name in self.weight_names.items()}
        arguments = self._fixed | weights | dict(zip(self.data, data, strict=True))
        returned = _Replay(self._graph, tracer).run(*(arguments[at] for at in range(self._count)))
        if any(torch.is_tensor(x) and tracer.is_written(x) for x in self._fixed.values()):
            raise Error(
                "the graph both reads a tensor's value with `item` and writes to that tensor; "
                "put torch._dynamo.graph_break() between the two"
            )
        return returned


class _Program:
    """An executor, whose weights follow those that it is called with."""

    def __init__(
        self,
        graph: fx.GraphModule,
        arguments: Sequence[Any],
        numbers: set[int],
        names: Sequence[str],
        options: poptile.Options,
    ) -> None:
        self._model = _Model(graph, arguments, numbers)
        self._views = Views(graph, arguments, numbers)
        self._executor = poptile.inferenceModel(self._model, options)
        positions = {f"data[{index}]": at for index, at in enumerate(self._model.data)}
        positions |= {name: at for at, name in self._model.weight_names.items()}
        self._users_names = {name: names[at] for name, at in positions.items()}

    def __call__(self, arguments: Sequence[Any]) -> Any:
        # One graph may serve several layers, each with weights of its own.
        self._model._buffers |= {
            name: arguments[at] for at, name in self._model.weight_names.items()
        }
        try:
            returned = self._executor(*(arguments[at] for at in self._model.data))
        except Error as error:
            self._reword(error)
            raise
        return self._views.restore(returned, arguments)

    def _reword(self, error: Error) -> None:
        """Puts the user's names of the tensors in place of the executor's."""
        names = self._users_names
        error.message = re.sub("`(.+?)`", lambda it: f"`{names.get(it[1], it[1])}`", error.message)
        if isinstance(error, SharedMemoryError):
            error.message += (
                ". If the view is taken before a graph break, take it after the break, or remove "
                "the break, which fullgraph=True shows"
            )
        error.args = (error.message,)


class _Replay(fx.Interpreter):
    """Runs the graph, with each op at the place where Dynamo found it."""

    def __init__(self, graph: fx.GraphModule, tracer: Tracer) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self._tracer = tracer

    def run_node(self, n: fx.Node) -> Any:
        with self._tracer.places.fixed(_module_path(n.meta), _line(n.meta)):
            if _is_asserted(n) and self._require(n, *self.fetch_args_kwargs_from_env(n)[0]):
                return True
            if n.target is _ASSERT and self.fetch_args_kwargs_from_env(n)[0][0] is True:
                return None
            return super().run_node(n)

    def _require(self, node: fx.Node, left: Any, right: Any) -> bool:
        """Makes an asserted comparison a check on the tiles, if an operand is there."""
        compare: Any = node.target
        for user in node.users:
            message = str(user.args[1])
            if type(left) is TensorItem:
                left.require(compare, right, message)
            elif type(right) is TensorItem:
                right.require(lambda one, other: compare(other, one), left, message)
            else:
                return False
        return True


class _NoGradient(torch.autograd.Function):
    """Links an output to the tensors that need gradients, so that asking for them is an error."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *sources: Tensor) -> Tensor:
        return output.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise Error(
            'torch.compile(backend="poptile") runs inference only, so its results have no '
            "gradients; detach them, or train the model without it"
        )


def _without_gradient(output: Tensor, sources: Sequence[Tensor]) -> Tensor:
    is_inexact = output.is_floating_point() or output.is_complex()
    return _NoGradient.apply(output, *sources) if is_inexact else output


def _placeholders(graph: fx.GraphModule) -> list[fx.Node]:
    return [node for node in graph.graph.nodes if node.op == "placeholder"]


def _is_asserted(node: fx.Node) -> bool:
    """Whether it is a comparison that only assertions read."""
    readers = {user.target for user in node.users}
    return node.target in _COMPARISONS and readers == {_ASSERT}


def _is_number(node: fx.Node) -> bool:
    """Whether the graph reads the argument with `item`, as it does a float that has varied."""
    return any(user.op == "call_method" and user.target == "item" for user in node.users)


def _users_name(node: fx.Node) -> str:
    """`self.block.total` for Dynamo's `L['self']._modules['block']._buffers['total']`."""
    source = getattr(node.meta.get("grapharg"), "source", None)
    if source is None:
        return node.name
    # It is a method in older releases of PyTorch.
    name = source.name() if callable(source.name) else source.name
    name = re.sub(r"\._(?:modules|buffers|parameters)\['(\w+)'\]", r".\1", name)
    return re.sub(r"\b[LG]\['(\w+)'\]", r"\1", name)


def _module_path(meta: Mapping[str, Any]) -> str:
    """`layers.0` for Dynamo's `L['self'].layers[0]` or `L['self']._modules['layers'].0`."""
    stack = meta.get("nn_module_stack")
    if not stack:
        return ""
    source, _ = list(stack.values())[-1]
    words = re.findall(r"\w+", source.partition("]")[2])
    return ".".join(word for word in words if word != "_modules")


def _line(meta: Mapping[str, Any]) -> str:
    frames = re.findall(r'File "(.*)", line (\d+)', meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not is_library(frame[0])] or frames
    return source_line(frames[-1][0], int(frames[-1][1])) if frames else ""
