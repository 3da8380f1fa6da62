"""What the tests of capture in training share."""

import copy

import poptile
import pytest
import torch
from capturing import Call
from torch import nn


class Trained(nn.Module):
    """The loss of `function(self, x)`, where `self` has the layers `a` and `b`."""

    def __init__(self, function, buffers=None, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.body = Call(function, buffers, a=nn.Linear(4, 4), b=nn.Linear(4, 4), **attributes)

    def forward(self, x):
        y = self.body(x)
        ramp = torch.arange(1, y.numel() + 1).view(y.shape) / y.numel()
        return y, poptile.identity_loss(y * ramp, "sum")


def check_training(model, steps=2):
    """Holds the outputs and the weights to eager PyTorch's, over some steps of SGD.

    The weight decay tells a gradient of zeros from none.
    """
    model = model if isinstance(model, nn.Module) else Trained(model)
    eager = copy.deepcopy(model)
    ours, theirs = (
        torch.optim.SGD(each.parameters(), lr=0.1, weight_decay=0.1) for each in (model, eager)
    )
    executor = poptile.trainingModel(model, optimizer=ours)
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        x = torch.randn(3, 4, generator=generator)
        found, expected = executor(x.clone()), eager(x)
        theirs.zero_grad()
        expected[-1].backward()
        theirs.step()
        torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-4, atol=1e-5)
    executor.copyWeightsToHost()
    torch.testing.assert_close(
        model.state_dict(), eager.state_dict(), equal_nan=True, rtol=1e-4, atol=1e-5
    )


def training_refusal(model):
    """The text of the error that the first call raises."""
    model = model if isinstance(model, nn.Module) else Trained(model)
    with pytest.raises(poptile.Error) as caught:
        poptile.trainingModel(model)(torch.ones(3, 4))
    return str(caught.value)


class _OfParameters(nn.Module):
    def __init__(self, function, operands):
        super().__init__()
        self.function, self.operands = function, nn.ParameterList(x.clone() for x in operands)

    def forward(self, scale):
        outputs = self.function(*self.operands)
        flat = [(torch.view_as_real(y * 1) if y.is_complex() else y).flatten() for y in outputs]
        # The weights differ in size and sign, so that a misplaced or conjugated gradient shows.
        loss = sum((y * (torch.arange(y.numel()) % 7 - 2.5)).sum() for y in flat)
        return poptile.identity_loss(loss * scale, "none")


def check_gradients(function, *operands):
    """Holds the gradients through all results of `function` to PyTorch's. Any may be complex."""
    model, one = _OfParameters(function, operands), torch.ones(1)
    expected = torch.autograd.grad(model(one), list(model.parameters()))
    names, options = [name for name, _ in model.named_parameters()], poptile.Options()
    for name in names:
        options.anchorTensor(name, f"Gradient___{name}")
    executor = poptile.trainingModel(model, options)
    executor(one)
    torch.testing.assert_close(tuple(map(executor.getAnchoredTensor, names)), expected)
