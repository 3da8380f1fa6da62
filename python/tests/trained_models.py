"""Models and steps that the tests of training share."""

import copy

import poptile
import torch
from torch import nn
from torch.testing import assert_close


class Regression(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.body, self.head = nn.Linear(4, 6), nn.Linear(6, 2)
        self.middle = middle or nn.Tanh()

    def forward(self, x, target):
        return nn.functional.mse_loss(self.head(self.middle(self.body(x))), target)


def batch(size=8, dtype=torch.float32):
    return torch.randn(size, 4, dtype=dtype), torch.randn(size, 2, dtype=dtype)


def step_on_cpu(module, optimizer, data):
    optimizer.zero_grad()
    loss = module(*data)
    loss.backward()
    optimizer.step()
    return loss.detach()


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9, dampening=0.2)


def adam(module):
    return torch.optim.Adam(module.parameters(), lr=0.01)


class Twins:
    """A module that trains on the device, and a copy that PyTorch trains."""

    def __init__(self, optimizer=sgd, reference=None, module=None, options=None):
        self.module = module or Regression()
        self.expected = copy.deepcopy(self.module)
        self.optimizer = optimizer(self.module)
        self.reference = (reference or optimizer)(self.expected)
        self.model = poptile.trainingModel(self.module, options, self.optimizer)

    def step(self, data=None):
        """Both take a step, without a look at the weights."""
        data = data or batch()
        assert_close(self.model(*data), step_on_cpu(self.expected, self.reference, data))

    def check(self, steps=0):
        for _ in range(steps):
            self.step()
        assert_close(self.module.state_dict(), self.expected.state_dict())

    def check_state(self):
        assert_close(self.optimizer.state_dict()["state"], self.reference.state_dict()["state"])
