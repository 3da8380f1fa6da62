"""Float32 models that run in float16."""

import copy
import os

import poptile
import pytest
import torch
import torch.nn.functional as F
from half_runs import Function, assert_same
from torch import nn


def in_half(*kept):
    options = poptile.Options()
    options.Precision.setComputeType(torch.half, kept)
    return options


def cnn():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(72, 5)), torch.randn(4, 3, 8, 8)


def transformer():
    return nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), torch.randn(2, 6, 32)


@pytest.mark.parametrize("make", [cnn, transformer])
def test_a_model_is_near_pytorch_and_is_rounded(make):
    model, x = make()
    found = poptile.inferenceModel(model.eval(), in_half())(x)
    torch.testing.assert_close(found, model(x), rtol=0, atol=1e-2)
    assert_same(found, found.half().float())


def test_frozen_weights_are_cast_before_the_call():
    model = poptile.inferenceModel(nn.Linear(24, 40), in_half())
    model(torch.randn(2, 24))
    prepare, call = model._compiled("").executable.stage("optimized").split("optimized")
    assert "f32[40,24]" in prepare
    assert "f16[40,24]" in call
    assert "f32[40,24]" not in call


@pytest.mark.parametrize("kept", [["Linear"], ["0"], ["0.0", "0.1"]])
def test_what_is_kept_does_not_overflow(kept):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    x = 1e7 * torch.randn(3, 4)
    found = poptile.inferenceModel(model, in_half(*kept))(x)
    torch.testing.assert_close(found, model(x), rtol=1e-4, atol=10)


@pytest.mark.parametrize("name", ["Conv", "block", ""])
def test_a_name_must_match(name):
    model = nn.Sequential()
    model.add_module("block1", nn.Linear(2, 2))
    with pytest.raises(poptile.Error, match="cannot stay in f32"):
        poptile.inferenceModel(model, in_half(name))(torch.ones(2))


FRAGILE = {
    "mask": lambda x: (x + (x < 9).float() * torch.finfo().min).softmax(-1),
    "fill": lambda x: x.masked_fill(x > 0, -1e9).softmax(-1),
    "eps": lambda x: (x - x) / ((x - x).abs() + 1e-12),
    "normalize": lambda x: F.normalize(x - x),
    "positions": lambda x: (torch.arange(4001, 4009) + x).sin(),
    "index": lambda x: (x * 5000).long(),
    "bits": lambda x: (x + x).view(torch.int32),
    "branch": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "loop": lambda x: poptile.for_loop(3, lambda y: y.tanh() + x, [x])[0],
}


@pytest.mark.parametrize("name", FRAGILE)
def test_what_f16_cannot_hold_survives(name):
    x, options = torch.randn(3, 8), in_half()
    options.Precision.enableFloatingPointExceptions(True)
    found = poptile.inferenceModel(Function(FRAGILE[name]), options)(x)
    torch.testing.assert_close(found, FRAGILE[name](x), rtol=0, atol=5e-3)


class Scored(nn.Sequential):
    def forward(self, x):
        return F.cross_entropy(super().forward(x), torch.arange(4))


def test_training_keeps_masters_and_statistics_in_f32():
    layers, x = cnn()
    model = Scored(*layers)
    model[1].running_mean.fill_(1e6)
    reference = copy.deepcopy(model)
    options = in_half().anchorTensor("gradient", "Gradient___5.weight")
    training = poptile.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=1e-3))
    loss, expected = training(x), reference(x)
    expected.backward()
    torch.optim.SGD(reference.parameters(), lr=1e-3).step()
    torch.testing.assert_close(loss, expected, rtol=0, atol=5e-3)
    gradient = training.getAnchoredTensor("gradient")
    torch.testing.assert_close(gradient, reference[5].weight.grad, rtol=0, atol=5e-3)
    torch.testing.assert_close(model[5].weight, reference[5].weight, rtol=0, atol=5e-6)
    torch.testing.assert_close(model[1].running_mean, reference[1].running_mean)


@pytest.mark.skipif(not os.environ.get("POPTILE_ALL_MODELS"), reason="it needs a release build")
def test_resnet50_keeps_its_top_class_on_photographs():
    import pretrained
    from sklearn.datasets import load_sample_images

    model, _ = pretrained.load("resnet50")
    device = poptile.inferenceModel(model, in_half())
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    for photograph in load_sample_images().images:
        x = ((torch.tensor(photograph) / 255 - mean) / deviation).permute(2, 0, 1)[None]
        x = F.interpolate(x, (224, 224), mode="bilinear", antialias=True).contiguous()
        assert device(x).argmax() == model(x).argmax()
