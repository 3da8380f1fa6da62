"""What eager PyTorch makes of a program, and how far a right result may be from that.

An exact result must be equal. Any other may be off by a fixed number of roundings, and a program is
rejected if PyTorch itself comes near that limit when a little noise is added to each of its ops.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from suites.random_programs.program import Program, writable_leaf
from suites.random_programs.rehearsal import Rehearsal, Rejected, coarsest, is_short

# In epsilons: the limit, the noise, and how far the noise may move a result.
_TOLERANCE = 512
_NOISE = 8
_MOST_DRIFT = _TOLERANCE / 4


@dataclass(frozen=True)
class Expected:
    tensor: Tensor
    epsilon: float
    """0 if it is exact."""

    def admits(self, found: Tensor, roundings: float = _TOLERANCE) -> bool:
        if (found.dtype, found.shape) != (self.tensor.dtype, self.tensor.shape):
            return False
        if not self.epsilon or not found.numel():
            return torch.equal(found, self.tensor)
        scale = self.tensor.abs().max().clamp(min=1)
        return bool((found - self.tensor).abs().max() <= roundings * self.epsilon * scale)


def expectations(program: Program, rehearsal: Rehearsal) -> dict[str, Expected]:
    """By the names that `observed` gives. `rehearsal` has been through the program's steps."""
    tensors = rehearsal.tensors
    epsilons = {name: rehearsal.epsilon(tensor) for name, tensor in tensors.items()}
    # Gradients are shared out and summed, so they are never taken to be exact.
    learned = max(coarsest(tensors[s.target] for s in program.steps), *epsilons.values())
    learned = max(learned, coarsest(tensors[leaf.name] for leaf in program.used_leaves))
    if program.loss_terms:
        epsilons |= {leaf.name: learned for leaf in program.leaves if leaf.name[0] == "p"}
    epsilons |= {f"output {name}": rehearsal.epsilon(tensors[name]) for name in program.outputs}
    expected = {name: Expected(x, epsilons.get(name, learned)) for name, x in _run(program).items()}
    if inexact := {name: each for name, each in expected.items() if each.epsilon}:
        with _Noise():
            noisy = _run(program)
        if not all(each.admits(noisy[name], _MOST_DRIFT) for name, each in inexact.items()):
            raise Rejected("a result is ill-conditioned, or not finite")
    return expected


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    """A step shows each parameter's gradient. The decay tells a gradient of zeros from none."""
    return torch.optim.SGD(model.parameters(), lr=1.0, weight_decay=0.5)


def observed(
    program: Program,
    model: nn.Module,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    gradients: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    """All that a call has given or may have changed, by name."""
    names = [*program.outputs, *(["loss"] if program.loss_terms else [])]
    return {
        **{f"output {name}": x for name, x in zip(names, outputs, strict=True)},
        **{leaf.name: x.detach() for leaf, x in zip(program.inputs, inputs, strict=True)},
        **model.state_dict(),
        **{f"gradient of {name}": x for name, x in gradients.items()},
    }


def _run(program: Program) -> dict[str, Tensor]:
    model, inputs = program.instantiate()
    sources = {}
    for at, leaf in enumerate(program.inputs):
        if leaf.requires_grad:
            sources[leaf.name], inputs[at] = writable_leaf(inputs[at])
    try:
        with torch.set_grad_enabled(bool(program.loss_terms)):
            outputs = model(*inputs)
        # An output may be a view of a parameter, which the step changes.
        copies = [x.detach().clone() for x in outputs]
        if program.loss_terms:
            outputs[-1].backward()
            optimizer_for(model).step()
    except (RuntimeError, IndexError, ValueError) as error:
        raise Rejected(str(error)) from None
    gradients = {k: torch.zeros_like(x) if x.grad is None else x.grad for k, x in sources.items()}
    return observed(program, model, inputs, copies, gradients)


class _Noise(TorchDispatchMode):
    """Disturbs each element that an op may have rounded, in forward and in backward."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_rounded = isinstance(result, Tensor) and result.dtype in (torch.float32, torch.float64)
        if is_rounded and not func.is_view and not (short := is_short(result)).all():
            noise = torch.empty(result.shape, dtype=result.dtype)
            size = _NOISE * torch.finfo(result.dtype).eps
            noise.uniform_(-size, size, generator=self._generator)
            result.data.mul_(1 + noise.masked_fill(short, 0))
        return result
