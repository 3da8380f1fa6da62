"""The constraint of `torch.distributions` on covariance matrices, without its branch.

PyTorch skips the test of definiteness unless all matrices are symmetric. Making both tests finds
the same batches valid.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from poptile._capture.shadows import replace
from poptile._capture.tracer import active


@contextmanager
def without_branches() -> Iterator[None]:
    kind = type(constraints.positive_definite)
    original = kind.check

    def check(self: Any, value: Tensor) -> Tensor:
        is_valid: Tensor
        if active() is None or value.shape[-1] != value.shape[-2]:
            is_valid = original(self, value)  # type: ignore[no-untyped-call]
        else:
            is_valid = constraints.symmetric.check(value)
            is_valid = is_valid & torch.linalg.cholesky_ex(value).info.eq(0)
        return is_valid

    with ExitStack() as cleanup:
        replace(kind, "check", check, cleanup)
        yield
