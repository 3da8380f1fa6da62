"""Which parameters get a gradient of zeros, and so decay, and which get none."""

import pytest
import torch
from gradient_checks import check_training

NO_INDICES = torch.zeros(0, 4, dtype=torch.int64)

# `a` and `b` are the results of two layers.
CASES = {
    "overwritten by copy_": lambda a, b: a.copy_(b),
    "compared in place with a tensor": lambda a, b: a.lt_(b),
    "compared in place with a number": lambda a, b: a.ge_(0) + b,
    "an empty diagonal": lambda a, b: a.diagonal(9).sum() + b,
    "written to an empty diagonal": lambda a, b: a.diagonal_scatter(b[0, :0], 9),
    "joined as an empty vector": lambda a, b: torch.cat([a[0, :0], b]),
    "scattered by no index": lambda a, b: a.scatter(0, NO_INDICES, b[:0]),
    "negated in place": lambda a, b: a.logical_not_() + b,
    "joined by logic in place": lambda a, b: a.logical_and_(b),
    "read by an op whose result is not used": lambda a, b: b,
    "read for its dtype": lambda a, b: b.type_as(a),
}


@pytest.mark.parametrize("name", CASES)
def test_weights_decay_as_they_do_eagerly(name):
    check_training(lambda self, x: CASES[name](self.a(x), self.b(x)))
