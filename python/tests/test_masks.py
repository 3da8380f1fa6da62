"""Shapes that depend on data, against eager PyTorch."""

import copy

import poptile
import pytest
import torch
from capturing import check
from masked_programs import MASKS, PROGRAMS, inputs
from torch import nn
from torch.utils import _pytree as pytree

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

WITHOUT_GRADIENTS = {"nonzero", "unique", "unique rows", "consecutive", "bincount", "truths"}
WITHOUT_GRADIENTS |= {"searched", "as an index", "sized"}


@pytest.mark.parametrize("name", PROGRAMS)
def test_results(name):
    check(PROGRAMS[name], *map(inputs, MASKS))


class Shifted(nn.Module):
    """A weighted sum of what a program makes of `x` times a parameter, plus another."""

    def __init__(self, program):
        super().__init__()
        self.program = program
        self.scale, self.shift = nn.Parameter(torch.ones(())), nn.Parameter(torch.zeros(6, 4))

    def forward(self, x, mask, labels):
        results = pytree.tree_leaves(self.program(x + self.shift, mask, labels))
        floats = [(y * self.scale).flatten() for y in results if y.is_floating_point()]
        terms = [(y * torch.arange(1, y.shape[0] + 1).sqrt()).sum() for y in floats]
        return poptile.identity_loss(sum(terms), "none")


def gradients_of(model, options, *arguments):
    names = [name for name, _ in model.named_parameters()]
    for name in names:
        options.anchorTensor(name, f"Gradient___{name}")
    executor = poptile.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=0.0))
    for each in arguments:
        eager = copy.deepcopy(model)
        expected = eager(*each)
        torch.testing.assert_close(executor(*each), expected, equal_nan=True, rtol=1e-4, atol=1e-5)
        wanted = torch.autograd.grad(expected, list(eager.parameters()), materialize_grads=True)
        found = tuple(executor.getAnchoredTensor(name) for name in names)
        torch.testing.assert_close(found, wanted, equal_nan=True, rtol=1e-4, atol=1e-5)
        model.load_state_dict(eager.state_dict())


@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() - WITHOUT_GRADIENTS))
def test_gradients(name):
    gradients_of(Shifted(PROGRAMS[name]), poptile.Options(), *map(inputs, MASKS))
