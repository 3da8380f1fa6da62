import dataclasses
import threading
from collections import OrderedDict, deque, namedtuple
from types import MappingProxyType, SimpleNamespace

import poptile
import pytest
import torch
from small_models import RunningTotal, on_device
from torch.testing import assert_close
from transformers import BatchEncoding

Pair = namedtuple("Pair", "a b")


class AttributeDict(dict):
    def __init__(self, a, b):
        super().__init__(a=a, b=b)
        self.__dict__ = self


@dataclasses.dataclass(frozen=True)
class Record:
    a: torch.Tensor
    b: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda a, b: (a, [None, (b, "text")]), lambda s: (s[0], s[1][1][0])),
        (lambda a, b: {"a": a, 7: {"b": b}}, lambda s: (s["a"], s[7]["b"])),
        (lambda a, b: OrderedDict(a=a, b=b), lambda s: s.values()),
        (lambda a, b: MappingProxyType({"a": a, "b": b}), lambda s: s.values()),
        (lambda a, b: BatchEncoding({"a": a, "b": b}), lambda s: (s.a, s["b"])),
        (Pair, lambda s: (s.a, s.b)),
        (AttributeDict, lambda s: (s.a, s["b"])),
        (Record, lambda s: (s.a, s.b)),
        (lambda a, b: SimpleNamespace(a=a, b=b), lambda s: (s.a, s.b)),
    ],
)
def test_tensors_in_containers_are_inputs(pack, unpack):
    def forward(batch):
        a, b = unpack(batch)
        return a - 2 * b

    model = on_device(forward)
    for _ in range(2):
        a, b = torch.randn(2, 3)
        batch = pack(a, b)
        assert_close(model(batch), a - 2 * b)
        assert [id(tensor) for tensor in unpack(batch)] == [id(a), id(b)]


def test_a_call_may_be_spelt_in_any_way():
    model = on_device(lambda x, y, mask=None, *, scale=3: (x - y) * scale)
    x, y = torch.randn(2, 4)
    for result in model(x, y), model(y=y, x=x), model(x, y, None), model(x, scale=3, y=y):
        assert_close(result, (x - y) * 3)


def test_an_optional_tensor_may_not_come_or_go():
    x = torch.ones(2)
    for first, second, message in [((x,), (x, x), "without it"), ((x, x), (x, None), "missing")]:
        model = on_device(lambda x, mask=None: x + 1 if mask is None else x * mask)
        model(*first)
        with pytest.raises(poptile.Error, match=f"mask: compiled .*{message}"):
            model(*second)


def test_inputs_are_named_after_parameters():
    model = on_device(lambda ids, *rest, **more: ids + rest[0] * more["extra"]["mask"])
    x, y, z = torch.randn(3, 2)
    assert_close(model(x, y, extra={"mask": z}), x + y * z)
    assert all(name in model.stage("aten") for name in ("ids", "rest", "extra", "mask"))


def test_reordered_keywords_are_not_mixed_up():
    model = on_device(lambda **named: named["a"] - named["b"])
    a, b = torch.randn(2, 3)
    model(a=a, b=b)
    with pytest.raises(poptile.Error, match="the order a, b, but got b, a"):
        model(b=b, a=a)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (torch.ones(4, 3), torch.ones(2, 3), r"y: compiled for .*\[4, 3\].* but got .*\[2, 3\]"),
        (torch.ones(1), torch.ones(1).long(), "compiled for .*float32.* but got .*int64"),
        (torch.ones(1), None, "compiled for a tensor .* but got None"),
        ([1], (1,), r"compiled for a list with \[0\], but got a tuple"),
        ({"a": 1}, {"b": 1}, r"\['a'\], but got a dict with \['b'\]"),
        (1, 2, "compiled for 1, but got 2"),
        (1, True, "compiled for 1, but got True"),
        (0.0, -0.0, "compiled for 0.0, but got -0.0"),
        (torch.float32, torch.int32, "torch.float32, but got torch.int32"),
        (torch.relu, torch.tanh, "y: compiled for"),
    ],
)
def test_another_signature_is_refused_with_both_and_the_ways_out(first, second, message):
    model = on_device(lambda x, y: x + 1)
    x = torch.ones(2)
    model(x, first)
    with pytest.raises(poptile.Error, match=message) as caught:
        model(x, second)
    assert "recompilePerShape" in caught.value.message
    assert_close(model(x, first), x + 1)


def test_an_object_changed_in_place_is_not_frozen_silently():
    class Config:
        scale = None

    config, x = Config(), torch.ones(2)
    config.scale = 2
    model = on_device(lambda x, config: x * config.scale)
    for _ in range(2):
        assert_close(model(x, config), x * 2)
    config.scale = 3
    with pytest.raises(poptile.Error, match="but got a changed one"):
        model(x, config)


def test_arguments_that_cannot_be_followed_are_refused():
    class Holder:
        def __init__(self):
            self.tensors = deque([torch.ones(1)])

    tagged = OrderedDict()
    tagged.mask = torch.ones(1)
    loop = []
    loop.append(loop)
    model = on_device(lambda x: x)
    for argument, message in [
        (Holder(), "holds tensors.*registerCustomArgParser"),
        (threading.Lock(), "cannot be checked"),
        (tagged, "would keep its first value"),
        (loop, "contains itself"),
        (torch.ones(2, device="meta"), "meta"),
    ]:
        with pytest.raises(poptile.Error, match=message):
            model(argument)


def scaled_class(reconstruct):
    class Scaled:
        def __init__(self, tensor, scale):
            self.tensor, self.scale = tensor, scale

    class Parser(poptile.ICustomArgParser):
        def yieldTensors(self, struct):
            yield struct.tensor

        def reconstruct(self, original, tensors):
            return reconstruct(original, tensors)

    poptile.registerCustomArgParser(Scaled, Parser())
    return Scaled


def test_a_custom_parser():
    scaled = scaled_class(lambda old, tensors: type(old)(next(tensors), old.scale))
    model = on_device(lambda items: items[0].tensor * items[0].scale + items[1])
    for x, y in torch.randn(2, 2, 3):
        assert_close(model([scaled(x, 2), y]), x * 2 + y)
    with pytest.raises(poptile.Error, match=r"items\[0\]: compiled for a Scaled"):
        model([scaled(x, 3), y])


def test_a_parser_that_leaves_a_tensor_in_is_refused():
    scaled = scaled_class(lambda old, tensors: type(old)(next(tensors), old.scale))
    with pytest.raises(poptile.Error, match="must yield every tensor"):
        on_device(lambda s: s.tensor * s.scale)(scaled(torch.ones(2), torch.ones(2)))


@pytest.mark.parametrize("iterations", [1, 2])
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.t(), lambda t: t[:, 1::2]])
def test_an_input_changed_in_place_is_written_back(view, iterations):
    model = on_device(lambda x: x.mul_(2) + 1, poptile.Options().deviceIterations(iterations))
    ours = torch.randn(4, 6)
    theirs = ours.clone()
    for _ in range(2):
        assert_close(model(view(ours)), view(theirs).mul_(2) + 1)
        assert_close(ours, theirs)


def test_a_changed_input_that_shares_memory_is_refused_before_the_run():
    class Model(RunningTotal):
        def forward(self, x, y):
            return super().forward(x.add_(1) + y)

    model, x = poptile.inferenceModel(Model()), torch.zeros(6)
    with pytest.raises(poptile.Error, match="`x` in place, but it shares memory with `y`"):
        model(x[:3], x[2:5])
    assert_close(model(x[:3], x[3:]), Model()(torch.zeros(3), torch.zeros(3)))


def test_a_changed_input_that_is_expanded_is_refused():
    with pytest.raises(poptile.Error, match="in place"):
        on_device(lambda x: x.add_(1))(torch.zeros(1).expand(3))


def test_strides_may_change_unless_the_input_is_written_to():
    x = torch.randn(3, 3)
    reader = on_device(lambda x, y: x - 2 * y)
    reader(x, x)
    assert_close(reader(x.t(), x), x.t() - 2 * x)
    writer = on_device(lambda x: x.contiguous().add_(1))
    writer(x)
    with pytest.raises(poptile.Error, match="compiled for a contiguous tensor"):
        writer(x.t())
