"""Grad mode, `detach` and `requires_grad` within a training `forward` mean what they do eagerly."""

import copy
import re

import poptile
import pytest
import torch
import torch.nn.functional as F
from gradient_checks import Trained, check_training
from test_command import command
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint


@pytest.mark.parametrize(
    "off", [torch.no_grad, torch.inference_mode, lambda: torch.set_grad_enabled(False)]
)
def test_results_have_no_gradient_while_it_is_off(off):
    def forward(m, x):
        h = m.a(x)
        with off():
            target = m.b(h).tanh()
        return h * target.clone()

    check_training(forward)


def enabled_again(m, x):
    with torch.no_grad():
        h = m.a(x)
        with torch.enable_grad():
            return m.b(h)


def result_written_later(m, x):
    with torch.no_grad():
        h = m.a(x)
    h[0] += m.b(x)[1]
    return h


def same_tensor_returned(m, x):
    h = m.a(x)
    with torch.no_grad():
        same = h.float().contiguous()
    return same * 2


def view_sees_a_write(m, x):
    h = m.a(x)
    with torch.no_grad():
        row = h[0]
    h.data.mul_(2)
    return h + row.detach()


def activation_rounded(m, x):
    h = m.a(x)
    with torch.no_grad():
        h[:, 1:].round_()
    return m.b(h)


def parameter_clamped(m, x):
    with torch.no_grad():
        m.a.weight.clamp_(-0.2, 0.2)
    m.b.weight.data[0] *= 0.5
    m.b.bias.data += 1
    return m.b(m.a(x))


def detached_alias_written(m, x):
    h = m.a(x)
    alias = h.detach()
    alias += m.b(x)
    return h * 3 + alias


def detached_in_place(m, x):
    h = m.a(x)
    before = h * 2
    h.detach_()
    return before + m.b(h) + h.data


def strided_views(m, x):
    h = m.a(x)
    h.t().detach().as_strided((2,), (3,)).zero_()
    return h * h.detach().as_strided((3, 4), (1, 2))


def frozen_in_forward(m, x):
    m.a.requires_grad_(False)
    h = m.a(x)
    m.b.weight.requires_grad = False
    h = m.b(h)
    m.b.weight.requires_grad = True
    return m.b(h)


def loop_without_gradient(m, x):
    h = m.a(x)
    with torch.no_grad():
        first, second = poptile.for_loop(2, lambda p, q: [m.b(p), q], [h, h])
    return h * first * second


def no_grad_in_a_loop(m, x):
    def body(h):
        with torch.no_grad():
            scale = h.abs().mean()
        return m.a(h) / scale

    return poptile.for_loop(3, body, [x])[0]


def copied(m, x):
    return m.a(x) + copy.deepcopy(m.b.bias)


@pytest.mark.parametrize(
    "forward",
    [
        enabled_again,
        result_written_later,
        same_tensor_returned,
        view_sees_a_write,
        activation_rounded,
        parameter_clamped,
        detached_alias_written,
        detached_in_place,
        strided_views,
        frozen_in_forward,
        loop_without_gradient,
        no_grad_in_a_loop,
        copied,
    ],
)
def test_gradients_go_where_they_do_eagerly(forward):
    check_training(forward)


def test_forward_sees_the_flags_that_it_sees_eagerly():
    seen = []

    def forward(m, x):
        h, buffer = m.a(x), torch.zeros(3, 4)
        row = buffer[0]
        tensors = [x, m.a.weight, m.b.weight, h, h.detach(), h.data, h > 0, h.t(), x.type_as(h)]
        tensors += [torch.zeros_like(h), torch.ones(2, requires_grad=True), buffer + 1]
        tensors.append(x.clone().requires_grad_())
        buffer += h
        with torch.no_grad():
            tensors += [h * 2, buffer, row]
            modes = [torch.is_grad_enabled()]
        flags = [(t.requires_grad, t.is_leaf, t.grad_fn is None) for t in tensors]
        seen.append([*modes, torch.is_grad_enabled(), *flags])
        return h

    model = Trained(forward)
    model.body.b.requires_grad_(False)
    check_training(model, steps=1)
    captured, eager = seen
    assert captured == eager


@pytest.mark.parametrize("off", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(off):
    model = Trained(lambda m, x: m.a(x))
    before = model.body.a.bias.detach().clone()
    executor = poptile.trainingModel(model)
    with off():
        executor(torch.ones(3, 4))
    executor.copyWeightsToHost()
    gradient = (torch.arange(1, 13) / 12).view(3, 4).sum(0)
    torch.testing.assert_close(model.body.a.bias.detach(), before - 0.01 * gradient)


def test_embedding_renormalizes_its_rows():
    table = nn.Embedding(5, 4, max_norm=0.5)
    check_training(Trained(lambda m, x: m.table(x.argmax(1)) * x, table=table))


@pytest.mark.parametrize("normed", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_iterates(normed):
    check_training(Trained(lambda m, x: m.c(x), c=normed(nn.Linear(4, 4))), steps=3)


def test_a_moving_average_of_a_parameter():
    def forward(m, x):
        with torch.no_grad():
            m.average.lerp_(m.a.weight, 0.25)
        return m.a(x) * F.linear(x, m.average)

    check_training(Trained(forward, {"average": torch.zeros(4, 4)}), steps=3)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_is_run_through(is_reentrant):
    def forward(m, x):
        y, h = checkpoint(lambda h: (m.b(h).tanh(), h), m.a(x), use_reentrant=is_reentrant)
        return y * h

    check_training(forward)


class Scored(nn.Module):
    """It marks no objective."""

    def __init__(self, loss):
        super().__init__()
        self.layer, self.loss = nn.Linear(4, 4), loss

    def forward(self, x):
        y = self.layer(x)
        return y, self.loss(y, x)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, x: F.gaussian_nll_loss(y, x, x.exp()),
        lambda y, x: F.multilabel_soft_margin_loss(y, (x > 0).float()),
        lambda y, x: F.triplet_margin_with_distance_loss(y, x, -x),
        lambda y, x: F.mse_loss(y, x, weight=x.abs()),
        lambda y, x: F.l1_loss(y, x, weight=x.abs()),
        lambda y, x: F.huber_loss(y, x, weight=x.abs()),
    ],
)
def test_a_loss_that_is_written_in_python_is_the_objective(loss):
    check_training(Scored(loss))


def test_nan_to_num_passes_the_gradient_of_finite_values():
    offsets = torch.tensor([0, torch.nan, torch.inf, -torch.inf])
    check_training(lambda m, x: (m.a(x) + offsets).nan_to_num(1.0, 2.0, -3.0))


def test_a_loss_masked_with_where_has_finite_gradients():
    def masked(y, x):
        label = torch.where(x > 0, x, torch.nan)
        mask = ~label.isnan()
        return F.mse_loss(torch.where(mask, y, 0), torch.where(mask, label, 0))

    model = Scored(masked)
    check_training(model)
    assert model.layer.weight.isfinite().all()


def test_an_exported_no_grad_block_detaches_all_but_what_it_writes_to(tmp_path):
    def forward(m, x):
        with torch.no_grad():
            m.a.weight.clamp_(-0.2, 0.2)
            scale = m.b.bias.exp()
        return m.a(x) * scale

    path = tmp_path / "model.pt2"
    torch.export.save(torch.export.export(Trained(forward).body, (torch.ones(3, 4),)), path)
    text = command("show", path, "--stage", "functional").stdout

    def source(op, operand):
        """The op that gives an operand of `op`."""
        name = re.findall(r"%[\w.]+", text.partition(f"= {op}(")[2])[operand]
        return re.search(rf"{re.escape(name)}\b[^=\n]*= ([\w.]+)\(", text)[1]

    assert source("aten.exp", 0) == "aten.detach", text
    assert source("aten.linear", 1) == "poptile.replace_value", text
