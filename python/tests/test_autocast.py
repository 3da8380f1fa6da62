"""Models under `torch.autocast`."""

import copy

import poptile
import pytest
import torch
import torch.nn.functional as F
from half_runs import Function
from torch import nn

DTYPES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
MODELS = {
    "linear": lambda: nn.Linear(8, 8),
    "cnn": lambda: nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten()),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
    "cell": lambda: nn.Sequential(nn.Flatten(), nn.GRUCell(32, 4)),
    "gru": lambda: nn.GRU(8, 4),
    "einsum": lambda: Function(lambda x: torch.einsum("bij,bkj->bik", x, x)),
    "tensordot": lambda: Function(lambda x: torch.tensordot(x, x, ([2], [2]))),
    "attention": lambda: Function(lambda x: F.scaled_dot_product_attention(x, x, x)),
    "loss": lambda: Function(lambda x: F.cross_entropy((x @ x.mT)[0], torch.arange(4))),
}


class Autocast(nn.Module):
    def __init__(self, inner, dtype):
        super().__init__()
        self.inner, self.dtype = inner, dtype

    def forward(self, x):
        with torch.autocast("cpu", self.dtype):
            return self.inner(x)


def assert_near(found, expected, dtype):
    tolerance = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@DTYPES
@pytest.mark.parametrize("name", MODELS)
def test_inference_has_eager_dtypes_and_values(name, dtype):
    model, x = MODELS[name]().eval(), torch.randn(2, 4, 8)
    with torch.autocast("cpu", dtype):
        around = poptile.inferenceModel(model)(x)
        expected = model(x)
    assert_near(around, expected, dtype)
    assert_near(poptile.inferenceModel(Autocast(model, dtype))(x), expected, dtype)


class Scored(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        return F.mse_loss(torch.einsum("bi,bj->ij", y, y), torch.eye(4))


@DTYPES
@pytest.mark.parametrize("is_around", [False, True])
def test_training_follows_eager(dtype, is_around):
    inner, x = Scored(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)), torch.randn(6, 8)
    reference = Autocast(copy.deepcopy(inner), dtype)
    model = inner if is_around else Autocast(inner, dtype)
    training = poptile.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))
    with torch.autocast("cpu", dtype, enabled=is_around):
        loss = training(x)
    expected = reference(x)
    expected.backward()
    assert_near(loss, expected, dtype)
    for found, before in zip(model.parameters(), reference.parameters(), strict=True):
        assert_near(before - found, before.grad, dtype)


def test_another_autocast_is_another_signature():
    model, x = poptile.inferenceModel(nn.Linear(2, 2)), torch.ones(2)
    model(x)
    with torch.autocast("cpu"), pytest.raises(poptile.Error, match="autocast: compiled for none"):
        model(x)
