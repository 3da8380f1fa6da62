import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import poptile
import pytest
import torch
from poptile import ConnectionType, Options, OutputMode
from small_models import RunningTotal, conv_and_norm, on_device
from torch import nn
from torch.testing import assert_close


def test_outputs_are_fresh_and_have_no_gradients():
    module, x = nn.Linear(3, 2), torch.randn(4, 3, requires_grad=True)
    model = poptile.inferenceModel(module)
    first, second = model(x), model(-x)
    assert not first.requires_grad
    assert_close((first, second), (module(x), module(-x)))


def test_an_executor_keeps_no_argument_alive():
    model, x = on_device(lambda x: x + 1), torch.ones(2)
    model(x)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("mode", "join"),
    [
        (OutputMode.Default, lambda parts: torch.cat([torch.atleast_1d(p) for p in parts])),
        (OutputMode.All, lambda parts: torch.cat([torch.atleast_1d(p) for p in parts])),
        (OutputMode.EveryN, lambda parts: torch.cat([torch.atleast_1d(p) for p in parts[1::2]])),
        (OutputMode.Final, lambda parts: parts[-1]),
        (OutputMode.Sum, sum),
    ],
)
def test_device_iterations(mode, join):
    def forward(x):
        return x.softmax(0), x.sum()

    model = on_device(forward, Options().deviceIterations(4).outputMode(mode, 2))
    x = torch.randn(8, 3)
    expected = zip(*map(forward, x.chunk(4)), strict=True)
    assert_close(model(x), tuple(map(join, expected)))
    assert "repeat" in model.stage("tiles").lower()


@pytest.mark.parametrize("x", [torch.ones(5, 2), torch.ones(())])
def test_an_input_must_divide_over_the_iterations(x):
    with pytest.raises(poptile.Error, match=r"`x` has the shape .* multiple of 2"):
        on_device(lambda x: x + 1, Options().deviceIterations(2))(x)


def test_the_copy_calls_go_on_working():
    module, x = conv_and_norm(), torch.randn(1, 2, 5, 5)
    model = poptile.inferenceModel(module, Options().updatableNamedBuffers(["1.running_mean"]))
    model(x)
    for copy_call in model.copyWeightsToDevice, model.copyNamedBuffersToDevice:
        module[1].running_mean.add_(1)
        copy_call()
        model.copyWeightsToHost()
        assert_close(model(x), module(x))
    other = conv_and_norm()
    model.load_state_dict(other.state_dict())
    assert_close(model(x), other(x))


def test_changed_buffers_reach_the_module_and_outlive_the_chip():
    module, expected, x = RunningTotal(), RunningTotal(), torch.randn(3)
    model = poptile.inferenceModel(module)
    for between in (
        lambda: None,
        model.detachFromDevice,
        lambda: (model.detachFromDevice(), model.attachToDevice()),
        lambda: model.load_state_dict({"scale": expected.scale}, strict=False),
        model.destroy,
        lambda: (module.total.zero_(), expected.total.zero_()),
        lambda: None,
    ):
        assert_close(model(x), expected(x))
        assert_close(module.total, expected.total)
        between()


def test_programs_for_several_shapes_share_buffers_and_edits():
    module, expected = RunningTotal(), RunningTotal()
    model = poptile.inferenceModel(module, Options().recompilePerShape(True))
    compiles = []
    with poptile.registerPostCompileHook(lambda: compiles.append(1)):
        for size in 2, 3, 2, 2, 4, 3:
            x = torch.randn(size)
            assert_close(model(x), expected(x))
            for each in module, expected:
                each.scale.data.add_(1)
    assert len(compiles) == 3


def test_the_life_of_an_executor():
    model, x = poptile.inferenceModel(RunningTotal()), torch.ones(2)
    for method in model.attachToDevice, model.report, model.copyWeightsToDevice:
        with pytest.raises(poptile.Error, match="needs a compiled model"):
            method()
    model.compile(x)
    assert model.isCompiled() and model.isAttachedToDevice()
    with pytest.raises(poptile.Error, match="already attached"):
        model.attachToDevice()
    model.detachFromDevice()
    with pytest.raises(poptile.Error, match="not attached"):
        model.detachFromDevice()
    assert_close(model(x), RunningTotal()(x))
    assert model.isAttachedToDevice()
    model.destroy()
    assert not model.isCompiled() and not model.isAttachedToDevice()
    model.total.zero_()
    assert_close(model(torch.ones(3)), RunningTotal()(torch.ones(3)))


def test_on_demand_attaches_at_the_first_call():
    model = on_device(lambda x: x + 1, Options().connectionType(ConnectionType.OnDemand))
    model.compile(torch.ones(2))
    assert not model.isAttachedToDevice()
    assert_close(model(torch.ones(2)), torch.full((2,), 2.0))


@pytest.mark.parametrize(
    ("options", "chip"),
    [
        (Options().connectionType(ConnectionType.Never), "mk2"),
        (Options().useOfflineIpuTarget(1), "mk1"),
        (Options().useOfflineIpuTarget(21), "c600"),
    ],
)
def test_compiling_with_no_device(options, chip):
    model, x = poptile.inferenceModel(nn.Linear(3, 2), options), torch.ones(1, 3)
    model.compile(x)
    assert not model.isAttachedToDevice()
    assert "linear" in model.stage("aten")
    assert model.report()["target"] == chip and model.cycleCount() > 0
    for method in model.attachToDevice, lambda: model(x):
        with pytest.raises(poptile.Error, match="has no device"):
            method()


@pytest.mark.parametrize(
    ("environment", "chip", "is_small"),
    [
        ({}, "mk2", False),
        ({"SMALL_IPU_MODEL": "1"}, "small mk2", True),
        ({"SMALL_IPU_MODEL": "1", "IPU_MODEL": "1"}, "mk2", False),
        ({"IPU_MODEL_VERSION": "ipu1"}, "mk1", False),
    ],
)
def test_the_environment_is_read_at_compile_time(monkeypatch, environment, chip, is_small):
    model, x = on_device(lambda x: x + 1, Options().finestSplit()), torch.randn(64)
    for name, value in environment.items():
        monkeypatch.setenv(f"POPTORCH_{name}", value)
    assert_close(model(x), x + 1)
    assert (model.report()["target"], model.report()["tiles_used"] <= 4) == (chip, is_small)


@pytest.mark.parametrize("name", ["POPTORCH_IPU_MODEL_VERSION", "POPTORCH_SMALL_IPU_MODEL"])
def test_a_wrong_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "yes")
    with pytest.raises(poptile.Error, match=f"{name} must be"):
        on_device(lambda x: x + 1)(torch.ones(1))


def test_a_target_file_in_strict_mode(tmp_path):
    path = tmp_path / "chip.toml"
    path.write_text('name = "tiny"\ntiles = 3\n')
    module, x = conv_and_norm(), torch.randn(1, 2, 5, 5)
    model = poptile.inferenceModel(module, Options().target(path).finestSplit().strictMode())
    assert_close(model(x), module(x))
    assert (model.report()["target"], model.report()["tiles_used"]) == ("tiny", 3)

    path.write_text("tyles = 3\n")
    with pytest.raises(poptile.Error, match="tyles"):
        poptile.inferenceModel(module, Options().target(path))(x)


def test_hooks_surround_each_compile_until_removed():
    model, seen = on_device(lambda x: x + 1), []
    handles = [
        poptile.registerPreCompileHook(lambda: seen.append(("pre", model.isCompiled()))),
        poptile.registerPostCompileHook(lambda: seen.append(("post", model.isCompiled()))),
    ]
    model(torch.ones(1))
    model(torch.ones(1))
    for handle in handles:
        handle.remove()
    model.destroy()
    model(torch.ones(1))
    assert seen == [("pre", False), ("post", True)]


def test_attributes_come_from_the_module():
    class Model(nn.Linear):
        def describe(self):
            return "a layer"

    module = Model(2, 2)
    model = poptile.inferenceModel(poptile.inferenceModel(module))
    assert model.model is module and model.weight is module.weight
    assert model.describe() == "a layer" and list(model.state_dict()) == ["weight", "bias"]
    assert model.float() is model
    assert not hasattr(model, "missing")


def test_threads_share_one_compile_and_take_turns():
    model = poptile.inferenceModel(RunningTotal())
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model, torch.ones(20, 1)))
    expected = RunningTotal()
    assert sorted(r.item() for r in results) == [expected(torch.ones(1)).item() for _ in range(20)]


def test_wrong_uses_of_the_wrapper():
    accumulating = Options()
    accumulating.Training.gradientAccumulation(2)
    for arguments, message in [
        ((torch.relu,), "must be a torch.nn.Module"),
        ((nn.ReLU(), {}), "must be poptile.Options"),
        ((nn.ReLU(), accumulating), "gradientAccumulation is 2"),
        ((nn.ReLU(), Options().updatableNamedBuffers(["mean"])), "`mean`, which is no buffer"),
    ]:
        with pytest.raises(poptile.Error, match=message):
            poptile.inferenceModel(*arguments)
    inner = poptile.inferenceModel(nn.ReLU())
    with pytest.raises(poptile.Error, match="cannot be copied"):
        copy.deepcopy(inner)
    with pytest.raises(poptile.Error, match="within another's model"):
        on_device(lambda x: inner(x))(torch.ones(1))
