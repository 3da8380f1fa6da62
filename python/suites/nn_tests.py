"""The suite `nn`: `get_all_nn_module_tests()`, in evaluation mode."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from suites import gradients, half, random_draws
from suites.case import Case, Key, Sample, Tolerance, seed

# Its sums have 175,616 terms.
_TOLERANCES = {"LayerNorm_3d_no_affine_large_feature": Tolerance(1e-3, 1e-3)}
_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def cases() -> Iterator[Case]:
    # Some tests draw their tensors when they are imported or listed.
    seed("nn")
    from torch.testing._internal.jit_metaprogramming_utils import get_all_nn_module_tests

    seed("nn")
    for test in get_all_nn_module_tests():
        name = test.get("fullname") or "_".join(
            filter(None, [test["module_name"], test.get("desc")])
        )
        key = Key("nn", "f32", name)
        yield Case(key, partial(_samples, test), random_draws.check, _TOLERANCES.get(name))
        yield half.case("nn", name, partial(_samples, test))
        yield gradients.case("nn", name, partial(_samples, test, requires_grad=True))


def _samples(test: dict[str, Any], requires_grad: bool = False) -> Iterator[Sample]:
    constructor = test.get("constructor") or getattr(torch.nn, test["module_name"])
    module = constructor(*test.get("constructor_args", ())).float().eval()
    if "input_fn" in test:
        given = test["input_fn"]()
        inputs = [given] if isinstance(given, Tensor) else list(given)
    else:
        inputs = [test["input"] if "input" in test else test["input_size"]]
    tensors = [_tensor(each) for each in [*inputs, *test.get("extra_args", ())]]
    for tensor in tensors:
        tensor.requires_grad_(requires_grad and tensor.is_floating_point())
    yield Sample(module, tensors)


def _tensor(given: Tensor | tuple[int, ...]) -> Tensor:
    if isinstance(given, Tensor):
        return given.detach().to(_NARROWER.get(given.dtype, given.dtype))
    return torch.randn(given)
