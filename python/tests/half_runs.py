"""Running a function with the chip's floating-point options."""

import poptile
import torch


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def options(overflow="saturate", traps=False, stochastic=False, partials=torch.float32, fine=False):
    chosen = poptile.Options().finestSplit(fine).strictMode(fine)
    chosen.Precision.setOverflow(overflow).enableFloatingPointExceptions(traps)
    chosen.Precision.enableStochasticRounding(stochastic).setPartialsType(partials)
    return chosen


def compiled(function, seed=0, **settings):
    return poptile.inferenceModel(Function(function), options(**settings).randomSeed(seed))


def run(function, *inputs, **settings):
    return compiled(function, **settings)(*inputs)


def half(*values):
    return torch.tensor(values, dtype=torch.float16)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
