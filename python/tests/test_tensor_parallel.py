"""Layers that are split over chips, against PyTorch on the host."""

import copy
import re

import poptile
import pytest
import spread_models
import torch
import torch.nn.functional as F
from language_models import WORDS, language_model
from spread_models import assert_same_weights, batches, options, trained, trained_on_cpu
from torch import nn
from torch.testing import assert_close


class Classifier(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x, labels):
        logits = self.layers(x)
        return logits, F.cross_entropy(logits, labels)


class NextToken(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.model = language_model(kind)

    def forward(self, ids, labels):
        outputs = self.model(ids, labels=labels, use_cache=False)
        return outputs.logits, outputs.loss


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTM(6, 10, batch_first=True)

    def forward(self, x):
        return self.cell(x)[0][:, -1]


def example(kind, size):
    """A model, and two steps of data."""
    if kind in ("llama", "gpt2", "mixtral"):
        return NextToken(kind), torch.randint(3, WORDS, (2, 2, size, 7))
    shape, layers = {
        "perceptron": ((16,), [nn.Linear(16, 33), nn.GELU(), nn.Linear(33, 16), nn.LayerNorm(16)]),
        "convolutions": (
            (3, 8, 8),
            [
                *(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU()),
                *(nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 6, 3, 2), nn.MaxPool2d(2)),
                *(nn.ConvTranspose2d(6, 4, 2), nn.Flatten()),
            ],
        ),
        "encoder": (
            (2, 8),
            [nn.TransformerEncoderLayer(8, 4, 12, 0, batch_first=True), nn.Flatten()],
        ),
        "recurrent": ((3, 4), [nn.Linear(4, 6), Recurrent(), nn.Linear(10, 16)]),
    }[kind]
    data = [(torch.randn(size, *shape), torch.randint(7, (size,))) for _ in range(2)]
    return Classifier(*layers, nn.Linear(16, 7)), data


KINDS = ["perceptron", "convolutions", "encoder", "recurrent", "llama", "gpt2", "mixtral"]


@pytest.mark.parametrize("width", [2, 3, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_inference_gives_one_chips_results(kind, width):
    model, data = example(kind, 2)
    executor = poptile.inferenceModel(model.eval(), options().tensorParallel(width))
    assert_close(executor(*data[0]), model(*data[0]), rtol=1e-4, atol=1e-4)
    assert executor.report()["ipus"] == width


@pytest.mark.parametrize(
    ("width", "ipus", "replicas", "accumulation"), [(3, 1, 1, 1), (2, 4, 2, 1), (2, 4, 1, 3)]
)
@pytest.mark.parametrize("kind", KINDS)
def test_training_combines_with_stages_and_replicas(kind, width, ipus, replicas, accumulation):
    model, data = example(kind, 2 * replicas * accumulation)
    expected, _ = trained_on_cpu(model, data)
    spread = options(accumulation).tensorParallel(width).ipus(ipus).replicationFactor(replicas)
    report = trained(model, spread, data)[0].report()
    assert_close(dict(model.state_dict()), dict(expected.state_dict()), rtol=1e-4, atol=2e-5)
    assert (report["ipus"], report["pipelined"]) == (max(width, ipus) * replicas, accumulation > 1)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_norms_and_state_are_those_of_whole_weights(is_sharded):
    def lamb(parameters):
        return poptile.optim.LAMB(parameters, lr=0.05, max_grad_norm=0.5)

    model, data = spread_models.LanguageModel(), batches(3, 4)
    whole = copy.deepcopy(model)
    _, expected = trained(whole, options().replicationFactor(2), data, lamb)
    spread = options().replicationFactor(2).tensorParallel(2)
    location = poptile.TensorLocationSettings().useReplicatedTensorSharding(is_sharded)
    spread.TensorLocations.setOptimizerLocation(location.minElementsForReplicatedTensorSharding(9))
    _, optimizer = trained(model, spread, data, lamb)
    assert_same_weights(model, whole)
    assert_close(optimizer.state_dict()["state"], expected.state_dict()["state"])


def test_blocks_get_a_row_of_chips_each():
    model, data = spread_models.LanguageModel(), batches(2, 5)
    expected, _ = trained_on_cpu(model, data)
    executor, _ = trained(spread_models.with_blocks(model), options(5).tensorParallel(2), data)
    assert_same_weights(model, expected)
    assert executor.report()["ipus"] == 6 and executor.report()["pipelined"]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_transformer_layer_takes_two_sums_and_no_other_transfer(kind):
    def sent(layers):
        model = language_model(kind, num_hidden_layers=layers)
        executor = poptile.inferenceModel(model, options().tensorParallel(2))
        report = executor.review(torch.zeros(1, 5, dtype=torch.long), use_cache=False).report()
        return [chip["traffic"]["link_bytes_sent"] for chip in report["chips"]]

    one_sum = 5 * 32 * 4
    assert [three - two for three, two in zip(sent(3), sent(2), strict=True)] == [2 * one_sum] * 2


def test_large_sums_go_in_shares_and_each_chip_holds_its_part():
    model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 64), nn.Tanh()).eval()
    model.extend([nn.Linear(64, 128)])
    executor, x = poptile.inferenceModel(model, options().tensorParallel(4)), torch.randn(1024, 64)
    assert_close(executor(x), model(x))
    # Each chip sends three quarters of its partial sums, and gets the three other shares of the
    # sum. Three chips get the input, and send their part of the output.
    sent = sum(chip["traffic"]["link_bytes_sent"] for chip in executor.report()["chips"])
    assert sent == 1024 * 4 * (4 * (48 + 48) + 3 * (64 + 32))
    assert (
        re.findall(r'weight %"0.weight#\d": (\S+)', executor.stage("tiles"))
        == ["f32[1,128,64]"] * 4
    )


def test_weights_stay_whole_for_the_user(tmp_path):
    model, data = spread_models.LanguageModel(), batches(3, 2)
    expected, _ = trained_on_cpu(model, data)
    executor, _ = trained(model, options().tensorParallel(2), data[:2])
    executor.save(tmp_path / "model.ptile")
    loaded = poptile.load(tmp_path / "model.ptile")
    loaded(*data[2])
    assert_close(loaded.state_dict()["embed.weight"], expected.embed.weight.detach())
    inference = poptile.inferenceModel(model.eval(), options().tensorParallel(2))
    inference(*data[0])
    model.load_state_dict(expected.state_dict())
    assert_close(inference(*data[0]), expected(*data[0]))


def test_an_index_outside_a_split_table_is_an_error():
    executor = poptile.inferenceModel(nn.Embedding(10, 4), options().tensorParallel(2))
    for index in -1, 10:
        with pytest.raises(poptile.Error, match=f"index {index} is out of range .* size 10"):
            executor(torch.tensor([3, index]))


def test_the_chips_must_be_a_multiple():
    executor = poptile.inferenceModel(nn.Linear(4, 4), options().ipus(3).tensorParallel(2))
    with pytest.raises(poptile.Error, match="a multiple of that, but are 3"):
        executor(torch.ones(4))
