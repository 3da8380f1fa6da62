"""Models that the tests of the executor share."""

import poptile
import torch
from torch import nn


def module_of(function):
    """A module whose `forward` is `function`, with the same parameters."""
    return type("Model", (nn.Module,), {"forward": staticmethod(function)})()


def on_device(function, options=None):
    return poptile.inferenceModel(module_of(function), options)


class RunningTotal(nn.Module):
    """Adds each scaled input to a buffer, and returns the input plus the new total."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total.add_((x * self.scale).sum())
        return x + self.total


def conv_and_norm():
    """The compiler folds the norm's weights into the convolution's."""
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)).eval()
    model[1].running_mean.normal_()
    model[1].running_var.uniform_(0.5, 2)
    return model
