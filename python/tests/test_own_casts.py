"""A model's own casts to float32, when it runs in float16. The right values are PyTorch's."""

import numpy as np
import poptile
import pytest
import torch
import torch.nn.functional as F
from capturing import Call, check
from half_runs import Function
from poptile import _native
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

# Each is exact in f16, and so are their doubles. Their squares and their sum overflow.
X = torch.tensor([[1000.0, 1, 2, 3], [30000, 30000, 30000, 512]])


def in_half():
    options = poptile.Options()
    options.Precision.setComputeType(torch.half)
    return options


def accumulated(x):
    total = torch.zeros(4, dtype=torch.float32)
    for row in (x[1], x[1], x[1]):
        total += row
    return total


def written(x):
    y = (x * 2).float()
    return y.mul_(y)


CASES = {
    "float": lambda x: x.float().square(),
    "to": lambda x: (x * 2).to(torch.float32).square(),
    "to a device": lambda x: x.to("cpu", torch.float32).square(),
    "type": lambda x: x.type(torch.float32).square(),
    "type_as": lambda x: x.type_as(x.float()).square(),
    "a copy": lambda x: x.to(torch.float32, copy=True).square(),
    "promotion": lambda x: x * x.float(),
    "a view": lambda x: x.float().t()[0].square(),
    "a write": written,
    "a mask": lambda x: (x * (x > 0).float()).sum(1),
    "sum": lambda x: x.sum(1, dtype=torch.float32),
    "cumsum": lambda x: x.cumsum(1, dtype=torch.float32),
    "prod": lambda x: x.prod(1, dtype=torch.float32),
    "mean": lambda x: x.mean(1, dtype=torch.float32).square(),
    "norm": lambda x: torch.linalg.vector_norm(x * 2, dim=1, dtype=torch.float32),
    "softmax": lambda x: (x[0, 1:] * 16).softmax(0, dtype=torch.float32).log(),
    "an accumulator": accumulated,
    "a product": lambda x: x.float() @ x.float().t(),
    "einsum": lambda x: torch.einsum("ik,jk->ij", x.float(), x.float()),
    "linear": lambda x: F.linear(x.float(), x.float()),
    "layer_norm": lambda x: F.layer_norm(x.float(), [4]) * 1e3,
    "from f16": lambda x: x.half().float() @ x.half().float().t(),
    "a loop": lambda x: poptile.for_loop(2, lambda y, z: (z * y, z.float()), [x * 0 + 2, x])[0],
    "a branch": lambda x: torch.cond(x[0, 0] > 0, torch.square, torch.neg, (x.float(),)),
}


@pytest.mark.parametrize("name", CASES)
def test_what_the_model_casts_stays_in_f32(name):
    found = poptile.inferenceModel(Function(CASES[name]), in_half())(X)
    torch.testing.assert_close(found, CASES[name](X), rtol=1e-5, atol=0)


BAG, OWNERS = torch.tensor([[1, 1, 1]]), torch.zeros(4, dtype=torch.int64)
# After `half()`, each of these computes in f32 and rounds once. A step within it exceeds f16.
FORMULAS = {
    "nanmean": lambda x: x.nanmean(1),
    "embedding_bag": lambda x: F.embedding_bag(BAG, x, mode="mean"),
    "scatter_reduce": lambda x: x[0].scatter_reduce(0, OWNERS, x[1], "mean"),
    "segment_reduce": lambda x: torch.segment_reduce(x[1], "mean", lengths=torch.tensor([4])),
    "renorm": lambda x: (x * 2).renorm(2, 0, 100),
    "addr": lambda x: torch.addr(x[0], x[1], x[1], alpha=2**-14),
    "sinc": lambda x: x[1].sinc(),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_the_steps_of_one_op_do_not_overflow(name):
    found = poptile.inferenceModel(Function(FORMULAS[name]), in_half())(X)
    torch.testing.assert_close(found, FORMULAS[name](X), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("norm", [LlamaRMSNorm, T5LayerNorm])
@pytest.mark.parametrize("front", ["python", "model.pt", "model.pt2", "model.onnx"])
def test_a_hand_written_norm_from_each_front(norm, front, tmp_path):
    model, path = norm(4).eval(), str(tmp_path / front)
    if front == "python":
        found = poptile.inferenceModel(model, in_half())(X)
    else:
        if front == "model.pt":
            torch.jit.trace(model, X).save(path)
        elif front == "model.pt2":
            torch.export.save(torch.export.export(model, (X,)), path)
        else:
            torch.onnx.export(model, (X,), path, dynamo=False)
        np.save(tmp_path / "x.npy", X.numpy())
        files = ["--input", str(tmp_path / "x.npy"), "--out", str(tmp_path / "out")]
        assert _native.main(["poptile", "run", path, "--precision", "f16", *files]) == 0
        (output,) = (tmp_path / "out").iterdir()
        found = torch.from_numpy(np.load(output))
    torch.testing.assert_close(found, model(X), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "forward",
    [lambda m, x: m.layer(x.float() * 3), lambda m, x: x.to(x.device) * m.layer.bias],
    ids=["a product with a plain weight", "a move to a device"],
)
def test_the_rest_still_runs_in_f16(forward):
    model, x = Call(forward, layer=nn.Linear(4, 4)), torch.randn(2, 4)
    found = poptile.inferenceModel(model, in_half())(x)
    torch.testing.assert_close(found, model(x), rtol=0, atol=1e-2)
    assert torch.equal(found, found.half().float())


def test_the_gradient_of_what_the_model_casts_is_f32_too():
    def forward(m, x):
        return poptile.identity_loss(m.norm(x * m.gain)[:, 0] * 1024, "sum")

    model = Call(forward, norm=LlamaRMSNorm(4), gain=nn.Parameter(torch.ones(4)))
    (expected,) = torch.autograd.grad(model(X), model.gain)
    training = poptile.trainingModel(model, in_half().anchorTensor("g", "Gradient___gain"))
    training(X)
    torch.testing.assert_close(training.getAnchoredTensor("g"), expected, rtol=2e-3, atol=0)


def test_a_cast_constant_can_still_be_read():
    scale = torch.tensor(3.0)
    model = Function(lambda x: x * scale.float().item())
    torch.testing.assert_close(poptile.inferenceModel(model)(X), X * 3)


def test_a_cast_that_does_nothing_gives_the_same_tensor():
    def forward(x):
        y = x * 2
        z = y.float()
        z.unsqueeze_(0).add_(1)
        y.transpose_(1, 2)
        return y, z

    check(forward, X)
