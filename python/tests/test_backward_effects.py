"""What PyTorch's backward sees or does beyond the gradient: each is followed or refused."""

import poptile
import pytest
import torch
from gradient_checks import Trained, check_training, training_refusal
from torch import nn
from torch.utils.checkpoint import checkpoint


def restored_after_use(m, x):
    kept = m.b.weight.data.clone()
    m.b.weight.data.sign_()
    y = m.b(m.a(x))
    m.b.weight.data.copy_(kept)
    return y


def saved_result(m, x):
    y = m.a(x).exp()
    y.data[0].zero_()
    return y


def saved_data(m, x):
    y = m.a(x) * m.b.bias.data
    with torch.no_grad():
        m.b.bias.mul_(2)
    return y


def saved_in_a_loop(m, x):
    (y,) = poptile.for_loop(2, m.a, [x])
    m.a.weight.data.mul_(2)
    return y


class Square(torch.autograd.Function):
    """It keeps its operand as an attribute, which PyTorch does not watch."""

    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.x * gradient


def kept_by_a_function(m, x):
    h = m.a(x)
    return Square.apply(h) + h.mul_(2)


@pytest.mark.parametrize(
    "forward", [restored_after_use, saved_result, saved_data, saved_in_a_loop, kept_by_a_function]
)
def test_a_write_that_backward_would_see_is_refused(forward):
    refusal = training_refusal(forward)
    assert "has saved for backward" in refusal
    assert "test_backward_effects.py" in refusal


def test_that_holds_in_f16_too():
    options = poptile.Options()
    options.Precision.setComputeType(torch.half)
    with pytest.raises(poptile.Error, match="has saved for backward"):
        poptile.trainingModel(Trained(restored_after_use), options)(torch.ones(3, 4))


def not_saved(m, x):
    y = m.b(m.a(x))
    # The first layer's input needs no gradient, and no gradient needs a bias.
    m.a.weight.data.clamp_(-0.1, 0.1)
    m.b.bias.data.mul_(0.5)
    y.data.round_()
    return y


def saved_off_the_path(m, x):
    """A code book that follows a moving average, and is searched by a product."""
    h = m.a(x)
    nearest = (h @ m.book.t()).argmax(1)
    codes = m.book[nearest]
    m.book.data.mul_(0.9).index_add_(0, nearest, h.detach(), alpha=0.1)
    return h + (codes - h).detach()


@pytest.mark.parametrize("forward", [not_saved, saved_off_the_path])
def test_a_write_that_backward_would_not_see_is_followed(forward):
    check_training(Trained(forward, {"book": torch.randn(5, 4)}))


class Pair(torch.autograd.Function):
    """Its backward tells no gradient from one of zeros."""

    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * 5 if second is None else first * 2 + second * 3


def test_a_function_that_wants_no_zeros_needs_a_gradient_for_each_result():
    def branching(m, x):
        first, second = Pair.apply(m.a(x))
        return first + poptile.cond(x.sum() > 0, torch.neg, [second], torch.neg, [x])[0]

    check_training(lambda m, x: torch.mul(*Pair.apply(m.a(x))))
    check_training(lambda m, x: m.b(x) + Pair.apply(m.a(x))[0].detach())
    for forward in (lambda m, x: Pair.apply(m.a(x))[0], branching):
        assert "set_materialize_grads" in training_refusal(forward)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_that_changes_state_is_refused(is_reentrant):
    def forward(m, x):
        return checkpoint(m.norm, m.a(x), use_reentrant=is_reentrant)

    def functional(m, x):
        def norm(h):
            return nn.functional.batch_norm(
                h, m.norm.running_mean, m.norm.running_var, training=True
            )

        return checkpoint(norm, m.a(x), use_reentrant=is_reentrant)

    def without_gradients(m, x):
        with torch.no_grad():
            h = forward(m, x)
        return m.b(h)

    for each in (forward, functional):
        assert "would change it again" in training_refusal(Trained(each, norm=nn.BatchNorm1d(4)))
    check_training(Trained(forward, norm=nn.BatchNorm1d(4).eval()))
    check_training(Trained(without_gradients, norm=nn.BatchNorm1d(4)))
