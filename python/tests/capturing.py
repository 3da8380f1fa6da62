"""What the tests of capture share."""

import copy
import inspect
import os

import poptile
import torch
from torch import nn


class Call(nn.Module):
    """A module whose `forward` is `function(self, ...)`, with these attributes and buffers."""

    def __init__(self, function, buffers=None, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)
        for name, value in (buffers or {}).items():
            self.register_buffer(name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def plain(function):
    """A module without state."""
    return Call(lambda _, *args, **kwargs: function(*args, **kwargs))


def check(model, *calls, **tolerance):
    """Holds each call's results, and its writes to arguments and buffers, to PyTorch's.

    A call is a tensor or a tuple of arguments. All run in order, as a user would and then with the
    finest split. Gives the executor that has the default options.
    """
    model = model.eval() if isinstance(model, nn.Module) else plain(model)
    executors = [
        poptile.inferenceModel(model, poptile.Options().finestSplit(finest))
        for finest in (False, True)
    ]
    first = {name: buffer.clone() for name, buffer in model.named_buffers()}
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]

    def outcomes(run):
        for name, buffer in first.items():
            model.get_buffer(name).detach().copy_(buffer)
        results = [(copy.deepcopy(run(*args)), args) for args in map(_copies, calls)]
        return results, {name: buffer.clone() for name, buffer in model.named_buffers()}

    found = [outcomes(executor) for executor in executors]
    with torch.no_grad():
        expected = outcomes(model)
    for each in found:
        torch.testing.assert_close(each, expected, equal_nan=True, **tolerance)
    return executors[0]


def refusal(model, *args):
    """The text of the error that the first call raises."""
    model = model if isinstance(model, nn.Module) else plain(model)
    try:
        poptile.inferenceModel(model)(*args)
    except poptile.Error as error:
        return str(error)
    raise AssertionError("the model was not refused")


def line_of(function, offset=0):
    """`file.py:line` of the line that many below the start of `function`."""
    code = inspect.unwrap(function).__code__
    return f"{os.path.basename(code.co_filename)}:{code.co_firstlineno + offset}"


def _copies(arguments):
    return [copy.deepcopy(argument) for argument in arguments]
