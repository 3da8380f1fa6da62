"""Which draws are the same, and which are independent."""

import poptile
import pytest
import torch
import torch.nn.functional as F
from capturing import Call
from drawing import assert_uncorrelated, drawn, on_device, seeded
from torch import nn

COUNT = 20_000


def test_neighbours_on_each_axis_are_uncorrelated():
    for x in drawn(lambda: (torch.rand(30, 40, 50), torch.randn(30, 40, 50))):
        shifted = [x.roll(step, axis) for axis in range(3) for step in (1, 2)]
        assert_uncorrelated([x, *shifted])


def test_a_draw_depends_on_the_position_and_not_on_the_shape():
    flat = drawn(lambda: torch.rand(360))
    for shape in [(360, 1), (4, 90), (3, 4, 5, 6), (1, 180, 2)]:
        assert torch.equal(drawn(lambda shape=shape: torch.rand(shape)).flatten(), flat)


def test_ops_calls_and_seeds_are_uncorrelated():
    def twice_each(x):
        return [torch.rand_like(x), torch.rand_like(x), F.dropout(x), F.dropout(x)]

    models = [on_device(twice_each, seeded(seed)) for seed in (0, 1)]
    calls = [model(torch.ones(COUNT)) for model in models for _ in range(3)]
    assert_uncorrelated([x for call in calls for x in call])


def everything(x):
    weights = x.abs()
    return (
        [torch.rand_like(x), torch.randn_like(x), torch.randint(3 * 2**61, x.shape)],
        [F.dropout(x), F.dropout1d(x), F.rrelu(x, training=True), torch.randperm(300)],
        [weights.multinomial(5), weights.multinomial(70, True), x.clone().exponential_()],
    )


def test_a_seed_gives_the_same_draws_however_the_work_is_cut(tmp_path):
    ways = [seeded(), seeded(), seeded().finestSplit().strictMode()]
    for tiles in (1, 4):
        (tmp_path / "chip.toml").write_text(f"tiles = {tiles}")
        ways.append(seeded().target(tmp_path / "chip.toml"))
    x = torch.randn(40, 90)
    first, *others = ([model(x), model(x)] for model in (on_device(everything, o) for o in ways))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_each_device_iteration_draws_anew():
    model = on_device(torch.rand_like, seeded().deviceIterations(3))
    assert_uncorrelated([row for _ in range(2) for row in model(torch.zeros(3, COUNT))])


def test_each_round_of_nested_loops_draws_anew():
    def push(rows):
        return [torch.cat([rows[1:], torch.rand(1, COUNT)])]

    def rounds(rows):
        return poptile.for_loop(3, lambda x: poptile.for_loop(2, push, push(x)), [rows])[0]

    model = on_device(rounds)
    assert_uncorrelated([row for _ in range(2) for row in model(torch.zeros(9, COUNT))])


def training(function, options):
    """A step gives `function(w)`, whose sum is the loss. `w` starts as ones, at a rate of 1."""

    def forward(self, x):
        y = function(self.w * x)
        return y, poptile.identity_loss(y, "sum")

    module = Call(forward, w=nn.Parameter(torch.ones(20, 50, 20)))
    options.outputMode(poptile.OutputMode.All).anchorTensor("gradient", "Gradient___w")
    return poptile.trainingModel(module, options, torch.optim.SGD(module.parameters(), lr=1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.dropout(x, 0.3),
        lambda x: F.dropout1d(x, 0.3),
        lambda x: F.dropout(x.half(), 0.5).float(),
        lambda x: F.rrelu(-x, training=True),
        lambda x: x * torch.randn_like(x),
        lambda x: poptile.for_loop(3, lambda h: [F.dropout(h, 0.2)], [x])[0],
        lambda x: poptile.cond(x.sum() > 0, lambda h: [F.dropout(h)], [x], lambda h: [h], [x])[0],
    ],
)
def test_the_gradient_uses_the_forward_draws(function):
    """Each function multiplies by its draws, so at ones it equals its gradient."""
    model = training(function, seeded())
    y, _ = model(torch.ones(1, 1, 1))
    assert y.std() > 0.01
    torch.testing.assert_close(model.getAnchoredTensor("gradient"), y)


def test_the_gradient_through_attentions_dropout():
    """With the identity as the value, the output is the weights, and so shows the mask."""
    key, factors = torch.randn(20, 20, 20), torch.randn(20, 50, 20)

    def attend(query):
        return F.scaled_dot_product_attention(query, key, torch.eye(20), dropout_p=0.2) * factors

    model, x = training(attend, seeded()), torch.randn(20, 50, 20)
    y, _ = model(x)
    w = torch.ones_like(x, requires_grad=True)
    expected = (w * x @ key.mT / 20**0.5).softmax(2) * (y != 0) / 0.8 * factors
    expected.sum().backward()
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(model.getAnchoredTensor("gradient"), w.grad)


def test_no_gradient_passes_normal():
    model = training(lambda x: x + torch.normal(x, x), seeded())
    model(torch.ones(1, 1, 1))
    assert (model.getAnchoredTensor("gradient") == 1).all()


def test_each_accumulated_batch_draws_anew():
    options = seeded().deviceIterations(2)
    options.Training.gradientAccumulation(3)
    y, _ = training(lambda x: x * 0 + torch.rand_like(x), options)(torch.ones(6, 1, 1))
    assert_uncorrelated(y.chunk(6))
