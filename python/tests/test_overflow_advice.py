"""The warning of an `f16` overflow gives a way out that works."""

import re

import poptile
import pytest
import torch
from capturing import Call
from torch import nn

X = torch.full((2, 2), 400.0)


def identity():
    layer = nn.Linear(2, 2, bias=False)
    nn.init.eye_(layer.weight)
    return layer


def in_f16(*kept):
    options = poptile.Options()
    options.Precision.setComputeType(torch.half, keep_float32=list(kept))
    return options


def advised(log):
    return re.search("add `(.+)` to --keep-f32", log)[1]


@pytest.mark.parametrize("function", [lambda x: x**2, lambda x: x**2.5, lambda x: x * 300])
@pytest.mark.parametrize("is_in_layer", [False, True])
def test_keeping_what_the_warning_names_ends_the_overflow(function, is_in_layer, caplog):
    model = Call(lambda self, x: function(self.layer(x)), layer=identity())
    model = nn.Sequential(model) if is_in_layer else model
    poptile.inferenceModel(model, in_f16())(X)
    kept = poptile.inferenceModel(model, in_f16(advised(caplog.text)))
    torch.testing.assert_close(kept(X), model(X))
    assert not kept.report()["overflows"]


def test_an_overflow_in_the_backward_pass_names_an_op_that_can_be_kept(caplog):
    def overflows(options):
        model = Call(
            lambda self, x: poptile.identity_loss(self.layer(x).pow(-2), "sum"), layer=identity()
        )
        training = poptile.trainingModel(model, options, torch.optim.SGD(model.parameters(), 0.1))
        training(torch.full((1, 2), 0.01))
        return [each["op"] for each in training.report()["overflows"]]

    assert overflows(in_f16())[0] == advised(caplog.text) == "PowGrad"
    assert not overflows(in_f16("PowGrad", "layer"))


def test_a_model_of_its_own_f16_is_told_to_cast(caplog):
    poptile.inferenceModel(Call(lambda _, x: x**2))(X.half())
    assert "cast its operands to f32" in caplog.text
