"""The backward of an `autograd.Function` or of a `torch.library` op is the one that is used."""

import poptile
import pytest
import torch
from capturing import check, line_of
from gradient_checks import Trained, check_training, training_refusal
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import FunctionMeta, once_differentiable


def function(forward, backward, **members):
    """The `apply` of a new Function, bound before any capture as programs often do."""
    members |= {"forward": forward, "backward": backward}
    return type("Own", (Function,), {k: staticmethod(v) for k, v in members.items()}).apply


step = function(lambda ctx, x: (x > 0).float(), lambda ctx, g: g)
reverse = function(lambda ctx, x: x, lambda ctx, g: -0.5 * g)
once = function(lambda ctx, x: x.round(), once_differentiable(lambda ctx, g: g * 3))
nested = function(lambda ctx, x: step(x) + x, lambda ctx, g: reverse(g) * 2)
first_only = function(lambda ctx, x, y: x * y, lambda ctx, g: (g, None, None))
broadcast = function(lambda ctx, x, y: x + y, lambda ctx, g: (g, 2 * g.double()))


class Clipped(Function):
    @staticmethod
    def forward(ctx, x, limit, weight):
        ctx.save_for_backward(x, None, weight)
        ctx.limit, ctx.sign = limit, x.sign()
        return ctx.sign * weight

    @staticmethod
    def backward(ctx, g):
        x, nothing, weight = ctx.saved_tensors
        assert nothing is None and not torch.is_grad_enabled()
        of_weight = (g * ctx.sign).sum(0) * (2 if ctx.needs_input_grad[0] else 3)
        g = g * weight
        g[x.abs() > ctx.limit] = 0
        return g, None, of_weight


class Scaled(Function):
    @staticmethod
    def forward(x, scale=2.0):
        return x.exp() * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[1]
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0] + ctx.scale, None


class Several(Function):
    @staticmethod
    def forward(ctx, x):
        mask = (x > 0).float()
        ctx.mark_non_differentiable(mask)
        return x * 2, "text", mask, x.argmax(), x * 3, x * 4

    @staticmethod
    def backward(ctx, first, text, mask, index, second, unused):
        assert text is None
        return first + 5 * second + mask + index + unused


class Dirty(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.clamp_(min=0)

    @staticmethod
    def backward(ctx, g):
        return g * 0.25


@torch.library.custom_op("poptile_tests::rounded", mutates_args=())
def rounded(x: Tensor, steps: int = 4) -> Tensor:
    return (x * steps).round() / steps


rounded.register_autograd(
    lambda ctx, g: (g * ctx.x.cos() * ctx.steps, None),
    setup_context=lambda ctx, inputs, output: vars(ctx).update(x=inputs[0], steps=inputs[1]),
)


def several(m, x):
    first, text, mask, index, second, _ = Several.apply(m.a(x))
    assert text == "text" and not mask.requires_grad and second.requires_grad
    return first * mask + second * index


def dirty(m, x):
    h = m.a(x)
    return Dirty.apply(h) + 2 * h


def without_gradient(m, x):
    h = m.a(x)
    with torch.no_grad():
        same = reverse(h)
    return h * same.detach() * step(x)


def in_a_branch(m, x):
    h = m.a(x)
    return poptile.cond(x.sum() > 0, lambda h: m.b(step(h)), [h], lambda h: reverse(m.b(h)), [h])[0]


FORWARDS = {
    "step": lambda m, x: step(m.a(x)),
    "reversal": lambda m, x: m.b(reverse(m.a(x))),
    "of a parameter": lambda m, x: x @ step(m.a.weight) + reverse(m.a.bias),
    "once differentiable": lambda m, x: once(m.a(x)),
    "nested": lambda m, x: nested(m.a(x)),
    "no gradient for one": lambda m, x: first_only(m.a(x), m.b(x)),
    "gradient to sum and cast": lambda m, x: broadcast(m.a(x), m.b.bias),
    "saved": lambda m, x: Clipped.apply(m.a(x), 0.5, m.b.bias) + Clipped.apply(x, 1, m.b.bias),
    "setup_context": lambda m, x: Scaled.apply(m.a(x)) + Scaled.apply(m.b(x), 0.5),
    "several results": several,
    "dirty": dirty,
    "without gradient": without_gradient,
    "in a loop": lambda m, x: poptile.for_loop(
        3, lambda h: Clipped.apply(m.a(h), 0.5, m.b.bias) + h, [x]
    )[0],
    "in a branch": in_a_branch,
    "library op": lambda m, x: rounded(m.a(x)) + torch.ops.poptile_tests.rounded(m.b(x), 2),
}


@pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS)
def test_the_users_backward_is_used(forward):
    check_training(forward)
    assert "__getattribute__" not in vars(FunctionMeta)


def test_a_library_op_that_trains_also_infers():
    check(lambda x: rounded(x, 8), torch.randn(5))


def test_an_anchored_input_needs_its_gradient():
    options = poptile.Options().anchorTensor("x", "Gradient___x")
    model, x = Trained(lambda m, x: reverse(x)), torch.ones(3, 4, requires_grad=True)
    executor = poptile.trainingModel(model, options)
    executor(x.detach())
    model(x)[1].backward()
    torch.testing.assert_close(executor.getAnchoredTensor("x"), x.grad)


@pytest.mark.parametrize(
    ("backward", "words"),
    [
        (lambda ctx, g: (g, g), "returns 2 gradients for 1 arguments"),
        (lambda ctx, g: g[0], "returns f32[4] for argument 0, which is f32[3, 4]"),
        (lambda ctx, g: g * g.sum().item(), "reads a tensor's value"),
        (Function.backward, "is not implemented"),
    ],
)
def test_a_faulty_backward_is_refused(backward, words):
    faulty = function(lambda ctx, x: x * 2, backward)
    text = training_refusal(lambda m, x: faulty(m.a(x)))
    assert words in text and "test_custom_gradients.py:" in text


def test_a_write_that_a_returned_argument_would_show_is_refused():
    def forward(m, x):
        h = m.a(x)
        same = reverse(h)
        h.data.zero_()
        return same + 1

    text = training_refusal(forward)
    assert "that Own returns" in text and line_of(forward, 4) in text
