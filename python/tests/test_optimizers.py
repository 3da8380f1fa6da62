"""Each optimizer against PyTorch's, or against its formula."""

import copy
import pickle

import poptile
import pytest
import torch
from poptile import Options, optim
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close
from trained_models import Regression, Twins, adam, batch, sgd, step_on_cpu

STEPS = 20


def making(kind, **settings):
    return lambda module: kind(module.parameters(), **{"lr": 0.01, **settings})


@pytest.fixture
def compiles():
    counted = []
    handle = poptile.registerPostCompileHook(lambda: counted.append(None))
    yield lambda: len(counted)
    handle.remove()


@pytest.mark.parametrize("package", [torch.optim, optim])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
        ("Adam", {"betas": (0.8, 0.5), "amsgrad": True}),
        ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
        ("AdamW", {}),
        ("RMSprop", {"alpha": 0.9, "eps": 1e-3, "weight_decay": 0.1}),
        ("RMSprop", {"momentum": 0.5, "centered": True}),
    ],
)
def test_an_optimizer_follows_pytorch(package, name, settings):
    kinds = getattr(package, name), getattr(torch.optim, name)
    twins = Twins(*(making(kind, **settings) for kind in kinds))
    twins.check(STEPS)
    twins.check_state()


class Formula(torch.optim.Optimizer):
    """Subtracts `rule(weight, gradient, state)` times the rate."""

    def __init__(self, parameters, lr, rule):
        super().__init__(parameters, {"lr": lr})
        self.rule = rule

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            weight -= group["lr"] * self.rule(weight, weight.grad, self.state[weight])


def adamw(is_corrected):
    def rule(w, g, state):
        t = state["t"] = state.get("t", 0) + 1
        m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
        v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
        if is_corrected:
            m, v = m / (1 - 0.9**t), v / (1 - 0.999**t)
        return m / (v.sqrt() + 1e-8) + 0.01 * w

    return rule


def lamb(is_corrected=True, most=65500):
    def rule(w, g, state):
        u = adamw(is_corrected)(w, g, state)
        return u * (min(w.norm(), most) / u.norm() if w.any() and u.any() else 1)

    return rule


def tensorflow_rms_prop(w, g, state):
    square = state["square"] = 0.99 * state.get("square", 1) + 0.01 * g * g
    mean = state["mean"] = 0.99 * state.get("mean", 0) + 0.01 * g
    state["velocity"] = 0.5 * state.get("velocity", 0) + g / (square - mean * mean + 0.1).sqrt()
    return state["velocity"]


def clipping(kind, **settings):
    def make(module):
        optimizer = making(kind, **settings)(module)
        optimizer.register_step_pre_hook(
            lambda *_: (nn.utils.clip_grad_norm_(module.parameters(), 0.7), None)[1]
        )
        return optimizer

    return make


@pytest.mark.parametrize(
    ("optimizer", "reference"),
    [
        (making(optim.LAMB), making(Formula, rule=lamb())),
        (
            making(optim.LAMB, bias_correction=False, max_weight_norm=0.8),
            making(Formula, rule=lamb(False, 0.8)),
        ),
        (making(optim.AdamW, bias_correction=False), making(Formula, rule=adamw(False))),
        (
            making(optim.RMSprop, use_tf_variant=True, eps=0.1, momentum=0.5, centered=True),
            making(Formula, rule=tensorflow_rms_prop),
        ),
        (making(optim.SGD, max_grad_norm=0.7, loss_scaling=128), clipping(torch.optim.SGD)),
        (making(optim.Adam, max_grad_norm=0.7), clipping(torch.optim.Adam)),
        (
            making(optim.SGD, momentum=0.9, velocity_scaling=3, loss_scaling=100, dampening=None),
            making(torch.optim.SGD, momentum=0.9),
        ),
    ],
)
def test_the_extra_settings_on_the_device_and_on_the_cpu(optimizer, reference):
    module = Regression()
    nn.init.zeros_(module.head.bias)
    on_cpu = copy.deepcopy(module)
    twins, cpu_optimizer = Twins(optimizer, reference, module), optimizer(on_cpu)
    for data in (batch() for _ in range(STEPS)):
        twins.step(data)
        step_on_cpu(on_cpu, cpu_optimizer, data)
    twins.check()
    assert_close(on_cpu.state_dict(), twins.expected.state_dict())
    states = (each.state_dict()["state"] for each in (twins.optimizer, cpu_optimizer))
    # A scaled velocity is read back in f64.
    assert_close(*states, check_dtype=False, rtol=1.3e-6, atol=1e-5)


class Scaled(nn.Module):
    """The gradient of its weight is `x` times the square of `factor`."""

    def __init__(self, factor=1.0):
        super().__init__()
        self.weight, self.factor = nn.Parameter(torch.zeros(1)), factor

    def forward(self, x):
        product = (self.weight.to(x.dtype) * x * self.factor).float()
        return poptile.identity_loss(product * self.factor, "sum")


@pytest.mark.parametrize(("loss_scaling", "expected"), [(1, 0), (2**12, -(2**-28))])
def test_loss_scaling_saves_a_gradient_that_f16_would_lose(loss_scaling, expected):
    module = Scaled(2**-14)
    optimizer = optim.SGD(module.parameters(), lr=1, loss_scaling=loss_scaling)
    poptile.trainingModel(module, optimizer=optimizer)(torch.ones(1).half())
    assert module.weight.item() == expected


@pytest.mark.parametrize(("dtype", "total"), [(torch.float32, 2049), (torch.float16, 2048)])
def test_gradients_accumulate_in_the_type_asked_for(dtype, total):
    module, options = Scaled(), Options()
    options.Training.gradientAccumulation(2)
    options.Training.accumulationAndReplicationReductionType(poptile.ReductionType.Sum)
    optimizer = optim.SGD(module.parameters(), lr=1, accum_type=dtype)
    poptile.trainingModel(module, options, optimizer)(torch.tensor([2048.0, 1.0]))
    assert module.weight.item() == -total


@pytest.mark.parametrize(
    ("kind", "settings", "key"),
    [
        (optim.SGD, {"momentum": 0.9, "velocity_accum_type": torch.half}, "momentum_buffer"),
        (optim.AdamW, {"first_order_momentum_accum_type": torch.half}, "exp_avg"),
        (optim.LAMB, {"second_order_momentum_accum_type": torch.half}, "exp_avg_sq"),
        (optim.RMSprop, {"second_order_momentum_accum_type": torch.half}, "square_avg"),
    ],
)
def test_state_is_stored_in_the_type_asked_for(kind, settings, key):
    twins = Twins(making(kind, **settings), module=Scaled())
    twins.step([torch.tensor([1.2345])])
    (found,), (exact,) = twins.optimizer.state.values(), twins.reference.state.values()
    assert exact[key] != exact[key].half()
    assert_close(found, {**exact, key: exact[key].half().float()})


def test_groups_have_their_own_settings_and_a_frozen_parameter_stays(warnings_logged):
    def grouped(module):
        module.body.bias.requires_grad = False
        head = {"params": module.head.parameters(), "lr": 0.3, "momentum": 0}
        groups = [{"params": module.body.parameters()}, head]
        return torch.optim.SGD(groups, lr=0.05, momentum=0.9, weight_decay=0.1)

    twins = Twins(grouped)
    twins.check(3)
    twins.check_state()
    assert not warnings_logged()


def test_parameters_that_the_optimizer_lacks_are_named(warnings_logged):
    def then_replacing_the_head(module):
        optimizer = sgd(module)
        module.head = copy.deepcopy(module.head)
        return optimizer

    Twins(then_replacing_the_head).check(2)
    (warning,) = warnings_logged()
    assert "lacks the parameters head.weight, head.bias," in warning


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("optimizer", [sgd, making(optim.AdamW)])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 4),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
    ],
)
def test_a_scheduler_needs_no_compile(optimizer, schedule, compiles):
    twins = Twins(optimizer)
    schedulers = schedule(twins.optimizer), schedule(twins.reference)
    for _ in range(8):
        twins.step()
        for scheduler in schedulers:
            scheduler.step()
        twins.model.setOptimizer(twins.optimizer)
    twins.check()
    assert compiles() == 1


def test_a_fresh_optimizer_keeps_the_moments(compiles):
    twins = Twins(adam)
    twins.step()
    twins.optimizer = optim.Adam(twins.module.parameters(), lr=0.03)
    twins.reference.param_groups[0]["lr"] = 0.03
    twins.model.setOptimizer(twins.optimizer)
    twins.check(2)
    twins.check_state()
    assert compiles() == 1


def test_another_form_compiles_again_and_keeps_the_state(compiles):
    twins = Twins(adam)
    for is_trained in True, False, True:
        for module in twins.module, twins.expected:
            module.body.requires_grad_(is_trained)
        twins.model.setOptimizer(twins.optimizer)
        twins.step()
        twins.step()
    twins.check_state()
    twins.reference = sgd(twins.expected)
    twins.model.setOptimizer(sgd(twins.module))
    twins.check(2)
    assert compiles() == 3


class OwnStep(torch.optim.SGD):
    def step(self, closure=None):
        pass


def changed(**settings):
    def make(module):
        optimizer = sgd(module)
        optimizer.param_groups[0].update(settings)
        return optimizer

    return make


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (making(torch.optim.Adagrad), "but is Adagrad"),
        (lambda module: "SGD", "but is str"),
        (making(OwnStep), "OwnStep has a `step` of its own"),
        (clipping(optim.SGD), "hooks"),
        (making(optim.Adam, maximize=True), "`maximize` is not built"),
        (making(optim.SGD, accum_type=torch.int32), "`accum_type` must be a float dtype"),
        (making(optim.SGD, loss_scaling=0), "loss scaling cannot be 0"),
        (changed(lr=float("nan")), "`lr` must be a finite number"),
        (changed(lr=-1), "`lr` cannot be -1"),
        (changed(loss_scaling=2), "not to a group"),
    ],
)
def test_what_the_device_would_not_do_is_refused(optimizer, message):
    module = Regression()
    with pytest.raises(poptile.Error, match=message):
        poptile.trainingModel(module, optimizer=optimizer(module))(*batch())


def test_a_subclass_without_a_step_is_taken():
    Twins(making(type("Named", (torch.optim.AdamW,), {}))).check(1)


def test_settings_and_their_marks_survive_a_pickle():
    optimizer = optim.SGD(Regression().parameters(), 0.1, 0.9, loss_scaling=8)
    optimizer.variable_attrs.markAsVariable("dampening")
    optimizer.variable_attrs.markAsConstant("loss_scaling")
    optimizer = pickle.loads(pickle.dumps(optimizer))
    names = "lr", "momentum", "dampening", "weight_decay", "loss_scaling"
    assert list(filter(optimizer.variable_attrs.isConstant, names)) == list(names[3:])
    assert optimizer.loss_scaling == 8 and optimizer.param_groups[0]["momentum"] == 0.9
    with pytest.raises(poptile.Error, match="none of the settings"):
        optimizer.variable_attrs.markAsConstant("betas")
