"""Checks a sample's gradients through `poptile.trainingModel`.

The loss is the sum of each differentiable output times fixed random weights. The gradients are
those of the parameters, and of the sample's tensors that require one.

No absolute tolerance is shared between elements, since a wrong small gradient would pass under it.
An element that misses the relative tolerance must be within its own rounding error.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from unittest import mock

import poptile
import torch
from poptile import _program
from poptile._capture import Capture, capture
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from suites import inference, rounding
from suites.call import Call, Observed, as_reference, inputs_of, instantiate, run_eagerly
from suites.case import Case, Key, Outcome, Sample, Tolerance, Verdict
from suites.compare import Judge

VARIANT = "grad"
BY_OWN_ROUNDING = "within each element's own rounding error"

# Kernels may flush a subnormal number to zero.
_TOLERANCE = Tolerance(rtol=1e-4, atol=torch.finfo(torch.float32).tiny)
_NUDGES = 16
# A nudge rounds each term of a sum once, but a kernel also rounds each partial sum, and another
# formula may have larger terms.
_MARGIN = 32
# Rounding explains no error beyond this share of the sample's largest gradient. Where all of them
# cancel, the scale is that of the terms: about 1, as the loss's weights are.
_MOST_ROUNDING = 1e-5
_LEAST_SCALE = 0.1


def case(suite: str, name: str, samples: Callable[[], Any], variant: str = VARIANT) -> Case:
    return Case(Key(suite, variant, name), samples, _check, may_use_f64=True, is_optional=True)


def doubting_pytorch(case: Case) -> Case:
    """`case`, without a verdict on the samples where PyTorch fails its own finite differences."""

    def check(case: Case, sample: Sample) -> Verdict:
        call, inputs = instantiate(sample, True)
        leaves = tuple(x.requires_grad_(x.is_floating_point()) for x in inputs)
        if torch.autograd.gradcheck(call, leaves, raise_exception=False):
            return _check(case, sample)
        return Verdict(Outcome.UNRUNNABLE, "PyTorch's gradient is not that of its forward")

    return replace(case, check=check)


class _Loss(nn.Module):
    """`weights` has a tensor for each differentiable output, by its position."""

    def __init__(self, call: Call, weights: dict[int, Tensor]) -> None:
        super().__init__()
        self.call, self._weights = call, weights

    def forward(self, *inputs: Tensor) -> Tensor:
        return _loss(_outputs(self.call, inputs), self._weights)


def _outputs(call: Call, inputs: Sequence[Tensor]) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(call(*inputs)) if isinstance(x, Tensor)]


def _real(tensor: Tensor) -> Tensor:
    return torch.stack([tensor.real, tensor.imag]) if tensor.is_complex() else tensor


def _loss(outputs: list[Tensor], weights: dict[int, Tensor]) -> Tensor:
    first, *rest = ((_real(outputs[at]) * weight).sum() for at, weight in weights.items())
    return poptile.identity_loss(sum(rest, first), "none")


class _GradientJudge(Judge):
    _BY_ROUNDING = BY_OWN_ROUNDING

    def __init__(self, case: Case, sample: Sample) -> None:
        self.weights: dict[int, Tensor] = {}
        if draws(sample):
            raise ValueError("it draws random numbers")
        super().__init__(case, sample)

    def _reference(self, in_f64: bool) -> Observed:
        return Observed(self._gradients(*instantiate(self._sample, in_f64), in_f64), [], {})

    def _gradients(
        self, call: Call, inputs: list[Tensor], in_f64: bool, mode: Any = None
    ) -> dict[str, Tensor]:
        parameters = {f"call.{name}": p for name, p in call.named_parameters() if p.requires_grad}
        leaves: dict[str, Tensor] = dict(parameters)
        for at, given in enumerate(inputs_of(self._sample)):
            if given.requires_grad and given.is_floating_point():
                leaves[f"inputs[{at}]"] = inputs[at].requires_grad_()
                inputs[at] = _writable(inputs[at])
        with as_reference(in_f64), mode or nullcontext():
            outputs = _outputs(call, inputs)
            self.weights = self.weights or _weights(outputs)
            loss = _loss(outputs, self.weights)
            found = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
        return {
            name: torch.zeros_like(leaf) if gradient is None else gradient.to_dense()
            for (name, leaf), gradient in zip(leaves.items(), found, strict=True)
            # A parameter that forward does not read is not in the program.
            if gradient is not None or name not in parameters
        }

    def _canonical(self, observed: Observed) -> dict[str, Any]:
        return {f"result[{name}]": gradient for name, gradient in observed.result.items()}

    def _tolerance(self, theirs: Tensor) -> Tolerance:
        return _TOLERANCE

    def _is_rounding(self, path: str, ours: Tensor, exact: Tensor) -> Tensor:
        sizes = (x.abs().nan_to_num(0, 0).max() for x in self.expected.result.values() if x.numel())
        most = _MOST_ROUNDING * float(max(_LEAST_SCALE, *sizes))
        runs = [self._canonical(self.expected), *self._nudged_runs]
        moves = torch.stack([run[path] - exact for run in runs])
        bound = rounding.bound(moves, _MARGIN, most)
        return (ours - exact).abs() <= bound + _TOLERANCE.rtol * exact.abs()

    @cached_property
    def _nudged_runs(self) -> list[dict[str, Tensor]]:
        """Half of the runs nudge the operands alone. The others nudge every op's result, which
        shows more, but breaks a gradient that looks for an equal value, as that of `amax` does."""
        runs = []
        for seed in range(_NUDGES):
            generator = torch.Generator().manual_seed(seed)
            call, inputs = instantiate(self._sample)
            other, mode = copy.copy(self), None
            if seed % 2:
                mode = rounding.NudgedResults(generator)
            else:
                other.weights = {
                    at: rounding.nudged(w, generator) for at, w in self.weights.items()
                }
            for x in [*inputs, *call.parameters()]:
                rounding.nudge(x, generator)
            # A nudged operand may be outside the op's domain. Fused attention would hide its terms.
            with suppress(RuntimeError), sdpa_kernel(SDPBackend.MATH):
                gradients = other._gradients(call, inputs, False, mode)
                runs.append(self._canonical(Observed(gradients, [], {})))
        return runs


def _writable(leaf: Tensor) -> Tensor:
    """A copy, since autograd lets no op write to a leaf; unless that would lose its place."""
    is_plain = leaf.layout is torch.strided and leaf.is_contiguous()
    is_whole = is_plain and leaf.untyped_storage().nbytes() == leaf.nbytes
    return leaf.clone() if is_whole else leaf


def _weights(outputs: list[Tensor]) -> dict[int, Tensor]:
    generator = torch.Generator().manual_seed(0)
    weights = {
        at: torch.randn(_real(output).shape, generator=generator, dtype=torch.float32)
        for at, output in enumerate(outputs)
        if output.requires_grad
    }
    if not weights:
        raise ValueError("no output is differentiable")
    return weights


def _check(case: Case, sample: Sample) -> Verdict:
    call, _ = instantiate(sample)
    state = copy.deepcopy(call.state_dict())
    captures: list[Capture] = []

    def capture_once(*args: Any, **kwargs: Any) -> Any:
        if not captures:
            captures.append(capture(*args, **kwargs))
        return captures[0]

    def run(judge: Judge, is_finest: bool) -> Observed:
        assert isinstance(judge, _GradientJudge)
        options = inference.options(is_finest)
        for name in judge.expected.result:
            options.anchorTensor(name, f"Gradient___{name}")
        call.load_state_dict(state)
        model = poptile.trainingModel(_Loss(call, judge.weights), options)
        with mock.patch.object(_program, "capture", capture_once):
            inference.call_or_refuse(model, instantiate(sample)[1])
        gradients = {name: model.getAnchoredTensor(name) for name in judge.expected.result}
        model.destroy()
        return Observed(gradients, [], {})

    return inference.both_ways(partial(_GradientJudge, case, sample), run)


def draws(sample: Sample) -> bool:
    """Whether it draws a random number, even if it then puts the generator back."""
    with _Draws() as mode:  # type: ignore[no-untyped-call]
        run_eagerly(sample)
    return bool(mode.has_drawn)


class _Draws(TorchDispatchMode):
    has_drawn = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs or {})
        before = torch.get_rng_state()
        result = func(*args, **kwargs or {})
        self.has_drawn |= not torch.equal(before, torch.get_rng_state())
        return result
