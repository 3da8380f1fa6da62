"""compileAndExport, save, loadExecutable and load; and the cache."""

import copy
import dataclasses
import gc
import pickle
from collections import OrderedDict, namedtuple
from pathlib import Path

import numpy as np
import poptile
import pytest
import torch
from poptile import Options
from poptile._saved import reading
from small_models import RunningTotal, conv_and_norm, module_of
from torch import nn
from torch.testing import assert_close

ROOT = Path(__file__).parents[2]
X = torch.linspace(-1, 1, 50).reshape(1, 2, 5, 5)
Pair = namedtuple("Pair", "low high")


@dataclasses.dataclass
class Scores:
    best: torch.Tensor
    label: str


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 5), nn.Linear(5, 5)
        self.second.weight = self.first.weight
        self.unused = nn.Parameter(torch.ones(1))
        self.offset = torch.randn(25).reshape(5, 5)

    def forward(self, batch, scale=1, *, flip=False):
        y = self.second(self.first(batch["x"])) * scale + self.offset
        return [Pair(y.amin(), y.amax()), OrderedDict(y=y), Scores(-y if flip else y, "text"), None]


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout(0.3))
        self.layers[0].bias.requires_grad = False

    def forward(self, x):
        return nn.functional.mse_loss(self.layers(x), x)


class Booby(nn.Identity):
    def __init__(self, mark):
        super().__init__()
        self.mark = mark

    def __setstate__(self, state):
        super().__setstate__(state)
        Path(self.mark).touch()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "un modèle.ptile"


def forbid_compiles(monkeypatch):
    monkeypatch.setattr("poptile._programs.compiled", lambda *_: pytest.fail("it compiles"))


def test_an_offline_compile_runs_once_loaded(path, monkeypatch):
    module, options = conv_and_norm(), Options().useOfflineIpuTarget(1).deviceIterations(2)
    x = torch.cat([X, -X])
    poptile.inferenceModel(module, options).compileAndExport(path, x)
    forbid_compiles(monkeypatch)
    loaded = poptile.load(path, lambda options: options.strictMode())
    assert loaded.isCompiled() and loaded.report()["target"] == "mk1"
    assert loaded.options.device_iterations == 2 and loaded.options.strict_mode
    assert_close(loaded(x), module(x))
    assert_close(loaded.state_dict(), module.state_dict())

    other = conv_and_norm()
    loaded.load_state_dict(other.state_dict())
    assert_close(loaded(x), other(x))
    with pytest.raises(poptile.Error, match="compiled for other arguments"):
        loaded(X)
    with pytest.raises(poptile.Error, match="iterations is 3, and was 2"):
        poptile.load(path, lambda options: options.deviceIterations(3))


def test_a_stand_in_has_the_signature_and_the_structure(path):
    module = Structured()
    poptile.inferenceModel(module).compileAndExport(path, {"x": X}, 2, flip=True)
    # A stand-in can be saved in turn.
    poptile.load(path).save(path)
    loaded, expected = poptile.load(path), module({"x": -X}, 2, flip=True)
    pair, mapping, scores, nothing = loaded(flip=True, scale=2, batch={"x": -X})
    assert_close(
        (pair.low, pair[1], mapping.y, scores.best),
        (*expected[0], expected[1]["y"], expected[2].best),
    )
    assert (scores.label, nothing) == ("text", None)
    assert loaded.model.second.weight is loaded.model.first.weight
    Structured().load_state_dict(loaded.state_dict())
    for arguments in ({"x": X}, 3), ({"y": X}, 2), ([X], 2):
        with pytest.raises(poptile.Error, match="compiled for other arguments"):
            loaded(*arguments, flip=True)


def test_no_code_runs_unless_the_file_is_trusted(path, tmp_path, monkeypatch):
    mark = tmp_path / "mark"
    poptile.inferenceModel(nn.Sequential(Booby(str(mark)), nn.Tanh())).compileAndExport(path, X)
    with monkeypatch.context() as patch:
        patch.setattr(pickle, "Unpickler", None)
        assert_close(poptile.load(path)(X), X.tanh())
    assert not mark.exists()
    assert isinstance(poptile.load(path, trusted=True).model[0], Booby) and mark.exists()


def test_a_trusted_file_gives_the_module_and_its_own_classes(path, monkeypatch):
    module = Structured()
    poptile.inferenceModel(module).compileAndExport(path, {"x": X})
    forbid_compiles(monkeypatch)
    loaded = poptile.load(path, trusted=True)
    scores = loaded({"x": X})[2]
    assert isinstance(scores, Scores) and loaded.model.second.weight is loaded.model.first.weight
    assert_close(scores.best, module({"x": X})[2].best)


def test_a_module_that_cannot_be_pickled_is_saved_without_its_code(path, warnings_logged):
    poptile.inferenceModel(module_of(lambda x: x + 1)).compileAndExport(path, X)
    assert "cannot be pickled" in warnings_logged()[0]
    assert_close(poptile.load(path)(X), X + 1)
    with pytest.raises(poptile.Error, match="holds no module"):
        poptile.load(path, trusted=True)


def test_load_executable_runs_the_modules_own_weights(path, monkeypatch):
    poptile.inferenceModel(conv_and_norm()).compileAndExport(path, X, export_model=False)
    forbid_compiles(monkeypatch)
    module = conv_and_norm()
    model = poptile.inferenceModel(module)
    model.loadExecutable(path)
    assert model.isCompiled() and model.isAttachedToDevice()
    for x in X, -X:
        assert_close(model(x), module(x))


def test_load_executable_refuses_another_model(path, monkeypatch, warnings_logged):
    poptile.inferenceModel(nn.Sequential(nn.Linear(5, 2), nn.Tanh())).compileAndExport(path, X)

    def loaded(*layers, options=None):
        model = poptile.inferenceModel(nn.Sequential(*layers), options)
        model.loadExecutable(path)
        return model

    with pytest.raises(poptile.Error, match=r"is torch.float32 \[3, 5\], but was compiled"):
        loaded(nn.Linear(5, 3), nn.Tanh())
    with pytest.raises(poptile.Error, match="the target differs"):
        loaded(nn.Linear(5, 2), nn.Tanh(), options=Options().target("mk1"))
    other = loaded(nn.Linear(5, 2), nn.ReLU())
    with pytest.raises(poptile.Error, match="computes something other"):
        other(X)
    # Another release may capture the same model as another graph.
    monkeypatch.setattr(reading, "this_capturer", lambda: "later")
    assert_close(other(X), other.model(X))
    assert "so it is compiled" in warnings_logged()[0]


def test_a_host_function_needs_the_module(path):
    def forward(x):
        return poptile.CPU(torch.sin, "sine")(x) + 1

    poptile.inferenceModel(module_of(forward)).compileAndExport(path, X, export_model=False)
    with pytest.raises(poptile.Error, match="calls Python on the host"):
        poptile.load(path)
    model = poptile.inferenceModel(module_of(forward))
    model.loadExecutable(path)
    assert_close(model(X), X.sin() + 1)


def test_a_buffer_is_saved_as_the_device_has_it(path):
    model, twin = poptile.inferenceModel(RunningTotal()), RunningTotal()
    assert_close(model(X + 1), twin(X + 1))
    model.save(path)
    assert_close(poptile.load(path)(X), twin(X))


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.AdamW(parameters, 0.1),
        lambda parameters: poptile.optim.SGD(parameters, 0.1, 0.9, velocity_scaling=4.0),
        lambda parameters: poptile.optim.LAMB(parameters, 0.1, max_grad_norm=0.5),
    ],
)
def test_training_goes_on_bit_for_bit(path, make, trusted):
    module, x = Noisy(), X.reshape(10, 5)
    optimizer = make(module.parameters())
    model = poptile.trainingModel(module, Options().randomSeed(3), optimizer)
    model(x)
    optimizer.param_groups[0]["lr"] = 0.03
    model.setOptimizer(optimizer)
    model(x)
    model.save(path)
    loaded = poptile.load(path, trusted=trusted)
    assert [loaded(x).item() for _ in range(3)] == [model(x).item() for _ in range(3)]
    assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_load_executable_starts_from_the_callers_optimizer(path):
    def training(module):
        return poptile.trainingModel(module, optimizer=torch.optim.Adam(module.parameters(), 0.1))

    x, module = X.reshape(10, 5), Noisy().eval()
    trained, twin = training(Noisy().eval()), copy.deepcopy(module)
    trained(x)
    trained.save(path)
    model, optimizer = training(module), torch.optim.Adam(twin.parameters(), 0.1)
    model.loadExecutable(path)
    for _ in range(2):
        optimizer.zero_grad()
        twin(x).backward()
        optimizer.step()
        model(x)
    assert_close(module.state_dict(), twin.state_dict())
    with pytest.raises(poptile.Error, match="another optimizer"):
        poptile.trainingModel(module).loadExecutable(path)
    with pytest.raises(poptile.Error, match="compiled for training"):
        poptile.inferenceModel(module).loadExecutable(path)


def test_files_of_format_1_give_pytorchs_results():
    def arrays(name):
        found = np.load(ROOT / f"crates/poptile/tests/stored/{name}.npz")
        *inputs, expected = (torch.from_numpy(found[key]) for key in found)
        return poptile.load(ROOT / f"crates/poptile/tests/stored/{name}.ptile"), inputs, expected

    model, inputs, expected = arrays("format-1-inference")
    assert_close(model(*inputs), {"all": expected})
    model, inputs, expected = arrays("format-1-training")
    model(*inputs)
    assert_close(model(*inputs), expected)

    models = ROOT / "examples/models"
    x, y = (torch.from_numpy(np.load(models / f"mlp.{x}.npy")) for x in ("input", "expected"))
    assert_close(poptile.load(models / "mlp.ptile")(x=x), y)


def test_a_bad_file_is_an_error(path):
    with pytest.raises(poptile.Error, match="No such file"):
        poptile.load(path)
    path.write_bytes((ROOT / "examples/models/mlp.ptile").read_bytes()[:-9])
    with pytest.raises(poptile.Error, match="truncated"):
        poptile.load(path)
    with pytest.raises(poptile.Error, match="needs a compiled model"):
        poptile.inferenceModel(nn.Tanh()).save(path)


def test_the_cache_serves_no_stale_weight_or_constant(tmp_path):
    for is_again in False, True:
        for module, x in (conv_and_norm(), X), (Structured(), {"x": X}):
            model = poptile.inferenceModel(module, Options().enableExecutableCaching(tmp_path))
            assert_close(model(x)[0], module(x)[0])
            assert model.report()["cached"] == is_again
    for constant in 1.0, 2.0:
        module = module_of(lambda x, constant=torch.tensor(constant): x * constant)  # noqa: B008
        model = poptile.inferenceModel(module, Options().enableExecutableCaching(tmp_path))
        assert_close(model(X), X * constant)


def test_rounds_of_compile_and_destroy_leave_no_object_behind():
    model = poptile.inferenceModel(nn.Linear(5, 2))

    def objects_after(rounds):
        for _ in range(rounds):
            model(X)
            model.destroy()
        gc.collect()
        return len(gc.get_objects())

    settled = objects_after(20)
    assert objects_after(100) - settled < 100


def freeze(model, module, optimizer):
    module.layers[1].requires_grad_(False)
    model.setOptimizer(optimizer)


CHANGES = {
    "freeze": freeze,
    "momentum": lambda model, module, optimizer: optimizer.param_groups[0].update(momentum=0.5),
    "rate": lambda model, module, optimizer: optimizer.param_groups[0].update(lr=0.5),
    "algorithm": lambda model, module, _: model.setOptimizer(torch.optim.Adam(module.parameters())),
    "layer": lambda model, module, _: module.layers.__setitem__(0, nn.Linear(5, 5, bias=False)),
    "a layer's mode": lambda model, module, _: module.layers[1].eval(),
    "the whole's mode": lambda model, module, _: module.eval(),
}


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_save_after_a_change_loads_and_goes_on(path, change, trusted):
    module, x = Noisy(), X.reshape(10, 5)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    model = poptile.trainingModel(module, Options().randomSeed(3), optimizer)
    model(x)
    change(model, module, optimizer)
    model.save(path)
    loaded = poptile.load(path, trusted=trusted)
    assert [loaded(x).item() for _ in range(2)] == [model(x).item() for _ in range(2)]
    assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_a_loaded_model_that_would_need_a_compile_leaves_its_file_alone(path):
    poptile.trainingModel(Noisy()).compileAndExport(path, x := X.reshape(10, 5))
    loaded, saved = poptile.load(path), path.read_bytes()
    loaded.get_parameter("layers.0.weight").requires_grad_(False)
    with pytest.raises(poptile.Error, match="has changed since the program was loaded"):
        loaded.save(path)
    with pytest.raises(poptile.Error, match="has no code"):
        loaded(x)
    assert path.read_bytes() == saved


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def test_python_state_needs_the_module(path):
    model = poptile.inferenceModel(Counting())
    model(X)
    model.save(path)
    with pytest.raises(poptile.Error, match="changes `calls` in each call"):
        poptile.load(path)
    loaded = poptile.load(path, trusted=True)
    assert_close([loaded(X), loaded(X)], [X * 2, X * 3])


class Adding(nn.Module):
    def __init__(self, is_in_place):
        super().__init__()
        self.is_in_place = is_in_place
        self.register_buffer("total", torch.zeros(1))

    def forward(self, x):
        self.total = self.total.add_(x) if self.is_in_place else self.total + x
        return self.total.clone()


@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.parametrize("between", ["nothing", "detach", "destroy", "load", "trusted load"])
def test_each_replica_keeps_its_own_buffers(path, between, is_in_place):
    options, x = Options().replicationFactor(2).broadcastBuffers(False), torch.tensor([1.0, 10.0])
    model = poptile.inferenceModel(Adding(is_in_place), options)
    model(x)
    if "load" in between:
        model.save(path)
        model = poptile.load(path, trusted="trusted" in between)
    elif between != "nothing":
        model.detachFromDevice() if between == "detach" else model.destroy()
    assert model(x).tolist() == [2, 20]
    model.total.fill_(5)
    assert model(x).tolist() == [6, 15]
