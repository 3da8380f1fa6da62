"""What training minimises when the model marks losses."""

import pytest
import torch
from capturing import Call
from poptile import Error, Options, identity_loss, trainingModel
from torch import nn
from torch.nn.functional import l1_loss, mse_loss


def mark(y):
    return identity_loss(y.square(), "mean")


def model_of(function):
    return Call(lambda m, x: function(m.a(x), m.b(x), x), a=nn.Linear(4, 4), b=nn.Linear(4, 4))


def in_place(a, b, x):
    loss = mark(a)
    loss += mse_loss(b, x)
    return loss


def not_returned(a, b, x):
    loss = (a * b).mean()
    identity_loss(loss, "none")
    return loss.detach(), loss.exp()


# What the model returns, given the results of two layers, and the objective if it is not that.
CASES = {
    "a loss and a mark": (lambda a, b, x: mse_loss(a, x) + identity_loss(b, "sum"), None),
    "two marks": (lambda a, b, x: mark(a) + 3 * mark(b), None),
    "a mark and a plain term": (lambda a, b, x: mark(a) + b.mean(), None),
    "a scaled mark": (lambda a, b, x: mark(a * b) / 4, None),
    "a sum in place": (in_place, None),
    "nested marks": (lambda a, b, x: mark(mark(a) + mse_loss(b, x)), None),
    "the parts beside their sum": (
        lambda a, b, x: (p := mark(a), q := mse_loss(b, x), p + q),
        lambda a, b, x: mark(a) + mse_loss(b, x),
    ),
    "a mark beside a function of it": (
        lambda a, b, x: (p := mark(a * b), p.exp()),
        lambda a, b, x: mark(a * b),
    ),
    "a mark that is not returned": (not_returned, lambda a, b, x: (a * b).mean()),
    "a mark that only measures": (
        lambda a, b, x: (mse_loss(a, b), mark(a.detach())),
        lambda a, b, x: mse_loss(a, b),
    ),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.half, 1e-2)])
@pytest.mark.parametrize("name", CASES)
def test_the_value_that_holds_all_losses_is_minimised(name, dtype, tolerance):
    returned, objective = CASES[name]
    model, x = model_of(returned), torch.randn(3, 4)
    loss = (objective or returned)(model.a(x), model.b(x), x)
    expected = torch.autograd.grad(loss, [model.a.bias, model.b.bias])
    options = Options().anchorTensor("a", "Gradient___a.bias")
    options.anchorTensor("b", "Gradient___b.bias").Precision.setComputeType(dtype)
    training = trainingModel(model, options)
    training(x)
    found = tuple(map(training.getAnchoredTensor, "ab"))
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda a, b, x: (mark(a), mark(b)), "no returned value depends on all"),
        (lambda a, b, x: (mark(a), l1_loss(b, x)), "no returned value depends on all"),
        (lambda a, b, x: (mark(a), l1_loss(b, x))[1], "no returned value depends on all"),
        (lambda a, b, x: (p := mark(a), p + b.sum()), "a value that adds more to it"),
    ],
)
def test_losses_that_leave_a_choice_are_refused(returned, message):
    with pytest.raises(Error, match=message):
        trainingModel(model_of(returned))(torch.randn(3, 4))
