"""`torch.while_loop` on the device; and PyTorch's `cond`, `scan` and `map` beside it."""

import copy

import poptile
import pytest
import torch
from capturing import Call, check, line_of, plain, refusal
from gradient_checks import Trained, check_training
from poptile._backend import backend
from torch import nn, tensor, while_loop
from torch._higher_order_ops.map import map as torch_map
from torch._higher_order_ops.scan import scan
from torch.testing import assert_close


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def python_loop(condition, body, carried):
    while condition(*carried):
        carried = body(*carried)
    return carried


def times(count, body, *carried, loop=while_loop):
    """Runs `body` as often as the tensor `count` says."""
    first = torch.zeros_like(count), *carried
    return loop(lambda i, *_: i < count, lambda i, *xs: (i + 1, *body(*xs)), first)[1:]


def closed_over(m, count, x):
    outside = x * 2
    return times(count, lambda h: ((m.a(h) + outside).tanh(),), x)


def swapped(m, count, x):
    return times(count, lambda p, q: (q.clone(), m.a(p).sin()), x, x + 1)


def nested(m, count, x):
    def outer(left, h):
        return left - 1, *times(left, lambda k: (m.a(k).tanh(),), h + 1)

    return while_loop(lambda left, _: left > 0, outer, (count, x))


def with_branches(m, count, x):
    def body(h):
        return (torch.cond(h[0, 0] > 0, lambda k: -m.a(k).abs(), lambda k: m.b(k).abs(), (h,)),)

    return torch.cond(count < 4, lambda k: times(count, body, k), lambda k: (k + 1,), (x,))


def until_small(m, count, x):
    return while_loop(lambda h: m.a(h * h).abs().max() > 1.5, lambda h: (h * 0.7,), (x * count,))


def in_containers(m, count, x):
    def body(state, pair):
        return {"i": state["i"] + 1, "h": m.a(pair[0])}, (state["h"] * pair[1], pair[1] + 1)

    first = {"i": tensor(0), "h": x}, (x + 1, x[0] + 1)
    return while_loop(lambda state, _: state["i"] < count, body, first)


LOOPS = [closed_over, swapped, nested, with_branches, until_small, in_containers]


def with_layers(function):
    return Call(function, a=nn.Linear(4, 4), b=nn.Linear(4, 4))


def calls():
    return [(tensor(count), torch.randn(3, 4)) for count in (3, 0, 1, 4)]


@pytest.mark.parametrize("function", LOOPS)
def test_a_loop_matches_pytorch(function):
    assert "While" in check(with_layers(function), *calls()).stage("ir")


@pytest.mark.parametrize("function", LOOPS)
def test_torch_compile(function):
    model = with_layers(function)
    with torch.no_grad():
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        for call in calls():
            assert_close(compiled(*call), model(*call))


def test_carried_values_may_alias_each_other():
    # PyTorch's own loop does not allow aliases, so Python's gives the values.
    def forward(count, x, loop=while_loop):
        def body(p, q, r, s):
            both = p + q + s
            return r, both, both, s.t()

        return times(count, body, x, x, x * 2, x, loop=loop)

    executor, x = poptile.inferenceModel(plain(forward)), torch.randn(3, 3)
    for count in map(tensor, range(4)):
        assert_close(executor(count, x), forward(count, x, python_loop))


def test_results_are_new_tensors_even_without_a_round():
    def forward(x):
        (y,) = while_loop(lambda h: False, lambda h: (h + 1,), (x,))
        return y.add_(1), x

    x = torch.randn(2)
    assert_close(poptile.inferenceModel(plain(forward))(x.clone()), (x + 1, x))


def test_each_round_draws_anew():
    def forward(count, rows):
        return times(count, lambda h: (torch.cat([torch.rand(1, 64), h[:-1]]),), rows)[0]

    executor = poptile.inferenceModel(plain(forward))
    drawn = torch.cat([executor(tensor(5), torch.zeros(5, 64)) for _ in range(2)])
    assert drawn.unique().numel() > 630
    assert abs(drawn.mean() - 0.5) < 0.05


def test_a_condition_may_draw():
    def forward(first):
        return while_loop(lambda _: torch.rand(()) < 0.75, lambda i: (i + 1,), (first,))[0]

    executor = poptile.inferenceModel(plain(forward), poptile.Options().deviceIterations(2000))
    # The rounds are geometric, with a mean of 3 and a variance of 12.
    rounds = executor(torch.zeros(2000))
    assert abs(rounds.mean() - 3) < 4 * (12 / 2000) ** 0.5
    assert rounds.min() == 0


def test_the_report_counts_the_rounds_of_the_latest_call():
    executor, x = poptile.inferenceModel(with_layers(closed_over)), torch.randn(3, 4)
    executor.compile(tensor(0), x)
    compiled = executor.report()
    (loop,) = compiled["loops"]
    assert loop["rounds"] is None
    assert loop["source"].endswith(line_of(times, 3))
    for count in (7, 0):
        executor(tensor(count), x)
        assert executor.report()["loops"][0]["rounds"] == count
        extra = (count - 1) * loop["round_cycles"]
        assert executor.cycleCount() == compiled["cycles"]["total"] + extra


def test_a_saved_loop_runs(tmp_path):
    model, call = with_layers(nested), calls()[0]
    poptile.inferenceModel(model).compileAndExport(
        tmp_path / "loop.ptile", *call, export_model=False
    )
    assert_close(poptile.load(tmp_path / "loop.ptile")(*call), model(*call))


@pytest.mark.parametrize(
    ("condition", "body", "carried", "message"),
    [
        (lambda h: h > 0, lambda h: (h - 1,), (), "one element, but is bool[2]"),
        (lambda h: None, lambda h: (h - 1,), (), "one element, but is None"),
        (lambda h: h[0] > 0, lambda h: (h.sum(),), (), "takes (f32[2]) but returns (f32[])"),
        (lambda h: h[0] > 0, lambda h: (h, h), (), "returns (f32[2], f32[2])"),
        (lambda h: h[0] > 0, lambda h: (h.sub_(1),), (), "writes in place"),
        (lambda h: h[0].item() > 0, lambda h: (h - 1,), (), "into Python"),
        (lambda h, i: i < 3, lambda h, i: (h + 1, i + 1), (0,), "torch.tensor(0)"),
    ],
)
def test_what_cannot_loop_is_refused(condition, body, carried, message):
    error = refusal(lambda x: while_loop(condition, body, (x, *carried)), torch.ones(2))
    assert message in error
    assert "test_while_loops.py:" in error


def some_rounds(x):
    """From 1 to 3, as the data says."""
    return (x[0, :2] > 0).sum() + 1


@pytest.mark.parametrize("function", [closed_over, swapped, nested, with_branches])
def test_training_matches_pytorch(function):
    check_training(lambda m, x: function(m, some_rounds(x), m.b(x))[-1], steps=4)


def test_without_a_round_the_gradient_passes_straight_through():
    def forward(m, x):
        # PyTorch's backward pass would take one round, so Python's loop gives the values.
        loop = while_loop if poptile.isRunningOnIpu() else python_loop

        def outer(left, h):
            return left - 1, *times(left - 1, lambda k: (m.a(k).tanh(),), m.a(h), loop=loop)

        _, y = loop(lambda left, _: left > 0, outer, (some_rounds(x) - 1, m.b(x)))
        return y + m.a(x)

    check_training(forward, steps=8)


class Settling(nn.Module):
    """Applies a layer as often as its input says, from 1 to 3 times."""

    def __init__(self):
        super().__init__()
        self.before, self.layer = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        loop = while_loop if poptile.isRunningOnIpu() else python_loop
        return times(some_rounds(x), lambda h: (self.layer(h).tanh(),), self.before(x), loop=loop)[
            0
        ]


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Settling() for _ in range(4)))

    def forward(self, x):
        return poptile.identity_loss(self.layers(x).square(), "mean")


def off_chip(options):
    streamed = poptile.TensorLocationSettings().useOnChipStorage(False).minElementsForOffChip(2)
    options.TensorLocations.setWeightLocation(streamed).setActivationLocation(streamed)


ARRANGEMENTS = {
    "outlined": lambda options: None,
    "replicas": lambda options: options.replicationFactor(2),
    "pipeline": lambda options: options.ipus(2),
    "tensor parallel": lambda options: options.tensorParallel(2),
    "streaming memory": off_chip,
    "IO tiles": lambda options: options.TensorLocations.numIOTiles(32),
}


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_training_in_each_arrangement(name):
    model, options = Stack(), poptile.Options().outputMode(poptile.OutputMode.All)
    eager = copy.deepcopy(model)
    options.Training.gradientAccumulation(4)
    ARRANGEMENTS[name](options)
    executor = poptile.trainingModel(model, options, torch.optim.SGD(model.parameters(), 1.0))
    batches = torch.randn(4 * options.replication_factor, 3, 32)
    losses = torch.stack([eager(batch) for batch in batches])
    assert_close(executor(batches.flatten(0, 1)), losses.detach())
    losses.mean().backward()
    torch.optim.SGD(eager.parameters(), 1.0).step()
    assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.half])
def test_a_check_looks_only_at_the_results_of_a_loop(dtype):
    options = poptile.Options()
    options.Precision.setComputeType(dtype)
    found = poptile.inferenceModel(Settling(), options).check(torch.randn(3, 32))
    assert found, found
    assert [row["op"] for row in found.ops if row["op"] in ("Linear", "While")] == [
        "Linear",
        "While",
    ]


def test_a_loop_off_the_gradients_path():
    def forward(m, x):
        with torch.no_grad():
            (scale,) = times(some_rounds(x), lambda h: (m.a(h).cos(),), x)
        return m.b(x) * scale

    check_training(forward)


def test_the_backward_pass_sees_each_rounds_draws():
    def forward(m, x):
        return times(tensor(3), lambda h: (nn.functional.dropout(h * m.scale, 0.2),), x)[0]

    model = Trained(forward, scale=nn.Parameter(torch.ones(8, 8)))
    executor = poptile.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1.0))
    y, _ = executor(torch.ones(8, 8))
    # Each element of `y` is a constant times its scale cubed.
    ramp = torch.arange(1, 65).view(8, 8) / 64
    assert 0 < y.count_nonzero() < 64
    assert_close(model.body.scale.detach(), 1 - 3 * y * ramp)


def test_torch_cond_gives_the_side_not_taken_a_gradient_of_zeros():
    check_training(lambda m, x: torch.cond(x.sum() > 0, m.a, m.b, (x,)), steps=4)


def scanned(m, x):
    def step(h, item):
        following = (m.a(h) + item).tanh()
        return following, m.b(following)

    last, all_ = scan(step, x[0] * 2, x, reverse=True)
    return all_ + last


def mapped(m, x):
    return torch_map(lambda row, scale: m.a(row) * scale, x, m.b(x[0]))


@pytest.mark.parametrize("function", [scanned, mapped])
def test_scan_and_map(function):
    model, x = with_layers(function), torch.randn(3, 4)
    check(copy.deepcopy(model), x)
    with torch.no_grad():
        assert_close(torch.compile(model, backend=backend, fullgraph=True)(x), model(x))
    check_training(function)
