"""A parameter that gets no gradient in a step stays as it is, and so does its optimizer's state."""

import copy

import poptile
import pytest
import torch
from capturing import Call
from poptile import cond, for_loop, optim
from torch import nn
from torch.testing import assert_close


def is_positive(x):
    return x[0, 0] > 0


def branches(m, x):
    return cond(is_positive(x), m.a, [x], m.b, [x])[0]


def feeding_a_branch(m, x):
    return cond(is_positive(x), torch.tanh, [m.a(x)], m.b, [x])[0]


def nested(m, x):
    def inner(h):
        return cond(h[0, 1] > 0, m.a, [h], m.b, [h])

    return cond(is_positive(x), inner, [x], m.c, [x])[0]


def one_result_used(m, x):
    return cond(is_positive(x), lambda h: (m.a(h), m.b(h)), [x], lambda h: (m.c(h), h * 2), [x])[0]


def nan_for_the_branch_not_taken(m, x):
    h = m.a(x)
    # Zeros that went back through the root would be NaN, and would spoil the other use of `h`.
    root = ((h.square() + 1) * is_positive(x)).sqrt()
    return cond(is_positive(x), m.b, [root], m.c, [x])[0] + h


def branch_in_a_loop(m, x):
    def body(h, turn):
        is_first = is_positive(x) & (turn == 1)
        return cond(is_first, m.a, [h], m.b, [h])[0].tanh(), turn + 1

    return for_loop(3, body, [m.c(x), torch.zeros((), dtype=torch.int64)])[0]


def loop_in_a_branch(m, x):
    return cond(is_positive(x), lambda h: for_loop(2, m.a, [h]), [m.c(x)], m.b, [x])[0]


def loop_before_a_branch(m, x):
    return cond(is_positive(x), torch.tanh, for_loop(2, m.a, [m.c(x)]), m.b, [x])[0]


def recurrent_before_a_branch(m, x):
    return cond(is_positive(x), torch.tanh, [m.gru(x)[0]], m.b, [x])[0]


def carried_but_not_used(m, x):
    return for_loop(2, lambda h, k: (m.a(h), m.b(k)), [x, m.c(x)])[0]


def carried_but_overwritten(m, x):
    return for_loop(2, lambda h: m.a(x), [m.b(x)])[0]


def carried_for_too_few_rounds(m, x):
    return for_loop(2, lambda h, k, q: (m.a(k), m.b(q), m.c(h)), [x, x, x])[0]


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.05, weight_decay=0.5, amsgrad=True)


def model_of(function):
    layers = {name: nn.Linear(4, 4) for name in "abc"}

    def forward(m, x):
        return nn.functional.mse_loss(function(m, x), x.flip(0))

    return Call(forward, gru=nn.GRU(4, 4), **layers)


def batch(sign):
    x = torch.randn(3, 4)
    x[0, 0] = sign
    return x


def check(function, calls, optimizer=adamw, options=None, updates=1):
    """Each call has the signs of its batches, which make this many updates."""
    model = model_of(function)
    eager = copy.deepcopy(model)
    ours, theirs = optimizer(model.parameters()), optimizer(eager.parameters())
    training = poptile.trainingModel(model, options, ours)
    for signs in calls:
        batches = [batch(sign) for sign in signs]
        training(torch.cat(batches))
        for group in torch.stack(batches).chunk(updates):
            theirs.zero_grad()
            torch.stack([eager(x) for x in group]).mean().backward()
            theirs.step()
        training.copyWeightsToHost()
        assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-4)
    for own, other in zip(model.parameters(), eager.parameters(), strict=True):
        assert ours.state.get(own, {}).get("step", 0) == theirs.state.get(other, {}).get("step", 0)


STEPS = [[1], [1], [-1], [1], [-1], [-1]]


@pytest.mark.parametrize(
    "function",
    [
        branches,
        feeding_a_branch,
        nested,
        one_result_used,
        nan_for_the_branch_not_taken,
        branch_in_a_loop,
        loop_in_a_branch,
        loop_before_a_branch,
        recurrent_before_a_branch,
        carried_but_not_used,
        carried_but_overwritten,
        carried_for_too_few_rounds,
    ],
)
def test_control_flow_decides_what_is_updated(function):
    check(function, STEPS)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, dampening=0.5, weight_decay=0.5),
        lambda p: torch.optim.RMSprop(p, momentum=0.5, centered=True, weight_decay=0.5),
        lambda p: optim.RMSprop(p, momentum=0.5, use_tf_variant=True, weight_decay=0.5),
        lambda p: optim.LAMB(p, lr=0.1),
        lambda p: optim.SGD(p, lr=0.1, weight_decay=0.5, max_grad_norm=0.1),
    ],
)
def test_each_optimizer_skips_them(optimizer):
    check(nan_for_the_branch_not_taken, STEPS, optimizer)


def accumulating(options):
    options.Training.gradientAccumulation(2)


def scaling(options):
    options.Training.gradientAccumulation(2).setAutomaticLossScaling(True)


def sharding(options):
    settings = poptile.TensorLocationSettings().useReplicatedTensorSharding(True)
    settings.minElementsForReplicatedTensorSharding(2)
    options.replicationFactor(2).TensorLocations.setOptimizerLocation(settings)


@pytest.mark.parametrize(
    "choose", [accumulating, scaling, lambda options: options.replicationFactor(2), sharding]
)
def test_a_gradient_from_any_batch_of_an_update_counts(choose):
    choose(options := poptile.Options())
    check(branches, [[1, 1], [1, -1], [-1, -1], [-1, 1], [1, 1]], options=options)


def test_each_device_iteration_decides_anew():
    check(
        branches, [[1, 1, -1], [-1, 1, 1]], options=poptile.Options().deviceIterations(3), updates=3
    )


def test_the_stages_of_a_pipeline_decide_for_a_weight_that_they_share():
    def staged(m, x):
        poptile.Block.useAutoId()
        with poptile.Block(ipu_id=0):
            h = branches(m, x)
        with poptile.Block(ipu_id=1):
            return cond(is_positive(x), m.a, [h], m.c, [h])[0]

    options = poptile.Options()
    options.Training.gradientAccumulation(3)
    check(staged, [[1, 1, 1], [-1, -1, -1], [1, -1, -1], [1, 1, 1]], options=options)
