"""What would change a gradient, and cannot be captured, is refused at the user's line."""

import dataclasses

import poptile
import pytest
import torch
from capturing import line_of
from gradient_checks import Trained, check_training, training_refusal
from poptile._capture import aten_calls
from torch import nn


def hook(*gradients):
    return None


def with_lossy_saving(m, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.half(), lambda t: t.float()):
        return m.a(x)


def frozen_after_use(m, x):
    return m.a(x) + m.a.bias.requires_grad_(False)


def written_behind_an_alias(m, x):
    return x.detach().add_(m.a(x)) + x.mul_(2)


REFUSED = [
    (lambda m, x: m.a(x).register_hook(hook), "register_hook"),
    (lambda m, x: m.a.bias.register_post_accumulate_grad_hook(hook), "no hooks"),
    (lambda m, x: m.a(x).grad_fn.register_prehook(hook), "grad_fn.register_prehook"),
    (lambda m, x: m.a.weight.mul_(2), "within torch.no_grad()"),
    (lambda m, x: m.a(x).requires_grad_(False), "use detach()"),
    (lambda m, x: poptile.CPU(m.a, "host")(x), "uses parameters"),
    (lambda m, x: poptile.CPU(lambda t: m.a(t * t.numpy().sum()), "host")(x), "uses parameters"),
    (lambda m, x: poptile.CPU(torch.sin, "host")(m.a(x)), "on the host has no gradient"),
    (lambda m, x: poptile.for_loop(2, lambda h: poptile.identity_loss(h, "none"), [x]), "outside"),
]


@pytest.mark.parametrize(("forward", "words"), REFUSED)
def test_a_call_is_refused(forward, words):
    text = training_refusal(forward)
    assert words in text and line_of(forward) in text


def test_hooks_on_saved_tensors():
    text = training_refusal(with_lossy_saving)
    assert "saved_tensors_hooks" in text and line_of(with_lossy_saving, 2) in text


def test_a_write_behind_a_detached_alias_with_a_gradient():
    assert "gradient of its own" in training_refusal(written_behind_an_alias)


def test_changing_which_parameters_train():
    text = training_refusal(frozen_after_use)
    assert "requires_grad of `body.a.bias`" in text and line_of(frozen_after_use, 1) in text
    model = Trained(lambda m, x: m.a(x) + m.b.bias.requires_grad_())
    model.body.b.requires_grad_(False)
    assert "requires_grad of `body.b.bias`" in training_refusal(model)


@pytest.mark.parametrize(
    "register",
    [
        lambda layer: layer.weight.register_hook,
        lambda layer: layer.weight.register_post_accumulate_grad_hook,
        lambda layer: layer.register_full_backward_hook,
        lambda layer: layer.register_full_backward_pre_hook,
        lambda layer: layer.register_backward_hook,
        lambda layer: nn.modules.module.register_module_full_backward_pre_hook,
    ],
)
def test_a_hook_from_before_wrapping(register):
    model = Trained(lambda m, x: m.a(x))
    with register(model.body.a)(hook):
        text = training_refusal(model)
    assert "no hooks" in text and line_of(hook) in text
    check_training(model)


def test_a_tensor_computed_from_a_parameter_beforehand():
    model = Trained(lambda m, x: x @ m.transposed)
    model.body.transposed = model.body.a.weight.t()
    assert "`body.transposed` was computed from a parameter" in training_refusal(model)


def test_a_decomposition_that_autograd_does_not_use(monkeypatch):
    def schema(op, real=aten_calls._schema):
        is_hidden = op is torch.ops.aten.linalg_cross.default
        return dataclasses.replace(real(op), has_rule=real(op).has_rule and not is_hidden)

    library = torch.library.Library("crossing", "DEF")
    library.define("cross(Tensor x, Tensor y) -> Tensor")
    library.impl("cross", lambda x, y: torch.linalg.cross(x, y, dim=0), "CompositeImplicitAutograd")
    monkeypatch.setattr(aten_calls, "_schema", schema)
    text = training_refusal(lambda m, x: torch.ops.crossing.cross(m.a(x), x))
    assert "aten.linalg_cross has a gradient of its own" in text


def test_a_cpu_block_off_the_gradients_path_trains():
    def forward(m, x):
        h = m.a(x)
        with torch.no_grad():
            scale = poptile.CPU(m.b, "host")(h)
        return h * scale * poptile.CPU(torch.sin, "sine")(x)

    check_training(forward)
