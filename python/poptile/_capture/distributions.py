"""The two places where `torch.distributions` validates with a branch that is no check."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from poptile._capture.shadows import replace
from poptile._capture.tracer import active


@contextmanager
def without_branches() -> Iterator[None]:
    with ExitStack() as cleanup:
        for owner, name, method in (
            (type(constraints.positive_definite), "check", _is_definite),
            (Distribution, "_validate_sample", _validate_sample),
        ):
            replace(owner, name, partialmethod(method, getattr(owner, name)), cleanup)
        yield


def _is_definite(self: object, original: Callable[..., Tensor], value: Tensor) -> Tensor:
    """PyTorch tests definiteness only if all matrices are symmetric. Making both tests finds the
    same batches valid."""
    if active() is None or value.shape[-1] != value.shape[-2]:
        return original(self, value)
    is_valid: Tensor = constraints.symmetric.check(value)
    return is_valid & torch.eq(torch.linalg.cholesky_ex(value).info, 0)


def _validate_sample(self: Distribution, original: Callable[..., None], value: Any) -> None:
    """PyTorch asks whether each size is 1. If one depends on data, the ops that follow are left to
    check that the shapes broadcast."""
    sizes = (*self.batch_shape, *getattr(value, "shape", ()))
    if active() is not None and any(isinstance(size, torch.SymInt) for size in sizes):
        self = copy.copy(self)
        self._batch_shape = torch.Size()
    original(self, value)
