"""How trained weights, the optimizer's state and the generator's reach those who look."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import poptile
import pytest
import torch
from poptile import Options, optim
from poptile._backend import backend
from small_models import on_device
from torch import nn
from torch.testing import assert_close
from trained_models import Regression, Twins, adam, batch, sgd, step_on_cpu

X = torch.linspace(-1, 1, 8).view(2, 4)


def saved(value, **settings):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **settings)


def given_as_data(weight):
    other = torch.zeros_like(weight)
    other.data = weight
    return other


LOOKS = {
    "call": lambda layer: layer(X),
    "data": lambda layer: layer.weight.data,
    "list": lambda layer: torch.cat(tensors=[layer.weight, layer.weight]),
    "index": lambda layer: layer.weight[0] + 1,
    "text": lambda layer: [ord(letter) for letter in repr(layer.bias)],
    "numpy": lambda layer: layer.weight.numpy(force=True),
    "deepcopy": lambda layer: copy.deepcopy(layer).weight,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)).weight,
    "save": lambda layer: saved(layer.state_dict()),
    "save parameter": lambda layer: saved(layer.weight),
    "double": lambda layer: layer.double().weight,
    "export": lambda layer: torch.export.export(layer, (X,)).module()(X),
    "compile": lambda layer: torch.compile(layer, backend=backend)(X),
    "tensor": lambda layer: torch.tensor(layer.weight),
    "as_tensor": lambda layer: torch.as_tensor(layer.weight, dtype=torch.float64),
    "set data": lambda layer: given_as_data(layer.weight),
    "vmap": lambda layer: torch.vmap(torch.sum)(layer.weight),
    "closure": lambda layer: on_device(lambda x: layer(x))(X),
}
if hasattr(torch.jit, "trace"):
    LOOKS["trace"] = lambda layer: torch.jit.trace(layer, X)(X)
    LOOKS["script"] = lambda layer: torch.jit.script(layer)(X)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS)
def test_a_look_sees_trained_values(look):
    twins = Twins()
    twins.step()
    assert_close(look(twins.module.body), look(twins.expected.body))


ALIASES = {
    "state dict": lambda layer: layer.state_dict()["weight"],
    "data": lambda layer: layer.weight.data,
    "view": lambda layer: layer.weight.detach()[1:, 0],
    "array": lambda layer: layer.weight.detach().numpy(),
    "parameter": lambda layer: nn.Parameter(layer.weight),
}


@pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)
def test_an_alias_from_before_the_step_sees_it(alias):
    twins = Twins()
    ours, theirs = alias(twins.module.body), alias(twins.expected.body)
    for _ in range(2):
        twins.step()
        assert_close(ours, theirs)


def test_an_alias_of_the_optimizers_state_sees_later_steps():
    twins = Twins(adam)
    twins.step()
    ours, theirs = twins.optimizer.state_dict()["state"], twins.reference.state_dict()["state"]
    twins.step()
    assert_close(ours, theirs)


def test_autograd_notices_that_a_step_has_changed_what_it_saved():
    twins = Twins()
    loss = twins.module(*batch())
    twins.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "layout", [lambda w: w.t().contiguous().t(), lambda w: w.repeat(1, 2)[:, ::2]]
)
def test_a_parameter_that_is_not_contiguous(layout):
    module = Regression()
    module.body.weight.data = layout(module.body.weight.data)
    twins = Twins(adam, module=module)
    twins.check(2)
    for each in twins.module, twins.expected:
        each.body.weight.data[-1, -1] = 3
    twins.check(1)


def test_weights_outlive_their_executor_and_then_die():
    twins = Twins()
    twins.step()
    module, expected = twins.module, twins.expected
    del twins
    gc.collect()
    assert_close(module.head.weight, expected.head.weight)
    unread = weakref.ref(module.body.weight)
    del module
    gc.collect()
    assert unread() is None


@pytest.mark.parametrize("options", [Options(), Options().recompilePerShape()])
def test_inference_models_that_were_compiled_earlier_follow(options):
    twins, data = Twins(module=Regression(nn.BatchNorm1d(6))), batch()
    whole = poptile.inferenceModel(twins.module.eval(), options)
    part = poptile.inferenceModel(twins.module.body, options)
    whole.compile(*data)
    part.compile(X)
    twins.module.train()
    first = copy.deepcopy(twins.expected.state_dict())

    def check():
        assert_close(whole(*data), copy.deepcopy(twins.expected).eval()(*data))
        assert_close(part(X), twins.expected.body(X))

    for _ in range(2):
        twins.step()
        check()
    for model in twins.model, twins.expected:
        model.load_state_dict(first)
    check()
    twins.check(1)


def test_two_training_models_share_a_module_and_an_optimizer():
    twins = Twins(adam)
    models = twins.model, poptile.trainingModel(twins.module, optimizer=twins.optimizer)
    for twins.model in models * 2:
        twins.step()
    twins.check()
    twins.check_state()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.output = nn.Embedding(16, 8), nn.Linear(8, 16)
        self.output.weight = self.embedding.weight

    def forward(self, tokens, labels):
        return nn.functional.cross_entropy(self.output(self.embedding(tokens)), labels)


def test_tied_weights_stay_tied():
    twins, data = Twins(module=Tied()), tuple(torch.randint(16, (2, 6)))
    twins.step(data)
    twins.model.detachFromDevice()
    assert_close(poptile.inferenceModel(twins.module)(*data), twins.expected(*data))
    twins.model.attachToDevice()
    twins.step(data)
    twins.check()
    assert twins.module.output.weight is twins.module.embedding.weight


def test_a_tie_through_data_is_refused():
    module = Tied()
    module.output.weight = nn.Parameter(module.embedding.weight.data)
    with pytest.raises(poptile.Error, match="share memory"):
        poptile.trainingModel(module)(*torch.randint(16, (2, 6)))


@pytest.mark.parametrize("optimizer", [sgd, adam])
def test_training_moves_between_the_cpu_and_the_device(optimizer):
    twins = Twins(optimizer)
    for _ in range(2):
        data = batch()
        step_on_cpu(twins.module, twins.optimizer, data)
        step_on_cpu(twins.expected, twins.reference, data)
        twins.step()
        twins.model.destroy()
    twins.check()
    twins.check_state()


@pytest.mark.parametrize("steps", [0, 2])
def test_loading_an_optimizers_state_uploads_it_with_its_rate(steps):
    twins = Twins()
    twins.check(steps)
    state = saved(twins.reference.state_dict())
    state["param_groups"][0]["lr"] = 0.02
    twins.step()
    for optimizer in twins.optimizer, twins.reference:
        optimizer.load_state_dict(copy.deepcopy(state))
    twins.check(2)
    twins.check_state()


def test_a_call_that_fails_is_no_step():
    twins, data = Twins(module=Tied()), tuple(torch.randint(16, (2, 6)))
    with pytest.raises(poptile.Error, match="range"):
        twins.model(data[0] + 16, data[1])
    twins.model.detachFromDevice()
    twins.step(data)
    twins.check()


def test_a_fault_loses_only_the_call_that_it_ends():
    twins = Twins()
    twins.check(2)
    poptile.testing.injectFault(twins.model, "parity", step=1, tile=0)
    for _ in range(2):
        with pytest.raises(poptile.RecoverableError):
            twins.model(*batch())
    twins.check()
    twins.model.detachFromDevice()
    twins.check(1)
    twins.check_state()


def test_the_generator_outlives_chips_and_programs():
    def noisy(options):
        return on_device(lambda x: x + torch.rand_like(x), options.recompilePerShape())

    steady, moved = noisy(Options().randomSeed(-5)), noisy(Options().randomSeed(2**64 - 5))
    actions = moved.detachFromDevice, moved.copyWeightsToDevice, moved.destroy
    for action in *actions, lambda: moved.load_state_dict({}), moved.isCompiled:
        assert steady(X).equal(moved(X))
        action()
    moved(X[:1])
    assert moved.rng_state == [-5, 6]
    state, first = moved.rng_state, moved(X)
    assert not first.equal(moved(X))
    moved.rng_state = state
    assert first.equal(moved(X))
    with pytest.raises(poptile.Error, match="a seed and a count"):
        moved.rng_state = [1]


def test_without_a_seed_only_a_program_that_draws_takes_one_from_pytorch():
    def drawn(seed):
        torch.manual_seed(seed)
        return on_device(torch.nn.functional.dropout)(torch.ones(64))

    assert drawn(1).equal(drawn(1)) and not drawn(1).equal(drawn(2))
    before, model = torch.get_rng_state(), on_device(lambda x: x + 1)
    model(X)
    assert model.rng_state == [0, 0] and torch.get_rng_state().equal(before)


RUNS = {
    "adam": (adam, torch.float32),
    "half": (lambda module: optim.AdamW(module.parameters(), loss_scaling=64), torch.float16),
    "scaled": (
        lambda module: optim.SGD(module.parameters(), 0.1, 0.9, 0.2, velocity_scaling=3),
        torch.float32,
    ),
}


def resumed(name, steps, checkpoint=None):
    """The checkpoint after these steps."""
    torch.manual_seed(steps.start)
    make, dtype = RUNS[name]
    module = Regression(nn.Sequential(nn.BatchNorm1d(6), nn.Dropout())).to(dtype)
    optimizer = make(module)
    model = poptile.trainingModel(module, optimizer=optimizer)
    if checkpoint:
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        model.rng_state = checkpoint["rng"]
    for step in steps:
        model(*(x.to(dtype) for x in (X.cos() * step, X[:, :2])))
    return {
        "model": module.state_dict(),
        "optimizer": optimizer.state_dict(),
        "rng": model.rng_state,
    }


def resume_in(path):
    torch.save({n: resumed(n, range(3, 5), saved) for n, saved in torch.load(path).items()}, path)


def test_a_checkpoint_resumes_exactly_in_a_new_process(tmp_path):
    torch.save({name: resumed(name, range(1, 3)) for name in RUNS}, path := tmp_path / "saved.pt")
    folders = [str(Path(__file__).parent), str(Path(poptile.__file__).parents[1])]
    code = f"import sys; sys.path += {folders}; import {__name__} as t; t.resume_in(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, path], check=True)
    for name, found in torch.load(path).items():
        assert_close(found, resumed(name, range(1, 5)), rtol=0, atol=0)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Embedding(5003, 384)

    def forward(self, ids):
        return poptile.identity_loss(self.rows(ids), reduction="sum")


def test_a_tall_table_in_narrow_columns_is_read_back_whole():
    model, ids = Table(), torch.arange(0, 5003, 11)
    expected = model.rows.weight.detach().clone()
    expected[ids] -= 0.5
    poptile.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.5))(ids)
    assert torch.equal(model.rows.weight, expected)
