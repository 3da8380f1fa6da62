"""Ops that give a view of their operand with some arguments, and a copy with others."""

import pytest
import torch
import torch.nn.functional as F
from capturing import check
from gradient_checks import check_training

aten = torch.ops.aten

CASES = {
    "a diagonal by einsum": lambda y: torch.einsum("ii->i", y),
    "a transpose by einsum": lambda y: torch.einsum("ji", y),
    "an empty ellipsis that is summed": lambda y: torch.einsum("...j->j", y[0]),
    "a sum over one element": lambda y: torch.einsum("ij->i", y[:, :1]),
    "a product with a scalar": lambda y: torch.einsum("i,->i", y[0], y[0, 0]),
    "dropout that is off": lambda y: F.dropout(y, 0.5, training=False),
    "native_dropout that is off": lambda y: aten.native_dropout(y, 0.5, False)[0],
    "native_dropout of nothing": lambda y: aten.native_dropout(y, 0.0, True)[0],
    "the conjugate of a real": torch.conj_physical,
    "no padding": lambda y: F.pad(y, (0, 0)),
    "no rotation": lambda y: y.rot90(0),
    "no difference": lambda y: y.diff(0),
    "the first power": lambda y: y.matrix_power(1),
    "one group of channels": lambda y: F.channel_shuffle(y[None], 1),
    "a resize to the same size": lambda y: F.interpolate(y[None], 4),
    "a cast to the same dtype": lambda y: y.float(),
}


@pytest.mark.parametrize("name", CASES)
def test_writes_show_where_they_do_eagerly(name):
    def forward(x):
        y = x * 3
        result = CASES[name](y).add_(1)
        return y.mul_(2), result

    check(forward, torch.randn(4, 4))


def test_the_gradient_follows_a_write_through_einsum():
    def forward(m, x):
        y = m.a(x)[:, :3] * 2
        torch.einsum("ii->i", y).add_(m.b(x)[:, 0])
        return y

    check_training(forward)
