"""`torch.compile` with Poptile as its back end."""

import copy

import poptile
import pytest
import torch
from capturing import Call, line_of
from poptile._backend import backend
from poptile._homes import Uploads
from torch import nn
from torch.testing import assert_close


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


@pytest.fixture
def executors(monkeypatch):
    """Those that the back end makes."""
    made, make = [], poptile.inferenceModel

    def spy(*args):
        made.append(make(*args))
        return made[-1]

    monkeypatch.setattr(poptile, "inferenceModel", spy)
    return made


def network():
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten()).eval()


@pytest.mark.parametrize("finest", [False, True])
def test_a_model_runs_on_the_simulator_with_its_places(finest, executors):
    def forward(self, x):
        return {"y": self.layers(x) + 1}

    model, x = Call(forward, layers=network()), torch.randn(2, 2, 5, 5)
    options = {"options": poptile.Options().finestSplit(finest)}
    assert_close(torch.compile(model, backend=backend, options=options)(x), model(x))
    (executor,) = executors
    places = {(op["scope"], op["source"]) for op in executor.report()["ops"]}
    assert ("layers.0", line_of(forward, 1)) in places


def test_weights_are_uploaded_only_when_they_change(executors, monkeypatch):
    model, x = network(), torch.randn(1, 2, 5, 5)
    compiled = torch.compile(Call(lambda self, x: self.model(x), model=model), backend=backend)
    compiled(x)
    uploads, differing = [], Uploads.differing

    def noted(self, marks):
        uploads.extend(filter(None, [names := differing(self, marks)]))
        return names

    monkeypatch.setattr(Uploads, "differing", noted)
    changes = [
        lambda: model[0].weight.data.mul_(2),
        lambda: model[1].running_mean.add_(1),
        lambda: setattr(model[0], "bias", nn.Parameter(torch.randn(3))),
        lambda: model.load_state_dict(network().state_dict()),
    ]
    for count, change in enumerate(changes, 1):
        change()
        for _ in range(2):
            assert_close(compiled(x), model(x))
        assert len(uploads) == count
    assert len(executors) == 1


@pytest.mark.parametrize("dynamic", [None, True])
def test_sizes_and_numbers_may_vary(dynamic):
    def function(x, count, scale):
        return x.reshape(x.shape[0] * 2, -1) * scale + count

    compiled = torch.compile(function, backend=backend, dynamic=dynamic)
    for rows, count, scale in [(2, 2, 0.5), (3, 3, 1.5), (5, 4, 2.5), (5, 4, -1.0), (3, 7, 1.5)]:
        x = torch.randn(rows, 4)
        assert_close(compiled(x, count, scale), function(x, count, scale))


def test_writes_reach_buffers_and_inputs():
    def forward(self, x):
        self.total += x
        x.mul_(2)
        return self.total * 3

    model = Call(forward, {"total": torch.zeros(2)})
    reference = copy.deepcopy(model)
    compiled = torch.compile(model, backend=backend)
    for _ in range(3):
        x = torch.randn(2)
        y = x.clone()
        assert_close((compiled(x), x, model.total), (reference(y), y, reference.total))


def test_a_write_that_would_show_through_a_weight_is_refused():
    model = Call(lambda self, x: self.total.add_(1) + x, {"total": torch.zeros(2)})
    with pytest.raises(poptile.Error, match=r"shares memory with `self\.total`"):
        torch.compile(model, backend=backend)(model.total[:1])


def test_a_number_that_is_read_and_then_written_is_refused():
    def function(x, step):
        y = x * step.item()
        step.add_(1)
        return y

    compiled = torch.compile(function, backend=backend, fullgraph=True)
    refused = pytest.raises(poptile.Error, match="writes to that tensor")
    with torch._dynamo.config.patch(capture_scalar_outputs=True), refused:
        compiled(torch.ones(2), torch.tensor(2))


def test_a_value_read_into_python_breaks_the_graph_and_stays_right():
    def function(x, y):
        return (x + 1) * y.item()

    compiled = torch.compile(function, backend=backend)
    for y in torch.tensor([2.0, 3.0, 4.0]):
        assert_close(compiled(torch.ones(2), y), function(torch.ones(2), y))


def test_views_stay_views_across_a_graph_break():
    def function(x):
        y = x + 1
        row, other_row, column = y[0], x[1], y.t()[1]
        torch._dynamo.graph_break()
        row.mul_(2)
        other_row.mul_(3)
        torch._dynamo.graph_break()
        return y + column, x * 1

    x = torch.randn(2, 2)
    y = x.clone()
    assert_close((torch.compile(function, backend=backend)(x), x), (function(y), y))


def test_a_refused_write_to_a_view_after_a_graph_break_has_the_users_names():
    def function(x, takes_view_late):
        table = x + 1
        row = None if takes_view_late else table[0]
        torch._dynamo.graph_break()
        (table[0] if takes_view_late else row).mul_(2)
        return table + 1

    compiled, x = torch.compile(function, backend=backend), torch.ones(2, 2)
    with pytest.raises(poptile.Error, match=r"changes `row` .* with `table`.* after the break"):
        compiled(x, False)
    assert_close(compiled(x, True), function(x, False))


def test_torch_cond():
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    compiled = torch.compile(function, backend=backend, fullgraph=True)
    x = torch.rand(3)
    assert_close((compiled(x), compiled(-x)), (x.sin(), x.cos()))


def test_gradients_are_refused_not_dropped():
    layer = nn.Linear(2, 2)
    compiled = torch.compile(lambda x: layer(x).relu(), backend=backend)
    loss = compiled(torch.ones(2)).mul_(2).sum() + layer.weight.sum()
    with pytest.raises(poptile.Error, match="inference only"):
        loss.backward()
    with torch.no_grad():
        assert not compiled(torch.ones(2)).requires_grad


def test_an_unsupported_op_is_refused_with_its_line():
    def function(x):
        return torch.special.airy_ai(x)

    with pytest.raises(poptile.Error, match=line_of(function, 1)):
        torch.compile(function, backend=backend)(torch.ones(2))


def test_an_executor_may_be_called_from_compiled_code():
    executor, x = poptile.inferenceModel(nn.Linear(2, 2)), torch.ones(2)
    assert_close(
        torch.compile(lambda x: executor(x + 1), backend="eager")(x), executor.model(x + 1)
    )


def test_an_unknown_setting_is_refused():
    with pytest.raises(Exception, match="does not take mode"):
        torch.compile(lambda x: x + 1, backend=backend, mode="max-autotune")(torch.ones(2))
