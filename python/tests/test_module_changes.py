"""Every call sees the module and its optimizer as they are then. PyTorch gives the right values."""

import contextvars
import copy
import dataclasses
import multiprocessing
import os
import threading
import types
from contextlib import contextmanager

import numpy as np
import poptile
import pytest
import torch
from capturing import Call
from poptile import Options
from small_models import conv_and_norm, on_device
from torch import nn
from torch.testing import assert_close
from trained_models import Regression, Twins, adam, batch, sgd, step_on_cpu

X = torch.linspace(-1, 1, 8).view(2, 4)
IMAGE = torch.linspace(-1, 1, 50).view(1, 2, 5, 5)


@contextmanager
def compiles(count):
    seen = []
    with poptile.registerPostCompileHook(lambda: seen.append(1)):
        yield
    assert len(seen) == count


def plain_sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1)


def both(twins):
    return (twins.module, twins.optimizer), (twins.expected, twins.reference)


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1)])
def test_a_scheduler_that_warms_up_from_zero(lr):
    twins = Twins(lambda module: torch.optim.SGD(module.parameters(), lr=copy.deepcopy(lr)))
    schedulers = [torch.optim.lr_scheduler.LambdaLR(o, lambda n: n / 3) for _, o in both(twins)]
    with compiles(1):
        for _ in range(4):
            twins.check(1)
            for scheduler in schedulers:
                scheduler.step()


def test_a_scheduler_that_also_moves_the_betas():
    twins = Twins(adam)
    make = torch.optim.lr_scheduler.OneCycleLR
    schedulers = [make(optimizer, 0.1, total_steps=8) for _, optimizer in both(twins)]
    for _ in range(4):
        twins.check(1)
        for scheduler in schedulers:
            scheduler.step()


def through_numpy(module):
    module[0].weight.detach().numpy()[0] = 1


EDITS = {
    "load_state_dict": lambda m: m.load_state_dict(conv_and_norm().state_dict()),
    "data": lambda m: m[0].weight.data.clamp_(-0.1, 0.1),
    "new data": lambda m: setattr(m[0].weight, "data", m[0].weight.data * 2),
    "numpy": through_numpy,
    "init": lambda m: nn.init.zeros_(m[0].bias),
    "new buffer": lambda m: setattr(m[1], "running_mean", torch.randn(3)),
    "new parameter": lambda m: setattr(m[0], "bias", nn.Parameter(torch.randn(3))),
    "assign": lambda m: m.load_state_dict(conv_and_norm().state_dict(), assign=True),
    "double and back": lambda m: (m.double().float(), m[1].running_var.add_(1)),
    "moved memory": lambda m: (m.share_memory(), m[1].running_var.add_(1)),
    "vector": lambda m: nn.utils.vector_to_parameters(torch.randn(63), m.parameters()),
    "layer of the same form": lambda m: m.__setitem__(0, nn.Conv2d(2, 3, 3)),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_new_values_need_no_call_and_no_compile(edit):
    module = conv_and_norm()
    models = poptile.inferenceModel(module), poptile.inferenceModel(module)
    before = [model(IMAGE) for model in models]
    edit(module)
    with compiles(0):
        assert_close([model(IMAGE) for model in models], [module(IMAGE)] * 2)
    assert not before[0].allclose(module(IMAGE))


def test_one_executors_load_reaches_another():
    module = conv_and_norm()
    first, second = poptile.inferenceModel(module), poptile.inferenceModel(module)
    first(IMAGE), second(IMAGE)
    first.load_state_dict((other := conv_and_norm()).state_dict())
    assert_close(second(IMAGE), other(IMAGE))


def test_an_edit_in_any_part_of_a_large_weight():
    module = nn.Linear(1024, 1024)
    model, x = poptile.inferenceModel(module), torch.ones(1, 1024)
    for row in 0, 255, 256, 1023:
        module.weight.data[row, row] += 1
        assert_close(model(x), module(x))


def test_without_comparing_only_counted_writes_are_seen():
    module = conv_and_norm()
    model = poptile.inferenceModel(module, Options().compareWeights(False))
    model(IMAGE)
    module.load_state_dict(conv_and_norm().state_dict())
    assert_close(before := model(IMAGE), module(IMAGE))
    module[0].weight.data.mul_(2)
    assert_close(model(IMAGE), before)
    model.copyWeightsToDevice()
    assert_close(model(IMAGE), module(IMAGE))


def swap_the_head(module, optimizer):
    torch.manual_seed(1)
    module.head = nn.Linear(6, 2)
    optimizer.add_param_group({"params": module.head.parameters(), "lr": 0.2})


BETWEEN_STEPS = {
    "clamp": lambda m, o: m.body.weight.data.clamp_(-0.1, 0.1),
    "freeze": lambda m, o: m.body.requires_grad_(False),
    "norm in eval": lambda m, o: m.middle.eval(),
    "norm's momentum": lambda m, o: setattr(m.middle, "momentum", 0.5),
    "double and back": lambda m, o: m.double().float(),
    "reset": lambda m, o: m.middle.reset_running_stats(),
    "new group": swap_the_head,
    "decay": lambda m, o: o.param_groups[0].update(weight_decay=0.5),
    "momentum": lambda m, o: o.param_groups[0].update(momentum=0.5),
    "cleared state": lambda m, o: o.state.clear(),
    "edited state": lambda m, o: [x.mul_(2) for s in o.state.values() for x in s.values()],
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("optimizer", [plain_sgd, sgd])
@pytest.mark.parametrize("change", BETWEEN_STEPS.values(), ids=BETWEEN_STEPS)
def test_a_change_between_steps(change, optimizer, is_compiled):
    twins = Twins(optimizer, module=Regression(nn.BatchNorm1d(6)))
    twins.check(int(is_compiled))
    for pair in both(twins):
        change(*pair)
    twins.check(2)
    twins.check_state()


@pytest.mark.parametrize("optimizer", [plain_sgd, sgd, adam])
def test_going_back_to_a_checkpoint(optimizer):
    twins = Twins(optimizer)
    for steps in 0, 2:
        twins.check(steps)
        saved = copy.deepcopy((twins.expected.state_dict(), twins.reference.state_dict()))
        twins.check(2)
        for module, own in both(twins):
            module.load_state_dict(saved[0])
            own.load_state_dict(copy.deepcopy(saved[1]))
        twins.check(1)


def new_head(module):
    torch.manual_seed(1)
    module.head = nn.Linear(6, 2)


def assign(module):
    module.load_state_dict(copy.deepcopy(module.state_dict()), assign=True)


@pytest.mark.parametrize("replace", [new_head, assign])
@pytest.mark.parametrize("is_default", [False, True])
def test_replaced_parameters_get_their_trained_values(replace, is_default):
    def make(module):
        return torch.optim.SGD(module.parameters(), lr=0.01)

    twins = Twins(make)
    if is_default:
        twins.model = poptile.trainingModel(twins.module)
    twins.check(1)
    replace(twins.module), replace(twins.expected)
    twins.reference = make(twins.expected)
    if not is_default:
        twins.model.setOptimizer(make(twins.module))
    twins.check(2)


def test_freezing_in_turns_compiles_each_form_once():
    twins = Twins(adam)
    with compiles(2):
        for step in range(6):
            for module, _ in both(twins):
                module.body.requires_grad_(step % 2 == 0)
            twins.check(1)
    twins.check_state()


def test_a_hook_that_comes_later_is_followed_or_refused():
    twins = Twins()
    twins.check(1)
    handles = [m.body.register_forward_hook(lambda m, x, y: y * 2) for m, _ in both(twins)]
    twins.check(1)
    for handle in handles:
        handle.remove()
    twins.check(1)
    with nn.modules.module.register_module_forward_hook(lambda m, x, y: y * 2):
        twins.check(1)
    twins.module.body.weight.register_hook(lambda gradient: gradient * 2)
    with pytest.raises(poptile.Error, match="hook on its gradient"):
        twins.step()


def test_a_tensor_that_only_the_optimizer_has_is_refused():
    outside = nn.Parameter(torch.ones(4))
    module = Call(lambda m, x: nn.functional.mse_loss(m.a(x) * outside, x), a=nn.Linear(4, 4))
    optimizer = torch.optim.SGD([*module.parameters(), outside], lr=0.1)
    with pytest.raises(poptile.Error, match="no parameter of the model"):
        poptile.trainingModel(module, optimizer=optimizer)(X)


def test_tying_and_untying():
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model = poptile.inferenceModel(module)
    for change in (
        lambda: None,
        lambda: setattr(module[1].weight, "data", module[0].weight.data),
        lambda: setattr(module[1].weight, "data", module[0].weight.data * 2),
        lambda: setattr(module[1], "weight", module[0].weight),
        lambda: setattr(module[0], "weight", nn.Parameter(torch.eye(4))),
    ):
        change()
        assert_close(model(X), module(X))


def test_a_model_that_changes_its_dtype_takes_arguments_of_the_new_one():
    module = nn.Linear(4, 4)
    model = poptile.inferenceModel(module)
    model(X)
    module.double()
    assert_close(model(X.double()), module(X.double()))


GLOBAL = 1.0


def helper(x):
    return x * GLOBAL * Constants.FACTOR


class Constants:
    FACTOR = 1.0


@dataclasses.dataclass
class Config:
    scale: float = 1.0
    epoch: int = 0

    @property
    def doubled(self):
        return 2 * self.scale


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Aliased:
    """Hugging Face's configurations rename attributes in this way."""

    def __init__(self):
        self.real = 1.0

    def __getattribute__(self, name):
        return super().__getattribute__({"alias": "real"}.get(name, name))


class Everything(nn.Module):
    of_class = 1.0

    def __init__(self):
        super().__init__()
        self.scale, self.list, self.dict = 1.0, [1.0], {"inner": {"scale": 1.0}}
        self.config, self.slotted, self.aliased = Config(), Slotted(), Aliased()
        self.namespace, self.array = types.SimpleNamespace(scale=1.0), np.ones(4, np.float32)
        self.tensor, self.number, self.activation = torch.ones(4), torch.tensor(1.0), torch.tanh
        self.layers = nn.ModuleList([nn.Softmax(0)])

    def forward(self, x):
        numbers = [self.scale, self.of_class, *self.list, self.dict["inner"]["scale"]]
        numbers += [self.config.doubled, self.slotted.scale, self.aliased.alias]
        numbers += [self.namespace.scale, getattr(self, "optional", 1.0), self.number.item()]
        for layer in self.layers:
            x = layer(x)
        return helper(self.activation(x)) * sum(numbers) * self.tensor * torch.tensor(self.array)


ATTRIBUTES = {
    "number": lambda m, patch: setattr(m, "scale", 3.0),
    "zero's sign": lambda m, patch: patch.setitem(globals(), "GLOBAL", -0.0),
    "class": lambda m, patch: patch.setattr(Everything, "of_class", 3.0),
    "hides the class's": lambda m, patch: setattr(m, "of_class", 3.0),
    "list": lambda m, patch: m.list.append(3.0),
    "dict": lambda m, patch: m.dict["inner"].update(scale=3.0),
    "object": lambda m, patch: setattr(m.config, "scale", 3.0),
    "slots": lambda m, patch: setattr(m.slotted, "scale", 3.0),
    "renamed": lambda m, patch: setattr(m.aliased, "real", 3.0),
    "namespace": lambda m, patch: setattr(m.namespace, "scale", 3.0),
    "new": lambda m, patch: setattr(m, "optional", 3.0),
    "array": lambda m, patch: m.array.fill(3.0),
    "tensor": lambda m, patch: m.tensor.mul_(3),
    "other tensor": lambda m, patch: setattr(m, "tensor", torch.randn(2, 1)),
    "item": lambda m, patch: m.number.mul_(3),
    "function": lambda m, patch: setattr(m, "activation", torch.sin),
    "child": lambda m, patch: m.layers.append(nn.Sigmoid()),
    "child's": lambda m, patch: setattr(m.layers[0], "dim", 1),
    "method": lambda m, patch: setattr(m, "forward", lambda x: x),
    "global": lambda m, patch: patch.setitem(globals(), "GLOBAL", 3.0),
    "helper's class": lambda m, patch: patch.setattr(Constants, "FACTOR", 3.0),
}


@pytest.mark.parametrize("change", ATTRIBUTES.values(), ids=ATTRIBUTES)
def test_what_forward_read_changes(change, monkeypatch):
    module = Everything()
    model = poptile.inferenceModel(module)
    assert_close(before := model(X), module(X))
    change(module, monkeypatch)
    assert_close(model(X), module(X))
    assert model(X).signbit().equal(module(X).signbit()) and not before.allclose(module(X))


def test_an_attribute_is_assigned_through_the_executor():
    model = poptile.inferenceModel(module := Everything())
    model(X)
    model.scale = 3.0
    assert module.scale == 3
    assert_close(model(X), module(X))


def test_state_that_no_module_holds_changes(monkeypatch):
    variable, local = contextvars.ContextVar("scale", default=1.0), threading.local()
    shared, stop = multiprocessing.Value("d", 1.0), threading.Event()

    def forward(self, x):
        weight, rate = self.layer.weight, self.optimizer.param_groups[0]["lr"]
        numbers = [variable.get(), getattr(local, "scale", 1), shared.value, stop.is_set(), rate]
        numbers += [float(os.environ.get("SCALE", 1)), getattr(weight, "scale", 1)]
        return x * sum(numbers) + (0 if weight.grad is None else weight.grad[0])

    module = Call(forward, layer=(layer := nn.Linear(4, 4)), optimizer=sgd(layer))
    model = poptile.inferenceModel(module)
    for change in (
        lambda: None,
        lambda: variable.set(2.0),
        lambda: setattr(local, "scale", 2),
        lambda: setattr(shared, "value", 2),
        stop.set,
        lambda: module.optimizer.param_groups[0].update(lr=2),
        lambda: monkeypatch.setenv("SCALE", "2"),
        lambda: setattr(layer.weight, "scale", 2),
        lambda: layer(X).square().sum().backward(),
        lambda: layer.weight.grad.mul_(2),
    ):
        change()
        assert_close(model(X), module(X))


def test_a_closures_variable_changes():
    model = on_device(lambda x: x * factor)
    for factor in 2.0, 3.0, torch.tensor(4.0), torch.tensor(5.0):
        assert_close(model(X), X * factor)


def test_what_forward_does_not_depend_on_causes_no_capture(monkeypatch):
    module = Everything()
    model = poptile.inferenceModel(module)
    model(X)
    monkeypatch.setattr("poptile._programs.captured", lambda *_: pytest.fail("it captures"))
    for step in range(3):
        module.unread, module.config.epoch, module.scale = step, step, float("1")
        module.tensor = torch.randn(4)
        assert_close(model(X), module(X))


def test_the_attribute_behind_repeated_compiles_is_named(warnings_logged):
    module = nn.Sequential(Everything())
    model = poptile.inferenceModel(module)
    for step in range(6):
        module[0].config.scale = float(step)
        assert_close(model(X), module(X))
    assert ["`0.config.scale` keeps changing" in line for line in warnings_logged()] == [True]


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_module_is_followed():
    module = nn.Sequential(torch.jit.script(nn.BatchNorm1d(4)))
    expected = nn.Sequential(nn.BatchNorm1d(4))
    model = poptile.inferenceModel(module.eval())
    for change in lambda m: m.eval(), lambda m: setattr(m[0], "running_mean", torch.ones(4)):
        change(module), change(expected)
        assert_close(model(X), expected(X))


class Moded(nn.Module):
    """Its loss is there only in training mode, and its layer adds 1 only then."""

    def __init__(self):
        super().__init__()
        self.layer, self.add = nn.Linear(4, 4), Call(lambda self, x: x + self.training)

    def forward(self, x):
        y = self.add(self.layer(x))
        return nn.functional.mse_loss(y, x) if self.training else y


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_inference_model_follows_eval(is_compiled):
    module = Moded()
    model = poptile.inferenceModel(module)
    if is_compiled:
        assert_close(model(X), module(X))
    module.eval()
    assert_close(model(X), module(X))
    module.add.train()
    assert_close(model(X), module(X))
    assert_close(model.train()(X), module(X))


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_switching_a_shared_module_for_one_executor_leaves_the_other(is_compiled, is_wrapped):
    module = Moded()
    outer = nn.Sequential(module) if is_wrapped else module
    twins = Twins(module=outer)
    if is_compiled:
        twins.step([X])
    inference = poptile.inferenceModel(module.eval())
    with compiles(2 - is_compiled):
        for mode in False, True, False:
            module.train(mode)
            twins.step([X])
            assert_close(inference(X), copy.deepcopy(twins.expected).eval()(X))
            assert all(part.training == mode for part in module.modules())


def test_a_frozen_norm_stays_frozen_while_the_module_is_switched_for_an_evaluation():
    twins = Twins(module=Regression(nn.BatchNorm1d(6)))
    for module, _ in both(twins):
        module.middle.eval()
    twins.check(1)
    twins.module.eval()
    twins.check(1)


def test_an_input_that_is_a_changed_buffer_is_refused():
    module = Call(lambda self, x: self.total.add_(1) + x, {"total": torch.zeros(4)})
    with pytest.raises(poptile.Error, match="`args\\[0\\]` shares memory with `total`"):
        poptile.inferenceModel(module)(module.total)


def test_steps_on_the_host_and_on_the_device_take_turns():
    twins = Twins(adam)
    for _ in range(2):
        data = batch()
        for pair in both(twins):
            step_on_cpu(*pair, data)
        twins.check(1)
    twins.check_state()
