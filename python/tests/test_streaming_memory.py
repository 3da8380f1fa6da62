"""Tensors that live off the chip."""

import poptile
import pytest
import torch
from poptile import ShardedExecution, TensorLocationSettings
from spread_models import (
    LanguageModel,
    assert_same_weights,
    batches,
    options,
    trained,
    trained_on_cpu,
    with_blocks,
)
from torch import nn
from torch.testing import assert_close

KINDS = ["Weight", "Activation", "Optimizer", "Accumulator"]


def off_chip(made, kinds, is_sharded=False):
    for kind in kinds:
        location = TensorLocationSettings().useOnChipStorage(False)
        location.useReplicatedTensorSharding(is_sharded and kind == "Optimizer")
        getattr(made.TensorLocations, f"set{kind}Location")(
            location.minElementsForReplicatedTensorSharding(30)
        )
    return made


def data_bytes(executor):
    memory = executor.report()["memory"]
    return memory["max_tile_bytes"] - memory["overhead_tile_bytes"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_saves_tile_memory_at_a_reported_cost(kind):
    model, data = LanguageModel(), batches(3, 8)
    expected, _ = trained_on_cpu(model, data)
    on_chip, _ = trained(LanguageModel(), options(2), data)
    executor, _ = trained(model, off_chip(options(2), [kind]), data)
    assert_same_weights(model, expected)
    assert data_bytes(executor) < data_bytes(on_chip)
    report, (chip,) = executor.report(), executor.report()["chips"]
    assert chip["traffic"]["streamed_bytes"] >= chip["streaming_memory_bytes"] > 0
    extra = report["cycles"]["host_io"] - on_chip.report()["cycles"]["host_io"]
    assert extra == chip["traffic"]["streaming_cycles"] > chip["traffic"]["streamed_bytes"] / 12


@pytest.mark.parametrize("strategy", [None, ShardedExecution()])
def test_everything_can_live_off_the_chips_of_replicated_stages(strategy):
    model, data = with_blocks(LanguageModel()), batches(3, 10)
    expected, momenta = trained_on_cpu(model, data)
    made = off_chip(options(5, strategy).replicationFactor(2), KINDS, is_sharded=True)
    _, optimizer = trained(model, made, data)
    assert_same_weights(model, expected)
    assert_close(optimizer.state_dict()["state"], momenta.state_dict()["state"])


def test_weights_larger_than_the_chip_run_and_follow_the_module(tmp_path):
    (chip := tmp_path / "chip.toml").write_text("tiles = 4\nbytes_per_tile = 65536")
    layers = [nn.Linear(128, 128) for _ in range(8)]
    model, x = nn.Sequential(*layers, nn.LSTM(128, 16)).eval(), torch.randn(3, 128)
    with pytest.raises(poptile.Error, match="does not fit"):
        poptile.inferenceModel(model, poptile.Options().target(chip))(x)
    executor = poptile.inferenceModel(model, off_chip(poptile.Options().target(chip), ["Weight"]))
    assert_close(executor(x), model(x))
    layers[7].weight.data.neg_()
    assert_close(executor(x), model(x))


def test_a_chip_without_streaming_memory_says_so():
    made = off_chip(poptile.Options().target("c600"), ["Weight"])
    with pytest.raises(poptile.Error, match=r"48 bytes .* streaming memory, but `c600` has 0"):
        poptile.inferenceModel(nn.Linear(3, 3), made)(torch.ones(3))
