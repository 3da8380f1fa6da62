"""A use of each name of docs/poptorch-names.md, with a check of its result.

The parameters of a use are pytest's fixtures.
"""

import copy
import io
import logging
import sys
from datetime import timedelta

import poptile
import pytest
import torch
from language_models import language_model
from poptile import Options
from small_models import RunningTotal, module_of, on_device
from spread_models import LanguageModel, assert_same_weights, batches, trained, trained_on_cpu
from torch.testing import assert_close
from trained_models import Regression, batch, step_on_cpu

USES = {}
X = torch.arange(12.0).reshape(4, 3)


def uses(names, owner=""):
    def register(function):
        USES.update({owner + name: function for name in names.split()})
        return function

    return register


def matches_the_cpu(forward, expected):
    assert_close(on_device(forward)(X), expected)
    assert_close(forward(X), expected)


@uses("inferenceModel PoplarExecutor")
@uses("compile isCompiled destroy model options", "PoplarExecutor.")
@uses("attachToDevice detachFromDevice isAttachedToDevice", "PoplarExecutor.")
def life_of_an_executor():
    module, options = RunningTotal(), Options()
    model = poptile.inferenceModel(module, options)
    assert isinstance(model, poptile.PoplarExecutor)
    assert model.model is module and model.options is options
    model.compile(X)
    model.detachFromDevice()
    assert model.isCompiled() and not model.isAttachedToDevice()
    model.attachToDevice()
    assert model.isAttachedToDevice()
    assert_close(model(X), RunningTotal()(X))
    model.destroy()
    assert not model.isCompiled()


@uses("copyWeightsToDevice copyWeightsToHost copyNamedBuffersToDevice", "PoplarExecutor.")
@uses("PoplarExecutor.load_state_dict PoplarExecutor.state_dict Options.updatableNamedBuffers")
def weights():
    module, expected = RunningTotal(), RunningTotal()
    model = poptile.inferenceModel(module, Options().updatableNamedBuffers(["total"]))
    model.compile(X)
    for upload in model.copyWeightsToDevice, model.copyNamedBuffersToDevice:
        module.total.fill_(5)
        expected.total.fill_(5)
        upload()
        assert_close(model(X), expected(X))
    expected.scale.data.fill_(3)
    model.load_state_dict(expected.state_dict())
    assert_close(model(X), expected(X))
    model.copyWeightsToHost()
    assert_close(model.state_dict(), expected.state_dict())


@uses("cycleCount getLatency compilationTime report stage", "PoplarExecutor.")
@uses("logCycleCount modelName target finestSplit strictMode", "Options.")
def measurements(caplog):
    options = Options().logCycleCount(True).modelName("net").target("bow")
    model = on_device(lambda x: x.tanh(), options.finestSplit(True).strictMode(True))
    assert_close(model(X), X.tanh())
    report = model.report()
    assert report["target"] == "bow" and report["tiles_used"] > 1
    assert model.cycleCount() == report["cycles"]["total"] > 0
    assert model.getLatency() == pytest.approx([model.cycleCount() / 1.85e9] * 3)
    assert model.compilationTime() > timedelta()
    assert "Tanh" in model.stage("ir")
    assert "Compiled net" in caplog.text and f"cycles: {model.cycleCount()}" in caplog.text


@uses("PoplarExecutor.check")
def checked():
    model = on_device(lambda x: x.tanh())
    assert model.check(X, expect=X.tanh()) and not model.check(X, expect=X.sin())


@uses("PoplarExecutor.exportONNX")
def exported(tmp_path):
    model = on_device(lambda x: x.tanh())
    model.compile(X)
    model.exportONNX(tmp_path / "model.onnx")
    assert b"Tanh" in (tmp_path / "model.onnx").read_bytes()


@uses("enableFloatingPointExceptions enableStochasticRounding", "Options.Precision.")
@uses("setOverflow setPartialsType", "Options.Precision.")
def precision():
    options, x = Options(), torch.full((2, 2), 200.0).half()
    options.Precision.enableStochasticRounding(True).setPartialsType(torch.half).setOverflow("nan")
    assert on_device(lambda x: x @ x, options.clone())(x).isnan().all()
    options.Precision.enableFloatingPointExceptions(True)
    with pytest.raises(poptile.Error, match="overflow"):
        on_device(lambda x: x @ x, options)(x)


@uses("Options.Precision.setComputeType Options.Training.setAutomaticLossScaling")
def half_training():
    module, options = Regression(), Options()
    options.Precision.setComputeType(torch.half)
    options.Training.setAutomaticLossScaling(True)
    optimizer = poptile.optim.SGD(module.parameters(), lr=0.01)
    model = poptile.trainingModel(module, options, optimizer)
    assert model(*batch()).dtype == torch.float32
    assert "f16[" in model.stage("optimized")
    assert optimizer.state[next(module.parameters())]["loss_scale"] == [1.0, 1.0]


@uses("Options Options.clone Options.toDict Options.loadFromFile")
def options(tmp_path):
    (tmp_path / "options").write_text("deviceIterations(3)")
    first = Options()
    second = first.clone().loadFromFile(tmp_path / "options")
    assert [each.toDict()["device_iterations"] for each in (first, second)] == [1, 3]


@uses("Options.deviceIterations Options.outputMode Options.recompilePerShape OutputMode")
def iterations():
    options = Options().deviceIterations(2).outputMode(poptile.OutputMode.Sum)
    model = on_device(lambda x: x * x, options.recompilePerShape(True))
    for x in X, X[:2]:
        assert_close(model(x), sum(part * part for part in x.chunk(2)))


@uses("Options.compareWeights")
def counted_writes():
    module = torch.nn.Linear(X.shape[-1], 2)
    model = poptile.inferenceModel(module, Options().compareWeights(False))
    for _ in range(2):
        assert_close(model(X), module(X))
        module.reset_parameters()


@uses("Options.connectionType Options.useOfflineIpuTarget ConnectionType")
def offline():
    never = Options().connectionType(poptile.ConnectionType.Never)
    for options in never, Options().useOfflineIpuTarget():
        model = on_device(lambda x: x + 1, options)
        model.compile(X)
        assert model.isCompiled() and not model.isAttachedToDevice()


@uses("Options.randomSeed PoplarExecutor.rng_state")
def seed():
    options = Options().randomSeed(17)
    assert torch.initial_seed() == 17
    model = on_device(lambda x: x + 1, options)
    model.compile(X)
    assert model.rng_state == [17, 0]
    model.rng_state = [3, 4]
    assert model.rng_state == [3, 4]


def trains_with(kind):
    def use():
        module, data = Regression(), batch()
        expected = copy.deepcopy(module)
        model = poptile.trainingModel(module)
        model.setOptimizer(kind(module.parameters(), lr=0.1))
        assert_close(model(*data), step_on_cpu(expected, kind(expected.parameters(), 0.1), data))
        assert_close(module.state_dict(), expected.state_dict())

    return use


USES |= {f"optim.{n}": trains_with(getattr(poptile.optim, n)) for n in poptile.optim.__all__}
uses("trainingModel PoplarExecutor.setOptimizer")(trains_with(torch.optim.SGD))


@uses("Options.anchorTensor PoplarExecutor.getAnchoredTensor PoplarExecutor.getTensorNames")
@uses("Options.Training.accumulationAndReplicationReductionType ReductionType")
def anchors():
    module, data = Regression(), batch()
    (2 * module(*data)).backward()
    expected = module.head.bias - 0.01 * module.head.bias.grad
    options = Options().anchorTensor("new", "UpdatedVar___head.bias")
    options.Training.gradientAccumulation(2)
    options.Training.accumulationAndReplicationReductionType(poptile.ReductionType.Sum)
    model = poptile.trainingModel(module, options)
    model(*data)
    assert "UpdatedVar___head.bias" in model.getTensorNames()
    assert_close(model.getAnchoredTensor("new"), expected)


@uses("Options.showCompilationProgressBar")
def progress_bar(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(poptile._progress, "_DELAY_SECONDS", 0)
    for show in False, True:
        on_device(lambda x: x + 1, Options().showCompilationProgressBar(show)).compile(X)
        assert bool(terminal.getvalue()) == show


@uses("processId numProcesses disable configureProcessId setTimeout", "Options.Distributed.")
def processes():
    group = Options().Distributed.configureProcessId(1, 3).setTimeout(5)
    assert (group.processId, group.numProcesses, group.timeout_seconds) == (1, 3, 5)
    assert (group.disable().processId, group.numProcesses) == (0, 1)


@uses("Options.syncBatchNormReplicas")
def batch_norm_of_pairs():
    options = Options().replicationFactor(4).syncBatchNormReplicas(2)
    expected = torch.cat([torch.nn.BatchNorm1d(3)(pair) for pair in X.split(2)])
    assert_close(poptile.inferenceModel(torch.nn.SyncBatchNorm(3), options)(X), expected)


@uses("TensorLocationSettings Options.replicationFactor Options.broadcastBuffers")
@uses("useOnChipStorage useReplicatedTensorSharding", "TensorLocationSettings.")
@uses("minElementsForOffChip minElementsForReplicatedTensorSharding", "TensorLocationSettings.")
@uses("setWeightLocation setActivationLocation", "Options.TensorLocations.")
@uses("setOptimizerLocation setAccumulatorLocation", "Options.TensorLocations.")
def locations():
    options = Options().replicationFactor(2).broadcastBuffers(False)
    settings = poptile.TensorLocationSettings().useOnChipStorage(False).minElementsForOffChip(1)
    group = options.TensorLocations.setWeightLocation(settings).setActivationLocation(settings)
    group.setAccumulatorLocation(settings).setOptimizerLocation(
        settings.useReplicatedTensorSharding().minElementsForReplicatedTensorSharding(1)
    )
    module, data = LanguageModel(), batches(1, 2)
    expected, _ = trained_on_cpu(module, data)
    report = trained(module, options, data)[0].report()
    assert_same_weights(module, expected)
    assert report["replicas"] == 2 and report["chips"][0]["streaming_memory_bytes"] > 0


@uses("Options.tensorParallel PoplarExecutor.forward")
def split_layers():
    module = torch.nn.Linear(3, 64)
    model = poptile.inferenceModel(module, Options().tensorParallel(2))
    assert_close(model.forward(X), module(X))
    assert model.report()["ipus"] == 2


@uses("PoplarExecutor.reviewGenerate")
def review_of_generation():
    model = poptile.inferenceModel(language_model("gpt2"))
    report = model.reviewGenerate(torch.ones(1, 3, dtype=torch.long), max_length=8).report()
    assert report["generation"]["new_tokens"] == 5 and not model.isCompiled()


@uses("BeginBlock Block Block.useAutoId BlockFunction removeBlocks Stage Options.ipus")
@uses("Options.setExecutionStrategy PipelinedExecution ShardedExecution")
def blocks():
    def forward(x):
        poptile.Block.useAutoId()
        with poptile.Block():
            x = x.sin()
        return module.last(poptile.BlockFunction()(torch.cos)(x))

    module = module_of(forward)
    module.last = poptile.BeginBlock(torch.nn.Tanh())
    for strategy in poptile.PipelinedExecution, poptile.ShardedExecution:
        options = Options().setExecutionStrategy(strategy(poptile.Stage("0", "1"), "2"))
        model = poptile.inferenceModel(module, options.deviceIterations(2))
        assert_close(model(X), X.sin().cos().tanh())
        assert [stage["last"] for stage in model.report()["stages"]] == ["Cos", "last"]
    poptile.removeBlocks(module)
    model = poptile.inferenceModel(torch.nn.Sequential(module.last, module.last), Options().ipus(2))
    assert_close(model(X), X.tanh().tanh())
    assert model.report()["ipus"] == 2


@uses("DataLoader DataLoaderMode AsynchronousDataAccessor Options.Training.gradientAccumulation")
@uses("combinedBatchSize options terminate", "DataLoader.")
def data():
    options = Options()
    options.Training.gradientAccumulation(2)
    loader = poptile.DataLoader(options, X, mode=poptile.DataLoaderMode.Async)
    assert loader.combinedBatchSize == 2 and loader.options is options
    assert_close(list(poptile.AsynchronousDataAccessor(loader)), list(X.chunk(2)))
    epoch = iter(loader)
    loader.terminate()
    assert not list(epoch)


@uses("registerPreCompileHook registerPostCompileHook")
def hooks():
    seen = []
    with (
        poptile.registerPostCompileHook(lambda: seen.append("post")),
        poptile.registerPreCompileHook(lambda: seen.append("pre")),
    ):
        on_device(lambda x: x + 1).compile(X)
    assert seen == ["pre", "post"]


@uses("ICustomArgParser registerCustomArgParser")
def parser():
    class Box:
        def __init__(self, tensor):
            self.tensor = tensor

    class Parser(poptile.ICustomArgParser):
        def yieldTensors(self, struct):
            yield struct.tensor

        def reconstruct(self, original, tensors):
            return Box(next(tensors))

    poptile.registerCustomArgParser(Box, Parser())
    assert_close(on_device(lambda box: box.tensor + 1)(Box(X)), X + 1)


@uses("ipuHardwareIsAvailable ipuHardwareVersion")
@uses("IPU_MODEL SMALL_IPU_MODEL IPU_MODEL_VERSION", "POPTORCH_")
def chips(monkeypatch):
    assert poptile.ipuHardwareIsAvailable() and poptile.ipuHardwareVersion() == 2
    for name, value, chip in [
        ("IPU_MODEL_VERSION", "ipu21", "c600"),
        ("SMALL_IPU_MODEL", "1", "small c600"),
        ("IPU_MODEL", "1", "c600"),
    ]:
        monkeypatch.setenv(f"POPTORCH_{name}", value)
        model = on_device(lambda x: x + 1)
        model.compile(X)
        assert (model.report()["target"], poptile.ipuHardwareVersion()) == (chip, 21)


@uses("setLogLevel logger setPopartLogLevel _logging.setPopartLogLevel POPTORCH_LOG_LEVEL")
def logs(monkeypatch):
    backend = logging.getLogger("poptile.backend")
    poptile.setLogLevel("ERR")
    poptile.setPopartLogLevel("INFO")
    assert (poptile.logger.level, backend.level) == (logging.ERROR, logging.INFO)
    poptile._logging.setPopartLogLevel("ERR")
    monkeypatch.setenv("POPTORCH_LOG_LEVEL", "1")
    poptile._logging.read_level_from_environment()
    assert (poptile.logger.level, backend.level) == (logging.DEBUG, logging.ERROR)


@uses("Error RecoverableError UnrecoverableError testing.injectFault")
def faults():
    model = on_device(lambda x: x + 1)
    for fault, kind in (
        ("link", poptile.RecoverableError),
        ("dead_tile", poptile.UnrecoverableError),
    ):
        assert_close(model(X), X + 1)
        poptile.testing.injectFault(model, fault)
        with pytest.raises(poptile.Error) as caught:
            model(X)
        assert type(caught.value) is kind
        model.detachFromDevice()


@uses("testing.allclose")
def allclose():
    assert poptile.testing.allclose((X, {"a": X}), [X + 1e-9, {"a": X}])
    for other in (X, {"a": X + 1}), (X, {"b": X}), (X,), (X, X), (X[None], {"a": X}):
        assert not poptile.testing.allclose((X, {"a": X}), other)


@uses("enums AutoStage Liveness MeanReductionStrategy OverlapMode ReductionType")
@uses("SharingStrategy SyncPattern")
def enums():
    for name, members in {
        "AutoStage": "SameAsIpu AutoIncrement",
        "Liveness": "AlwaysLive OffChipAfterFwd OffChipAfterFwdNoOverlap OffChipAfterEachPhase",
        "MeanReductionStrategy": "Running Post",
        "OverlapMode": "NoOverlap OverlapAccumulationLoop OverlapDeviceIterationLoop",
        "ReductionType": "Sum Mean NoReduction",
        "SharingStrategy": "SharedMemory FileSystem Fork ForkServer",
        "SyncPattern": "Full SinglePipeline ReplicaAndLadder",
    }.items():
        assert getattr(poptile, name) is getattr(poptile.enums, name)
        assert list(getattr(poptile, name).__members__) == members.split()


@uses("isRunningOnIpu")
def is_running_on_ipu():
    module = module_of(lambda x: x + poptile.isRunningOnIpu())
    assert_close((poptile.inferenceModel(module)(X), module(X)), (X + 1, X))


@uses("for_loop cond")
def control_flow():
    def forward(x):
        (x,) = poptile.for_loop(3, lambda y: [y * 2], [x])
        return poptile.cond(x.sum() > 0, lambda y: y + 1, [x], lambda y: -y, [x])[0]

    matches_the_cpu(forward, X * 8 + 1)


@uses("dynamic_slice dynamic_update")
def dynamic_slices():
    def forward(x):
        start = x[0, 1].long()
        return poptile.dynamic_update(x, poptile.dynamic_slice(x, 0, start, 2, 1), 0, start + 1, 2)

    matches_the_cpu(forward, X[[0, 1, 1, 2]])


@uses("serializedMatMul MatMulSerializationMode nop identity_loss")
def arithmetic():
    def forward(x):
        product = poptile.serializedMatMul(x.t(), x, poptile.MatMulSerializationMode.ReducingDim, 2)
        return poptile.identity_loss(poptile.nop(product), "sum")

    matches_the_cpu(forward, (X.t() @ X).sum())


@uses("ipu_print_tensor")
def printing(capfd):
    model = on_device(lambda x: poptile.ipu_print_tensor(x + 100, "a title"))
    model.compile(X)
    assert "a title" not in "".join(capfd.readouterr())
    assert_close(model(X), X + 100)
    printed = "".join(capfd.readouterr())
    assert "a title" in printed and "111" in printed


@uses("CPU")
def host_call():
    on_host = poptile.CPU(lambda x: x * x.max().item(), "scale")
    matches_the_cpu(lambda x: on_host(x + 1) - 1, (X + 1) * 12 - 1)


@uses("NameScope Attribute")
def scopes():
    def forward(x):
        with poptile.NameScope("my_scope"), poptile.Attribute(notes={"my_key": "my_value"}):
            return x.tanh()

    model = on_device(forward)
    assert_close(model(X), X.tanh())
    assert all(word in model.stage("ir") for word in ("my_scope", "my_key", "my_value"))


@uses("recomputationCheckpoint")
def checkpoint():
    matches_the_cpu(lambda x: poptile.recomputationCheckpoint(x + 1), X + 1)


@uses("set_available_memory Options.setAvailableMemoryProportion")
def memory_proportions():
    def peak(options, forward):
        model, x = poptile.inferenceModel(module_of(forward), options), torch.randn(512, 512)
        assert_close(model(x), x @ x, rtol=1e-4, atol=1e-4)
        return model.report()["memory"]["max_tile_bytes"]

    roomy = peak(Options(), lambda x: x @ x)
    assert peak(Options(), lambda x: poptile.set_available_memory(x @ x, 0.01)) < roomy
    assert peak(Options().setAvailableMemoryProportion({"IPU0": 0.01}), lambda x: x @ x) < roomy


@uses("MultiConv")
def multi_conv():
    def forward(x):
        with poptile.MultiConv():
            return torch.conv1d(x, x[None])

    matches_the_cpu(forward, torch.conv1d(X, X[None]))


@uses("set_overlap_for_input set_overlap_for_output Options.TensorLocations.numIOTiles")
@uses("PoplarExecutor.getPerfCounters")
def overlap():
    def forward(x):
        mode = poptile.OverlapMode.OverlapDeviceIterationLoop
        return poptile.set_overlap_for_output(poptile.set_overlap_for_input(x, mode) + 1, mode)

    options = Options().deviceIterations(2)
    options.TensorLocations.numIOTiles(32)
    model = on_device(forward, options)
    assert_close(model(X), X + 1)
    assert model.getPerfCounters()["input"][0][1] < model.getPerfCounters()["output"][0][0]


@uses("Options.enableSyntheticData")
def synthetic_data():
    model = on_device(torch.neg, Options().enableSyntheticData(True))
    assert_close(model(X), model(-X))


@uses("Options.inputReplicaGrouping CommGroupType")
def shared_inputs():
    options = Options().replicationFactor(2)
    options.inputReplicaGrouping(2, poptile.CommGroupType.Consecutive)
    assert_close(on_device(torch.neg, options)(X), -X.repeat(2, 1))


@uses("PoplarExecutor.per_replica_params VariableRetrievalMode")
def grouped_parameters():
    module = module_of(lambda x: x * module.scale)
    module.scale = torch.nn.Parameter(torch.tensor([2.0, 3.0]))
    model = poptile.inferenceModel(module, Options().replicationFactor(2))
    mode = poptile.VariableRetrievalMode.OnePerGroup
    model.per_replica_params["scale"] = poptile.CommGroupType.NoGrouping, 0, mode
    assert_close(model(X), torch.cat([X[:2] * 2, X[2:] * 3]))


@uses("Phase SerialPhasedExecution ParallelPhasedExecution")
def phases():
    first, second = (poptile.BlockFunction(name)(torch.neg) for name in "ab")
    for kind, chips in (poptile.SerialPhasedExecution, 1), (poptile.ParallelPhasedExecution, 2):
        options = Options().setExecutionStrategy(kind(poptile.Phase("a"), poptile.Phase("b")))
        model = on_device(lambda x: second(first(x).exp()), options)
        assert_close(model(X), -(-X).exp())
        assert model.report()["ipus"] == chips


@uses("custom_op registerOp")
def custom_op():
    poptile.registerOp("names::Scale", lambda x, by: x * by)
    matches_the_cpu(lambda x: poptile.custom_op([x], "Scale", "names", 1, [x], {"by": 3})[0], X * 3)


@uses("PoplarExecutor.review Options.enableProfiling testing.assertSnapshot")
def review(tmp_path):
    model = on_device(lambda x: x + 1, Options().enableProfiling(tmp_path))
    model.compile(X)
    assert model.review().report()["cycles"] == model.report()["cycles"]
    assert {path.name for path in tmp_path.iterdir()} == {"report.html", "trace.json"}
    poptile.testing.assertSnapshot(model, tmp_path, stages=["ir"])
    assert (tmp_path / "ir.txt").read_text() == model.stage("ir")


@uses("Options.skipPass")
def skip_pass():
    model = on_device(lambda x: x.sin() + x.sin(), Options().skipPass("merge_common"))
    assert_close(model(X), 2 * X.sin())
    assert model.review().afterPass("remove_dead_code").count("Sin(") == 2


@uses("sweep")
def sweep():
    rows = poptile.sweep(torch.nn.Tanh(), X, batch_sizes=[1, 3]).rows
    assert [(row["batch_size"], row["fits"]) for row in rows] == [(1, True), (3, True)]


@uses("targetToml")
def target_toml():
    assert "tiles = 1216" in poptile.targetToml("mk1").splitlines()


@uses("POPTORCH_CACHE_DIR Options.enableExecutableCaching")
def cache(monkeypatch, tmp_path):
    first = on_device(torch.tanh, Options().enableExecutableCaching(tmp_path))
    monkeypatch.setenv("POPTORCH_CACHE_DIR", str(tmp_path))
    for model, is_cached in (first, False), (on_device(torch.tanh), True):
        assert_close(model(X), X.tanh())
        assert model.report()["cached"] == is_cached


@uses("load")
@uses("compileAndExport loadExecutable save", "PoplarExecutor.")
def saved(tmp_path):
    poptile.inferenceModel(RunningTotal()).compileAndExport(tmp_path / "first", X)
    model, expected = poptile.inferenceModel(RunningTotal()), RunningTotal()
    model.loadExecutable(tmp_path / "first")
    assert_close(model(X), expected(X))
    model.save(tmp_path / "second")
    assert_close(poptile.load(tmp_path / "second")(X), expected(X))


USES["Options._Popart.set"] = lambda: Options()._Popart.set("autoRecomputation", 3)
