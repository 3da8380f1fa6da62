"""Cycles and memory of large models. They run if `POPTILE_ALL_MODELS` is set."""

import copy
import os

import poptile
import pretrained
import pytest
import torch
import transformers
from capturing import plain
from test_float8 import options as in_float8
from test_float8 import rounded
from test_pretrained import IMAGE, FineTuned, fitted, tokens
from torch import nn

pytestmark = pytest.mark.skipif(not os.environ.get("POPTILE_ALL_MODELS"), reason="they are slow")


def on_mk2(model):
    return poptile.inferenceModel(model.eval(), poptile.Options().target("mk2"))


def summary(executor):
    report = executor.report()
    fullest, cycles = report["memory"]["max_tile_bytes"], report["cycles"]["total"]
    return f"{fullest} bytes, {cycles} cycles, {report['fit']}"


def error(found, expected):
    return ((found - expected).abs().max() / expected.abs().max()).item()


@pytest.mark.parametrize("name", ["resnet50", "bert"])
def test_tiles_are_evenly_full(name):
    model, inputs = pretrained.load(name)
    executor = on_mk2(model)
    executor.compile(*inputs)
    memory = executor.report()["memory"]
    ratio = memory["max_tile_bytes"] / (memory["total_bytes"] / 1472)
    print(f"{name}: the fullest tile holds {ratio:.2f}x the mean")
    assert ratio <= 1.3


class Logits(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")

    def forward(self, ids):
        return self.model(ids).logits


def gpt2():
    model = Logits()
    return model, (tokens(model.model, 128),)


def vgg19():
    return fitted("vgg19"), (torch.randn(IMAGE),)


def resnext50():
    return fitted("resnext50_32x4d"), (torch.randn(20, *IMAGE[1:]),)


def attention():
    return plain(nn.functional.scaled_dot_product_attention), torch.randn(3, 1, 12, 8192, 64)


@pytest.mark.parametrize("case", [gpt2, vgg19, resnext50, attention])
def test_inference_fits_one_chip_with_no_options(case):
    model, inputs = case()
    executor = on_mk2(model)
    with torch.no_grad():
        found = error(executor(*inputs), model(*inputs))
    print(f"{case.__name__}: within {found:.1e}, {summary(executor)}")
    assert found <= 1e-4


def test_training_resnet50_in_f16_fits_one_chip_with_no_options():
    reference = FineTuned(pretrained.load("resnet50")[0]).train()
    labels, images = torch.arange(4), torch.randn(4, *IMAGE[1:])
    on_chip, on_cpu = copy.deepcopy(reference).half(), copy.deepcopy(reference).half()
    start = {name: weight.detach().float() for name, weight in on_chip.named_parameters()}
    reference.load_state_dict(on_chip.state_dict())

    optimizer = poptile.optim.SGD(on_chip.parameters(), lr=0.1, momentum=0.9)
    training = poptile.trainingModel(on_chip, poptile.Options().target("mk2"), optimizer)
    losses = [training(labels, images.half())]
    for model, dtype in [(on_cpu, torch.half), (reference, torch.float)]:
        losses.append(model(labels, images.half().to(dtype)))
        losses[-1].backward()
        torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9).step()

    def step(model):
        moves = [weight.detach().float() - start[name] for name, weight in model.named_parameters()]
        return torch.cat([move.flatten() for move in moves])

    ours, theirs = (
        (step(m) - step(reference)).norm() / step(reference).norm() for m in (on_chip, on_cpu)
    )
    print(f"losses {[loss.item() for loss in losses]}")
    print(f"the step is {ours:.3f} from that of f32, and PyTorch's in f16 is {theirs:.3f}")
    print(summary(training))
    torch.testing.assert_close(losses[0].float(), losses[2], rtol=1e-2, atol=0)
    assert ours <= 1.5 * theirs


@pytest.mark.parametrize("name", ["resnet50", "bert"])
def test_float8_loses_what_its_rounding_does_in_pytorch(name):
    model, (first, *others) = pretrained.load(name)
    if name == "resnet50":
        # Smooth shapes, which a trained network takes more calmly than noise.
        first = nn.functional.interpolate(torch.randn(8, 3, 14, 14), size=224, mode="bicubic")
    imitation = copy.deepcopy(model)
    for layer in (it for it in imitation.modules() if isinstance(it, nn.Linear | nn.Conv2d)):
        axes = -1 if isinstance(layer, nn.Linear) else (1, 2, 3)
        layer.weight.data = rounded(layer.weight).float()
        layer.register_forward_pre_hook(lambda _, x, axes=axes: rounded(x[0], axes).float())
    executor = poptile.inferenceModel(model, in_float8().strictMode(False))
    with torch.no_grad():
        results = [run(first, *others) for run in (model, executor, imitation)]
    exact, found, imitated = (it[0] if name == "bert" else it for it in results)
    ours, theirs = ((it - exact).norm() / exact.norm() for it in (found, imitated))
    print(f"{name} in FP8: {ours:.3f} from f32, and the same rounding in PyTorch {theirs:.3f}")
    assert ours <= 1.25 * theirs
