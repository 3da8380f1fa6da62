"""Sharding, pipelining, automatic partitioning and replicas, against PyTorch on one device."""

import copy
import pickle

import poptile
import pytest
import torch
from poptile import AutoStage, OutputMode, PipelinedExecution, ShardedExecution, Stage
from small_models import RunningTotal, module_of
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


def sharded_state():
    settings = poptile.TensorLocationSettings().useReplicatedTensorSharding()
    return settings.minElementsForReplicatedTensorSharding(30)


def sharding(made):
    made.TensorLocations.setOptimizerLocation(sharded_state())
    return made


# Each has its options, the blocks that it adds, and its chips.
WAYS = {
    "sharded": (lambda: options(1, ShardedExecution()), with_blocks, 3),
    "sharded and accumulated": (lambda: options(3, ShardedExecution()), with_blocks, 3),
    "sharded and back": (
        lambda: options(2, ShardedExecution()),
        lambda model: with_blocks(model, (2, 1, 2), head=0),
        3,
    ),
    "pipelined": (lambda: options(5), with_blocks, 3),
    "pipelined and back": (
        lambda: options(10, PipelinedExecution(AutoStage.AutoIncrement)),
        lambda model: with_blocks(model, (1, 1, 2), head=0),
        3,
    ),
    "partitioned": (lambda: options(10).ipus(4), None, 4),
    "partitioned and sharded": (lambda: options(2).ipus(3), None, 3),
    "replicated": (lambda: options().replicationFactor(3), None, 3),
    "replicated with sharded state": (lambda: sharding(options(2).replicationFactor(5)), None, 5),
    "replicated pipelines": (lambda: sharding(options(5).replicationFactor(2)), with_blocks, 6),
}


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_training_gives_the_weights_of_one_device(way, is_tied):
    make_options, add_blocks, chips = WAYS[way]
    model, data = LanguageModel(is_tied), batches(5, 30)
    expected, _ = trained_on_cpu(model, data)
    executor, _ = trained(add_blocks(model) if add_blocks else model, make_options(), data)
    assert_same_weights(model, expected)
    report = executor.report()
    assert report["ipus"] == chips
    assert report["pipelined"] == ("pipeline" in way or way == "partitioned")


def test_recomputed_stages_need_less_memory_and_give_the_same_weights():
    model, data = with_blocks(LanguageModel()), batches(2, 60)
    expected, _ = trained_on_cpu(model, data)
    stashing, _ = trained(copy.deepcopy(model), options(5), data)
    model.blocks[0].register_forward_hook(lambda _, __, y: poptile.recomputationCheckpoint(y))
    recomputing, _ = trained(model, options(5), data)
    assert_same_weights(model, expected)
    before, after = (executor.report()["chips"][1] for executor in (stashing, recomputing))
    data_bytes = [
        c["memory"]["max_tile_bytes"] - c["memory"]["overhead_tile_bytes"] for c in (before, after)
    ]
    assert data_bytes[1] < data_bytes[0]
    assert after["cycles"]["compute"] > before["cycles"]["compute"]


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda parameters: poptile.optim.AdamW(parameters, lr=0.01, max_grad_norm=0.05),
        lambda parameters: poptile.optim.LAMB(parameters, lr=0.01, eps=1e-4),
    ],
)
def test_sharded_state_reads_back_whole_and_norms_span_all_shards(make_optimizer):
    model, data = with_blocks(LanguageModel()), batches(3, 30)
    alone = copy.deepcopy(model)
    poptile.removeBlocks(alone)
    one, expected = trained(alone, options(), data, make_optimizer)
    made = sharding(options(5).replicationFactor(3))
    many, found = trained(model, made, data, make_optimizer)
    assert_close(dict(model.state_dict()), dict(alone.state_dict()), rtol=1e-3, atol=1e-5)
    assert_close(found.state_dict()["state"], expected.state_dict()["state"], rtol=1e-3, atol=1e-6)
    assert "exp_avg.embed.weight: f32[296]" in many.stage("optimized")
    assert "exp_avg.embed.weight: f32[37,24]" in one.stage("optimized")


def test_replicas_can_sum_their_gradients():
    model, data, made = LanguageModel(), batches(2, 8), options(2).replicationFactor(2)
    made.Training.accumulationAndReplicationReductionType(poptile.ReductionType.Sum)
    expected, _ = trained_on_cpu(model, data, scale=4)
    trained(model, made, data)
    assert_same_weights(model, expected)


@pytest.mark.parametrize("strategy", [PipelinedExecution, ShardedExecution])
@pytest.mark.parametrize(
    ("mode", "kept"),
    [
        ((OutputMode.All,), lambda x: x),
        ((OutputMode.Final,), lambda x: x[-1]),
        ((OutputMode.EveryN, 3), lambda x: x[2::3]),
        ((OutputMode.Sum,), lambda x: x.sum(0)),
    ],
)
def test_inference_keeps_the_order_of_batches_and_replicas(strategy, mode, kept):
    model, (ids, labels) = with_blocks(LanguageModel()).eval(), batches(1, 24)[0]
    made = options(1, strategy()).deviceIterations(6).replicationFactor(2).outputMode(*mode)
    logits, _ = poptile.inferenceModel(model, made)(ids, labels)
    expected = kept(model(ids, labels)[0].unflatten(0, (6, 4)))
    assert_close(logits, expected.reshape(logits.shape))


def test_a_pipeline_of_training_gives_each_output_mode_and_anchor():
    model, (ids, labels) = with_blocks(LanguageModel()), batches(1, 20)[0]
    frozen = torch.optim.SGD(model.parameters(), lr=0)
    losses = [model(*batch)[1] for batch in zip(ids.split(1), labels.split(1), strict=True)]
    (gradient,) = torch.autograd.grad(sum(losses), model.embed.weight)
    for mode, period in [(OutputMode.All, 1), (OutputMode.EveryN, 5), (OutputMode.EveryN, 20)]:
        made = options(10).deviceIterations(2).outputMode(mode, period)
        made.anchorTensor("gradient", "Gradient___embed.weight", OutputMode.Sum)
        executor = poptile.trainingModel(model, made, frozen)
        assert_close(executor(ids, labels)[1].flatten(), torch.stack(losses)[period - 1 :: period])
        assert_close(executor.getAnchoredTensor("gradient"), gradient, rtol=1e-4, atol=1e-5)


def test_a_pipeline_draws_and_normalizes_as_one_chip_does():
    def run(has_blocks):
        torch.manual_seed(0)
        layers = [nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.3)) for _ in "abc"]
        for ipu, layer in enumerate(layers if has_blocks else []):
            poptile.BeginBlock(layer, ipu_id=ipu)
        model = module_of(lambda x: poptile.identity_loss(body(x).square(), "mean"))
        model.body = body = nn.Sequential(*layers)
        executor = poptile.trainingModel(model, options(6).randomSeed(3))
        return [executor(x) for x in torch.randn(2, 48, 6)], dict(model.state_dict())

    assert_close(run(True), run(False))


def test_each_replica_draws_numbers_of_its_own():
    made = options().replicationFactor(3)
    draws = poptile.inferenceModel(module_of(torch.rand_like), made)(torch.zeros(3, 50))
    assert len(draws.unique()) == 150


@pytest.mark.parametrize(
    ("broadcast", "totals"), [(True, [2, 20, 202, 2002]), (False, [2, 20, 202, 2020])]
)
def test_replicas_take_the_buffers_of_the_first_or_keep_their_own(broadcast, totals):
    made = options().replicationFactor(2).deviceIterations(2).broadcastBuffers(broadcast)
    x = torch.tensor([1.0, 10.0, 100.0, 1000.0])
    assert_close(poptile.inferenceModel(RunningTotal(), made)(x), x + torch.tensor(totals))


def test_the_report_accounts_for_each_chips_time_and_traffic():
    model, (ids, labels) = with_blocks(LanguageModel(False)).eval(), batches(1, 32)[0]
    reports = []
    for strategy in PipelinedExecution(), ShardedExecution():
        executor = poptile.inferenceModel(model, options(1, strategy).deviceIterations(32))
        executor.compile(ids, labels)
        reports.append(report := executor.report())
        for chip in report["chips"]:
            spent = chip["cycles"]["total"] + chip["link_cycles"] + chip["idle_cycles"]
            assert spent == report["cycles"]["total"]
        sent, received = (
            sum(chip["traffic"][f"link_bytes_{way}"] for chip in report["chips"])
            for way in ("sent", "received")
        )
        # A batch's embedding goes to both later chips, and the first block's result to the last.
        assert sent == received >= 32 * 3 * 5 * 24 * 4
        assert [(stage["ipu"], stage["first"]) for stage in report["stages"]] == [
            (0, "embed"),
            (1, "blocks.0.norm"),
            (2, "blocks.1.norm"),
        ]
    pipelined, sharded = reports
    busy = [chip["cycles"]["total"] for chip in sharded["chips"]]
    assert sharded["cycles"]["total"] >= sum(busy) > pipelined["cycles"]["total"] > max(busy)


def two_blocks(x):
    with poptile.Block("first", ipu_id=0):
        x = x.sin()
    return poptile.BlockFunction("second", ipu_id=1)(torch.cos)(x)


def test_a_strategy_overrides_the_chips_of_its_blocks():
    strategy = PipelinedExecution(Stage("first").ipu(2), ["second"])
    strategy.stage("second").ipu(0)
    executor = poptile.inferenceModel(
        module_of(two_blocks), options(1, strategy).deviceIterations(2)
    )
    x = torch.randn(2, 9)
    assert_close(executor(x), two_blocks(x))
    assert [stage["ipu"] for stage in executor.report()["stages"]] == [2, 0]


def test_blocks_survive_copies_and_keep_the_names_of_weights():
    model = LanguageModel()
    names = list(model.state_dict())
    twin = pickle.loads(pickle.dumps(copy.deepcopy(with_blocks(model))))
    assert list(twin.state_dict()) == names
    assert trained(twin, options(5), batches(1, 5))[0].report()["ipus"] == 3


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(3))

    def forward(self, x):
        y = two_blocks(x + self.last)
        self.last.copy_(y[0])
        return y


def test_a_buffer_that_a_later_stage_changes_can_be_sharded_but_not_pipelined():
    x, expected = torch.randn(4, 3), Echo()
    executor = poptile.inferenceModel(Echo(), options(1, ShardedExecution()).deviceIterations(4))
    assert_close(executor(x), torch.cat([expected(row) for row in x.split(1)]))
    with pytest.raises(poptile.Error, match=r"`last` is read in stage 0 .* changed in stage 1"):
        poptile.inferenceModel(Echo(), options().deviceIterations(4))(x)


@pytest.mark.parametrize(
    ("make_options", "ipus", "message"),
    [
        (lambda: options(4), (1, 2, 2), "3 stages needs at least 5 steps of gradient accumulation"),
        (lambda: options(20), (2, 1, 1), "in stage 1 of the pipeline, but reads the result of"),
        (lambda: options(20).ipus(2), (1, 1, 1), "has blocks of its own"),
        (lambda: options(20), (1, None, 2), "needs an ipu_id"),
        (lambda: options(20, PipelinedExecution("0", "1")), (1, 2, 2), "has the block `2`"),
    ],
)
def test_what_cannot_be_a_pipeline_is_refused(make_options, ipus, message):
    with pytest.raises(poptile.Error, match=message):
        trained(with_blocks(LanguageModel(), ipus), make_options(), batches(1, 20))


def test_inference_needs_an_iteration_for_each_stage_and_a_loop_stays_on_one_chip():
    with pytest.raises(poptile.Error, match="2 stages needs at least 2 device iterations"):
        poptile.inferenceModel(module_of(two_blocks))(torch.ones(2))
    looped = module_of(lambda x: poptile.for_loop(2, two_blocks, [x]))
    with pytest.raises(poptile.Error, match="no block can begin within it"):
        poptile.inferenceModel(looped, options().deviceIterations(2))(torch.ones(2))


@pytest.mark.parametrize("way", ["sharded", "pipelined", "replicated pipelines"])
def test_a_bad_label_changes_no_weight_on_any_chip(way):
    make_options, add_blocks, _ = WAYS[way]
    model, data = add_blocks(LanguageModel()), batches(2, 10)
    expected, _ = trained_on_cpu(model, data)
    executor, _ = trained(model, make_options(), data[:1])
    labels = data[1, 1].clone()
    labels[-1] = 1000
    with pytest.raises(poptile.Error, match="out of"):
        executor(data[1, 0], labels)
    executor(*data[1])
    assert_same_weights(model, expected)
