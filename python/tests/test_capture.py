"""What real model code does, against PyTorch on the CPU."""

import collections
import copy
import dataclasses
import warnings

import numpy as np
import poptile
import pytest
import torch
import torch.nn.functional as F
from capturing import Call, check, line_of, plain
from torch import nn


def test_ops_stay_whole_and_know_their_module():
    def forward(self, x):
        x = self.block(x)
        return F.scaled_dot_product_attention(x, x, x)

    model = Call(forward, block=nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))
    executor = check(model, torch.randn(1, 2, 3, 4))
    lines = executor.stage("aten").splitlines()
    for op, scope in [("linear", "block.0"), ("layer_norm", "block.1")]:
        (line,) = [line for line in lines if f"aten.{op}(" in line]
        assert scope in line.rpartition(")")[2]
    assert sum("aten.scaled_dot_product_attention(" in line for line in lines) == 1
    sources = {op["source"] for op in executor.report()["ops"]}
    assert {line_of(forward, 1), line_of(forward, 2)} <= sources


def test_no_arithmetic_runs_on_the_host():
    # Four terabytes, if any tensor were real.
    model = plain(lambda x: x[:1, :1] + torch.ones(10**6, 10**6).exp().shape[0])
    assert poptile.inferenceModel(model)(torch.ones(2, 2)).item() == 10**6 + 1


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(True)), (1, 2, 5, 5)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 3, 8)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), (2, 4)),
        (lambda: nn.Conv2d(2, 3, 3).to(memory_format=torch.channels_last), (1, 2, 5, 5)),
        (lambda: nn.Sequential(torch.compile(nn.Linear(4, 3), backend="eager")), (2, 4)),
        (nn.Identity, (2, 0)),
    ],
)
def test_layers(make, shape):
    check(make(), torch.randn(shape))


def test_a_transformer_with_masks():
    def forward(self, x, mask, padding):
        return self.transformer(x, x, tgt_mask=mask, src_key_padding_mask=padding)

    model = Call(forward, transformer=nn.Transformer(8, 2, 1, 1, 16, batch_first=True)).eval()
    executor = poptile.inferenceModel(model)
    x, padding = torch.randn(1, 3, 8), torch.tensor([[False, False, True]])
    for mask in (nn.Transformer.generate_square_subsequent_mask(3), torch.randn(3, 3)):
        # With gradients on, PyTorch leaves its fast path too.
        torch.testing.assert_close(executor(x, mask, padding), model(x, mask, padding))
    assert torch.backends.mha.get_fastpath_enabled()


GRAPH_MAKERS = {"export": lambda model, x: torch.export.export(model, (x,)).module()}
# PyTorch 2.16 has no `torch.jit.trace`.
if hasattr(torch.jit, "trace"):
    GRAPH_MAKERS["torchscript"] = torch.jit.trace


@pytest.mark.parametrize("kind", GRAPH_MAKERS)
def test_a_module_that_is_already_a_graph(kind):
    x = torch.randn(2, 3)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = GRAPH_MAKERS[kind](nn.Sequential(nn.Linear(3, 3), nn.ReLU()), x)
    executor = poptile.inferenceModel(model)
    torch.testing.assert_close(executor(x), model(x))
    assert "0.weight" in executor.stage("aten")


def test_weight_norm_as_a_hook():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        model = nn.utils.weight_norm(nn.Conv1d(2, 3, 2))
    model.weight_g.data.mul_(2)
    expected = model.weight.detach() * 2
    poptile.inferenceModel(model)(torch.randn(1, 2, 4))
    torch.testing.assert_close(model.weight, expected)
    check(model, torch.randn(1, 2, 4))


@pytest.mark.parametrize("through_data", [False, True])
def test_tied_weights_are_one_weight(through_data):
    model = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 16, bias=False))
    if through_data:
        model[1].weight.data = model[0].weight.data
    else:
        model[1].weight = model[0].weight
    stage = check(model, torch.tensor([[1, 5, 15]])).stage("aten")
    assert "0.weight" in stage
    assert "1.weight" not in stage


def test_a_weight_reached_another_way_is_still_that_weight():
    layer = nn.Linear(3, 3)
    weight = layer.weight
    model = Call(lambda self, x: self.layer(x) @ weight.t(), layer=layer)
    x = torch.randn(2, 3)
    executor = check(model, x)
    layer.weight.data.mul_(2)
    torch.testing.assert_close(executor(x), model(x))


def test_an_argument_may_have_the_name_of_a_weight():
    class Model(nn.Linear):
        def forward(self, weight):
            return weight @ self.weight

    check(Model(3, 3), torch.randn(2, 3))


@pytest.mark.parametrize("size", [3, 40])
def test_tensors_made_or_closed_over(size):
    outer = torch.randn(size)

    def forward(self, x):
        made = torch.tensor([0.5] * size) + torch.from_numpy(np.arange(size, dtype=np.float32))
        made += x
        return made * outer + self.plain[:, 0] + torch.arange(size), outer

    check(Call(forward, plain=torch.randn(2, size).t()), torch.randn(size), torch.randn(size))


def test_a_constant_may_be_read():
    def forward(self, x):
        scale = self.scale.item() * float(torch.tensor(3.0)) * self.sizes.numpy()[0].item()
        return x.reshape(self.sizes.tolist()) * scale + torch.tensor([self.scale, 1.0])

    check(Call(forward, scale=torch.tensor(2.0), sizes=torch.tensor([3, 2])), torch.randn(6))


def _add_in_place(self, x):
    self.a += x
    self.b[1:] = self.a[:2]
    return self.a * self.b


def _add_through_data(self, x):
    self.a.data += x
    self.b.data.mul_(2)
    return self.a + self.b


def _reassign(self, x):
    old = self.a
    self.a = self.a + x
    return old, self.a


def _swap(self, x):
    self.a, self.b = self.b, self.a * x
    return self.a - self.b


def _register(self, x):
    result = x - self.a
    self.register_buffer("a", x * 1)
    return result


@pytest.mark.parametrize("forward", [_add_in_place, _add_through_data, _reassign, _swap, _register])
def test_buffers_keep_their_state_between_calls(forward):
    model = Call(forward, buffers={"a": torch.randn(3), "b": torch.randn(3)})
    check(model, *torch.randn(3, 3).clone())


def test_inputs_changed_in_place():
    def forward(x, y):
        x[0] = 7.0
        x.t()[1].mul_(y)
        return y + 1

    check(forward, (torch.randn(2, 2), torch.randn(2)))


def test_a_write_to_the_contiguous_copy_of_an_input_does_not_reach_it():
    x = torch.randn(3, 2).t()
    before = x.clone()
    try:
        result = poptile.inferenceModel(plain(lambda x: x.contiguous().add_(1)))(x)
    except poptile.Error as error:
        assert "strides" in str(error)
    else:
        torch.testing.assert_close(result, before + 1)
    torch.testing.assert_close(x, before)
    check(lambda x: x.contiguous().view(-1) * x.reshape(-1), x)


def test_changes_of_shape_in_place():
    check(
        lambda x: (x * 2).unsqueeze_(0).transpose_(1, 2) + copy.deepcopy(x).t(), torch.randn(2, 3)
    )


def test_grad_modes_and_custom_functions():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

    def forward(self, x):
        with torch.enable_grad():
            y = Double.apply(self.layer(x))
        with torch.inference_mode():
            return y + self.layer.weight[0] + self.plain[1]

    check(Call(forward, layer=nn.Linear(3, 3), plain=torch.randn(2, 3)), torch.randn(2, 3))


def test_autocast_within_forward():
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.layer(x)

    check(Call(forward, layer=nn.Linear(3, 3)), torch.randn(2, 3))


def test_outputs_keep_their_structure():
    Pair = collections.namedtuple("Pair", "first second")

    @dataclasses.dataclass
    class Result:
        value: torch.Tensor
        rest: dict

    class Box:
        def __init__(self, item):
            self.item = item

    def forward(x):
        y = x + 1
        return Result(y, {"pair": Pair(x, [None, 3, "a"]), "box": Box(y), "max": x.max(0)}), x.shape

    executor = poptile.inferenceModel(plain(forward))
    x = torch.randn(3, 2)
    earlier, _ = executor(x * 2)
    result, shape = executor(x)
    assert (type(result), type(result.rest["pair"]), shape) == (Result, Pair, x.shape)
    assert result.rest["pair"].second == [None, 3, "a"]
    assert result.rest["box"].item is result.value
    torch.testing.assert_close(result.rest["max"].indices, x.argmax(0))
    torch.testing.assert_close((result.value, earlier.value), (x + 1, x * 2 + 1))


@pytest.mark.parametrize("fails", [False, True])
def test_a_compile_leaves_the_module_as_it_was(fails):
    class Cache:
        last = None

    def forward(self, x):
        self.last = self.layer(x)
        self.history["all"].append(x)
        self.cache.last = x
        self.count += 1
        if fails:
            raise KeyError("mine")
        return self.last

    model = Call(forward, layer=nn.Linear(2, 2), history={"all": []}, cache=Cache(), count=0)
    weight = model.layer.weight
    executor = poptile.inferenceModel(model)
    if fails:
        with pytest.raises(KeyError, match="mine"):
            executor(torch.ones(2))
    else:
        executor.compile(torch.ones(2))
    assert model.layer.weight is weight
    assert (model.history, model.cache.last, model.count) == ({"all": []}, None, 0)
    assert not hasattr(model, "last")
    assert type(torch.ones(2) + 1) is torch.Tensor


def test_nan_to_num():
    layer = nn.Linear(1, 2)
    x = torch.tensor([[float("nan")], [float("inf")], [-float("inf")], [1.0]])
    check(Call(lambda self, x: self.layer(x).nan_to_num(), layer=layer), x)


def test_average_pooling_at_the_edges():
    pool = nn.AvgPool2d(3, stride=2, padding=1, ceil_mode=True, count_include_pad=True)
    check(pool, torch.arange(16.0).reshape(1, 1, 4, 4))
