"""What cannot be captured is an error that says where, and what to do."""

import functools

import numpy as np
import poptile
import pytest
import torch
from capturing import Call, check, line_of, refusal
from torch import nn

READS = [
    lambda x, y: x * y.item(),
    lambda x, y: x if y > 0 else -x,
    lambda x, y: x * int(y),
    lambda x, y: x * float(y.sum()),
    lambda x, y: x * x.tolist()[0],
    lambda x, y: x * x.numpy()[0],
    lambda x, y: x * np.asarray(x)[0],
    lambda x, y: x.view(1, 3)[[0], y.long()],
    lambda x, y: torch.zeros(y.long()),
    lambda x, y: x * torch.equal(x, x),
    lambda x, y: x * torch.allclose(x, y),
    lambda x, y: x * (1.0 in x),
    lambda x, y: x * (x.data_ptr() == y.data_ptr()),
    lambda x, y: x * torch.tensor(1.0).add_(y).item(),
]


@pytest.mark.parametrize("function", READS)
def test_a_value_read_into_python(function):
    error = refusal(function, torch.ones(3), torch.tensor(2.0))
    assert line_of(function) in error
    assert "torch.where" in error
    assert "cond" in error


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x * self.a.item(),
        lambda self, x: x * self.others[0].tolist(),
        lambda self, x: x * torch.tensor([self.others[0], 1.0]),
        lambda self, x: torch.Tensor([self.others[0]]),
        lambda self, x: torch.Tensor([x[0]]),
        lambda self, x: torch.LongTensor([self.others[1]]),
        lambda self, x: torch.ones(3, 3)[[[self.others[1], 0], [0, 1]], :],
        lambda self, x: x * self.plain.add_(x[0]).item(),
    ],
)
def test_a_weight_or_a_changed_constant_read_into_python(function):
    buffers = {"a": torch.tensor(2.0), "b": torch.tensor(1)}
    model = Call(function, buffers, others=list(buffers.values()), plain=torch.tensor(1.0))
    assert line_of(function) in refusal(model, torch.ones(2))


def test_a_refusal_stands_even_if_the_model_catches_it():
    def forward(x):
        try:
            return x * x.item()
        except Exception:
            return x

    assert line_of(forward, 2) in refusal(forward, torch.ones(1))


def test_all_unsupported_ops_are_in_one_error():
    def forward(x):
        y = torch.special.airy_ai(x) + 1
        return torch.linalg.pinv(y).relu()

    error = refusal(forward, torch.eye(2))
    for part in ["airy_ai", line_of(forward, 1), "linalg_pinv", line_of(forward, 2)]:
        assert part in error


def _grow(self, x):
    self.a = torch.cat([self.a, x])
    return self.a


def _create(self, x):
    self.none = x if self.none is None else self.none + x
    return self.none


def _set_data(self, x):
    self.a.data = x
    return self.a


def _share(self, x):
    self.b = self.a.add_(x)
    return x


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (_grow, "`a` from f32[2] to f32[4]"),
        (_create, "creates the weight `none`"),
        (_set_data, "use `.data.copy_`"),
        (_share, "`a` and `b` share memory"),
        (lambda self, x: self.a.add_(1) + self.view, "shares memory with `view`"),
        (lambda self, x: x.to("meta"), "device `meta`"),
        (lambda self, x: x.to(torch.float8_e8m0fnu), "is not supported"),
        (lambda self, x: x.sum().backward(), "backward cannot be called"),
        (lambda self, x: (each for each in x), "cannot be copied"),
    ],
)
def test_what_the_device_cannot_follow(forward, message):
    a = torch.ones(2)
    model = Call(forward, buffers={"a": a, "b": torch.ones(2), "none": None}, view=a[1:])
    assert message in refusal(model, torch.ones(2))


def test_a_generator_of_the_users():
    generator = torch.Generator()
    assert "enerator" in refusal(lambda x: x + torch.rand(2, generator=generator), torch.ones(2))


def test_a_lazy_module():
    assert "once on the CPU" in refusal(nn.LazyLinear(2), torch.ones(2))


def test_a_tensor_kept_from_an_earlier_capture():
    ones = functools.cache(lambda: torch.ones(2))

    def forward(x):
        return x + ones() + x.item()

    refusal(forward, torch.ones(1))
    assert "earlier" in refusal(forward, torch.ones(1))


def test_an_output_larger_than_the_chip():
    error = refusal(lambda x: x.expand(2**20, 2**10) + 1, torch.ones(2**10))
    assert "1048576" in error


@pytest.mark.parametrize(
    ("x", "message"),
    [(torch.ones(2, 3).T, "not contiguous"), (torch.ones(4, 2)[1:], "does not start its storage")],
)
def test_memory_that_the_device_lays_out_otherwise(x, message):
    model = check(lambda x: x.as_strided((2, 2), (1, 2), 1), torch.randn(3, 2))
    with pytest.raises(poptile.Error, match=message):
        model(x)


def test_an_offset_into_the_storage_around_a_buffer():
    model = Call(lambda self: self.a.as_strided((2,), (1,), 0), {"a": torch.arange(4.0)[1:]})
    assert "`a` does not start its storage" in refusal(model)
