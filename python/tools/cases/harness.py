"""What a case is, and how it is saved."""

import copy
import shutil
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

FORMS = ("model.pt", "model.pt2", "core.pt2")
# The forms that keep PyTorch's high-level ops, for ops that decompose into unsupported ones.
UNDECOMPOSED = ("model.pt", "model.pt2")
EXPORTED = ("model.pt2", "core.pt2")
SCRIPTED = ("scripted.pt",)

Inputs = Callable[[], tuple[Any, ...]]
Forward = Callable[..., object]


@dataclass(frozen=True)
class Case:
    name: str
    module: Callable[[], nn.Module]
    inputs: Inputs
    forms: Sequence[str] = FORMS
    # Other inputs to export with, and which of their axes are dynamic.
    dynamic: tuple[Inputs, Any] | None = None


class Function(nn.Module):
    """A module without weights."""

    def __init__(self, function: Forward) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any) -> object:
        return traceable(self.function(*inputs))


def traceable(results: object) -> object:
    """`results` with tuples for lists of anything but tensors, which a trace cannot return."""
    is_nested = isinstance(results, list) and not all(isinstance(x, Tensor) for x in results)
    if isinstance(results, list | tuple) and (is_nested or type(results) is tuple):
        return tuple(map(traceable, results))
    return results


class Cases(list[Case]):
    def add(
        self,
        inputs: Inputs,
        forms: Sequence[str] = FORMS,
        dynamic: tuple[Inputs, Any] | None = None,
    ) -> Callable[[Forward], Forward]:
        """Makes a case of the function or the module class that it decorates."""

        def register(forward: Forward) -> Forward:
            def module() -> nn.Module:
                made = forward() if isinstance(forward, type) else Function(forward)
                assert isinstance(made, nn.Module)
                return made

            name = "".join(f"_{c.lower()}" if c.isupper() else c for c in forward.__name__)
            self.append(Case(name.lstrip("_"), module, inputs, forms, dynamic))
            return forward

        return register


def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=torch.float64).to(dtype)


def integers(low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.randint(low, high, shape).to(dtype)


def flags(*shape: int) -> Tensor:
    return torch.rand(shape) < 0.5


def extremes() -> Tensor:
    """The values at which formulas break."""
    inf, nan = float("inf"), float("nan")
    return torch.tensor(
        [0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -3.0, 1e-20, 100.0, -100.0, inf, -inf, nan]
    )


def save_case(case: Case, folder: Path) -> None:
    torch.manual_seed(zlib.crc32(case.name.encode()))
    module, inputs = case.module().eval(), case.inputs()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with torch.no_grad():
        save_results(module, inputs, folder)
        if "model.pt" in case.forms:
            trace(module, inputs).save(folder / "model.pt")
        if "scripted.pt" in case.forms:
            torch.jit.script(module).save(folder / "scripted.pt")
        examples, shapes = (case.dynamic[0](), case.dynamic[1]) if case.dynamic else (inputs, None)
        if set(EXPORTED) & set(case.forms):
            program = torch.export.export(module, examples, dynamic_shapes=shapes)
            if "model.pt2" in case.forms:
                torch.export.save(program, folder / "model.pt2")
            if "core.pt2" in case.forms:
                torch.export.save(program.run_decompositions(), folder / "core.pt2")


def trace(module: nn.Module, inputs: tuple[Any, ...]) -> Any:
    """Tracing runs the module, so what that changes is put back."""
    running = copy.deepcopy(module)
    traced = torch.jit.trace(running, copy.deepcopy(inputs), check_trace=False, strict=False)
    for changed, original in zip(running.buffers(), module.buffers(), strict=True):
        changed.copy_(original)
    return traced


def save_results(module: nn.Module, inputs: tuple[Any, ...], folder: Path) -> None:
    running, given = copy.deepcopy(module), copy.deepcopy(inputs)
    save_tensors(by_position(inputs), folder / "inputs.safetensors")
    save_tensors(by_position(running(*given)), folder / "expected.safetensors")

    before = by_position(inputs) | dict(module.named_buffers())
    after = by_position(given) | dict(running.named_buffers())
    changed = {key: value for key, value in after.items() if bits(value) != bits(before[key])}
    if changed:
        save_tensors(changed, folder / "after.safetensors")


def by_position(tree: object) -> dict[str, Tensor]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    return {str(index): tensor for index, tensor in enumerate(tensors)}


def packed(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def bits(tensor: Tensor) -> bytes:
    return bytes(packed(tensor).untyped_storage().tolist())


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    save_file({key: packed(tensor) for key, tensor in tensors.items()}, path)
