"""Gives back the aliasing of a Dynamo graph's outputs.

An executor returns fresh tensors. But a graph may end in the middle of a function, whose rest may
write through an output that is a view of an argument or of another output.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode

from poptile._capture.fakes import memory_of
from poptile._capture.nests import join, split


@dataclass(frozen=True)
class _View:
    """Where an output lies: in an argument, from its first element, or else in shared memory."""

    argument: int | None
    memory: int
    memory_bytes: int
    offset_bytes: int
    strides: tuple[int, ...]


class Views:
    """The outputs that alias, for arguments of one set of types and strides."""

    def __init__(self, graph: fx.GraphModule, arguments: Sequence[Any], numbers: set[int]) -> None:
        """`numbers` has the positions of the tensors whose values the graph reads."""
        self._views = _find(graph, arguments, numbers) if _may_alias(graph) else {}

    def restore(self, returned: Any, arguments: Sequence[Any]) -> Any:
        if not self._views:
            return returned
        outputs, structure = split(returned)
        memories: dict[int, torch.UntypedStorage] = {}
        for index, view in self._views.items():
            output, offset = outputs[index], view.offset_bytes
            if view.argument is not None:
                base = arguments[view.argument]
                offset += base.storage_offset() * base.itemsize
                alias = base.detach().as_strided(
                    output.shape, view.strides, offset // base.itemsize
                )
            else:
                if view.memory not in memories:
                    memories[view.memory] = torch.UntypedStorage(view.memory_bytes)
                geometry = offset // output.itemsize, output.shape, view.strides
                alias = output.new_empty(0).set_(memories[view.memory], *geometry)
                # An expanded axis has one element in memory.
                once = tuple(slice(None if stride else 1) for stride in view.strides)
                alias[once] = output[once]
            outputs[index] = alias
        return join(outputs, structure)


def _may_alias(graph: fx.GraphModule) -> bool:
    """Whether two of the arguments and outputs share memory in Dynamo's own trace."""
    nodes = [node for node in graph.graph.nodes if node.op == "placeholder"]
    nodes += graph.graph.output_node().all_input_nodes
    examples, _ = split([node.meta.get("example_value") for node in nodes])
    return len(set(map(memory_of, examples))) < len(examples)


def _find(graph: fx.GraphModule, arguments: Sequence[Any], numbers: set[int]) -> dict[int, _View]:
    """By the output's position. Dynamo's sizes may be symbolic, so the graph is traced again."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    inputs = list(arguments)
    for at, argument in enumerate(arguments):
        if at in numbers:
            value = argument.tolist()
            with mode:
                inputs[at] = torch.tensor(value, dtype=argument.dtype)
        elif isinstance(argument, Tensor):
            with mode:
                inputs[at] = torch.empty_strided(
                    argument.shape, argument.stride(), dtype=argument.dtype
                )
    owners = {memory_of(x): at for at, x in enumerate(inputs) if isinstance(x, Tensor)}
    with mode, torch.no_grad():
        outputs, _ = split(graph(*inputs))
    users = Counter(map(memory_of, outputs))
    return {
        index: _View(
            owners.get(memory),
            memory,
            output.untyped_storage().nbytes(),
            int(output.storage_offset()) * output.itemsize,
            output.stride(),
        )
        for index, output in enumerate(outputs)
        if (memory := memory_of(output)) in owners or users[memory] > 1
    }
