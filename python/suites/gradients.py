"""Checks a sample's gradients through `poptile.trainingModel`.

The loss is the sum of each differentiable output times fixed random weights. The gradients are
those of the parameters, and of the sample's tensors that require one.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import poptile
import torch
from poptile import _program
from poptile._capture import Capture, capture
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from suites import inference
from suites.call import Call, Observed, as_reference, inputs_of, instantiate, run_eagerly
from suites.case import Case, Key, Outcome, Sample, Tolerance, Verdict
from suites.compare import Judge

VARIANT = "grad"
BY_SAMPLE_SCALE = "atol scaled to all of the sample's gradients"

_RTOL = 1e-4
_ATOL_PER_LARGEST = 1e-5
# Terms of about 1, as the loss's weights are, leave this much when they cancel.
_LEAST_ATOL = 1e-6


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
    def __init__(self, case: Case, sample: Sample) -> None:
        self.weights: dict[int, Tensor] = {}
        if draws(sample):
            raise ValueError("it draws random numbers")
        super().__init__(case, sample)

    def _reference(self, in_f64: bool) -> Observed:
        call, inputs = instantiate(self._sample, in_f64)
        parameters = {f"call.{name}": p for name, p in call.named_parameters() if p.requires_grad}
        leaves: dict[str, Tensor] = dict(parameters)
        for at, given in enumerate(inputs_of(self._sample)):
            if given.requires_grad and given.is_floating_point():
                leaves[f"inputs[{at}]"] = inputs[at].requires_grad_()
                inputs[at] = _writable(inputs[at])
        with as_reference(in_f64):
            outputs = _outputs(call, inputs)
            self.weights = self.weights or _weights(outputs)
            loss = _loss(outputs, self.weights)
            found = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
        gradients = {
            name: torch.zeros_like(leaf) if gradient is None else gradient.to_dense()
            for (name, leaf), gradient in zip(leaves.items(), found, strict=True)
            # A parameter that forward does not read is not in the program.
            if gradient is not None or name not in parameters
        }
        return Observed(gradients, [], {})

    def _canonical(self, observed: Observed) -> dict[str, Any]:
        return {f"result[{name}]": gradient for name, gradient in observed.result.items()}

    def _tolerance(self, theirs: Tensor) -> Tolerance:
        return _scaled_to([theirs])

    def _last_resort(self, theirs: Tensor) -> tuple[str, Tolerance] | None:
        # A gradient that cancels to 0, such as a bias's before a norm, is all rounding error.
        return BY_SAMPLE_SCALE, _scaled_to(list(self.expected.result.values()))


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


def _scaled_to(gradients: list[Tensor]) -> Tolerance:
    sizes = (each.abs().nan_to_num(0, 0).max().item() for each in gradients if each.numel())
    return Tolerance(_RTOL, max(_ATOL_PER_LARGEST * max(sizes, default=0), _LEAST_ATOL))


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

    verdict = inference.both_ways(partial(_GradientJudge, case, sample), run)
    decomposed = captures[0].decomposed if verdict.outcome is Outcome.PASS else frozenset()
    return Verdict(verdict.outcome, verdict.reason, verdict.allowances, decomposed)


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
