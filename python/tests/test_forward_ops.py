"""PopTorch's functions for use inside `forward`, other than control flow."""

import numpy as np
import poptile
import pytest
import torch
from capturing import Call, check, line_of, plain, refusal
from poptile import MatMulSerializationMode as Mode
from torch import nn


@pytest.mark.parametrize(("dim", "size", "step"), [(0, 2, 1), (-1, 5, 2)])
def test_dynamic_slice(dim, size, step):
    x = torch.randn(5, 8)
    executor = check(
        lambda x, start: poptile.dynamic_slice(x, dim, start, size, step),
        *[(x, torch.tensor([start])) for start in (0, 3)],
    )
    expected = x.index_select(dim, torch.arange(2, 2 + size, step))
    torch.testing.assert_close(executor(x, torch.tensor([2])), expected)


def test_dynamic_update():
    x, new = torch.randn(2, 6), torch.randn(2, 2)
    executor = check(
        lambda x, new, start: poptile.dynamic_update(x, new, 1, start, 2),
        *[(x, new, torch.tensor(start, dtype=torch.int32)) for start in (0, 4)],
    )
    expected = torch.cat([x[:, :1], new, x[:, 3:]], 1)
    torch.testing.assert_close(executor(x, new, torch.tensor(1, dtype=torch.int32)), expected)


@pytest.mark.parametrize("start", [-1, -3, 3])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, start: poptile.dynamic_slice(x, 0, start, 2, 1),
        lambda x, start: poptile.dynamic_slice(x, 0, start, 2, 2),
        lambda x, start: poptile.dynamic_update(x, x[:2], 0, start, 2),
    ],
)
def test_a_window_out_of_range_is_an_error(function, start):
    for run in (function, poptile.inferenceModel(plain(function))):
        with pytest.raises(poptile.Error, match="range"):
            run(torch.ones(4), torch.tensor(start))


@pytest.mark.parametrize("mode", list(Mode))
def test_serialized_matmul(mode):
    check(
        lambda a, b: poptile.serializedMatMul(a, b, mode, 2),
        (torch.randn(3, 4, 6), torch.randn(6, 8)),
    )


def test_nop():
    executor = check(lambda x: (poptile.nop(x).add_(1), x), torch.randn(3))
    assert "poptile.nop" in executor.stage("aten")


@pytest.mark.parametrize(("reduction", "expected"), [("sum", 4), ("mean", 2), ("none", [1, 3])])
def test_identity_loss(reduction, expected):
    x = torch.tensor([1.0, 3.0])
    assert check(lambda x: poptile.identity_loss(x, reduction), x)(x).tolist() == expected


def test_is_running_on_ipu():
    model = plain(lambda x: x + poptile.isRunningOnIpu())
    assert poptile.inferenceModel(model)(torch.zeros(())).item() == 1
    assert model(torch.zeros(())).item() == 0


def test_prints_come_in_order_on_every_call(capsys):
    def forward(x):
        y = x * 1
        poptile.ipu_print_tensor(y, "first")
        y += 1
        return poptile.for_loop(2, lambda y: poptile.ipu_print_tensor(y) * 2, [y])

    executor = poptile.inferenceModel(plain(forward))
    for run in (executor, executor, forward):
        assert run(torch.tensor([1]))[0].item() == 8
        assert capsys.readouterr().out == "first: tensor([1])\ntensor([2])\ntensor([4])\n"


def test_name_scopes_nest_with_modules():
    def inner(self, x):
        with poptile.NameScope("b"):
            return self.layer(x)

    def outer(self, x):
        with poptile.NameScope("a"):
            x = self.inner(x).sin()
        return x.cos()

    model = Call(outer, inner=Call(inner, layer=nn.Linear(2, 2)))
    lines = check(model, torch.randn(2)).stage("aten").splitlines()
    ends = {
        op: line.rpartition(")")[2]
        for op in ("linear", "sin", "cos")
        for line in lines
        if f"aten.{op}(" in line
    }
    assert "a.inner.b.layer" in ends["linear"]
    assert "@" in ends["sin"] and "inner" not in ends["sin"]
    assert "@" not in ends["cos"]


def test_attributes_are_on_exactly_the_ops_in_their_scope():
    def forward(x):
        x = x.exp()
        with poptile.Attribute(outline={"layer": "one"}):
            x = x.sin()
            with poptile.Attribute(outline={"layer": "two"}, other={"key": "value"}):
                x = x.cos()
        return x.tanh()

    lines = check(forward, torch.randn(3)).stage("ir").splitlines()
    sin, cos = [line for line in lines if "outline:layer" in line]
    assert "Sin" in sin and '"one"' in sin and "other:key" not in sin
    assert "Cos" in cos and '"two"' in cos and "other:key" in cos


def test_a_cpu_block_runs_on_the_host_with_each_calls_values():
    def on_host(x, *, scale):
        assert not poptile.isRunningOnIpu()
        return {"sorted": torch.from_numpy(np.sort(x.numpy())) * scale, "top": x.argmax()}

    def forward(self, x):
        first = self.block(x * 2, scale=3)
        return self.block(-first["sorted"], scale=1)["sorted"] + first["top"]

    check(Call(forward, block=poptile.CPU(on_host, "sort")), torch.randn(5), torch.randn(5))


def test_a_cpu_block_may_be_a_module_and_may_reject_zeros():
    def forward(self, x):
        factor = poptile.CPU(torch.linalg.cholesky, "factor")(x)
        return poptile.CPU(self.layer, "layer")(factor) + self.layer(x)

    check(Call(forward, layer=nn.Linear(2, 2)), torch.tensor([[2.0, 1.0], [1.0, 2.0]]))


def test_finding_a_cpu_blocks_types_leaves_buffers_alone():
    def forward(self, x):
        return poptile.CPU(lambda x: self.count.add_(1) * x.item(), "count")(x)

    model = Call(forward, {"count": torch.zeros(())})
    executor = poptile.inferenceModel(model)
    assert [executor(torch.tensor(3.0)).item() for _ in range(2)] == [3, 6]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[x > 0], "returned (f32[2]), but was compiled for (f32[0])"),
        (lambda x: x.add_(1), "writes to its argument"),
        (lambda x: x.sum().item(), "return a tensor"),
        (lambda x: x * (1 / x.sum().item()), "run on zeros"),
    ],
)
def test_bad_cpu_blocks(function, message):
    assert message in refusal(lambda x: poptile.CPU(function, "block")(x), torch.ones(2))


def test_an_exception_in_a_cpu_block_reaches_the_caller():
    block = poptile.CPU(lambda x: x * {0: 1, 1: 2}[x.item()], "look_up")
    executor = poptile.inferenceModel(plain(block))
    with pytest.raises(KeyError):
        executor(torch.tensor(5))
    assert executor(torch.tensor(1)).item() == 2


def test_names_without_effect():
    def forward(self, x):
        x = poptile.set_overlap_for_input(x, poptile.OverlapMode.NoOverlap)
        with poptile.MultiConv().availableMemoryProportions(0.5).cycleBackOff(0.1):
            y = self.conv(x) * self.conv(-x)
        return poptile.set_overlap_for_output(y, poptile.OverlapMode.NoOverlap)

    check(Call(forward, conv=nn.Conv1d(1, 2, 2)), torch.randn(1, 1, 4))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: poptile.set_available_memory(x, 1.3), "from 0 to 1"),
        (
            lambda x: poptile.custom_op([x], "Op", "domain", 1, [x]),
            "no op is registered as domain::Op",
        ),
        (lambda x: poptile.dynamic_slice(x, 1, torch.tensor(0), 1, 1), "has no axis 1"),
        (lambda x: poptile.dynamic_slice(x, 0, 0, 1, 1), "tensor of one integer"),
        (lambda x: poptile.dynamic_slice(x, 0, torch.tensor(0), 3, 1), "shorter than the size"),
        (lambda x: poptile.dynamic_update(x, x, 0, torch.tensor(0), 1), "the shape [1]"),
        (lambda x: poptile.serializedMatMul(x, x, "rows"), "MatMulSerializationMode"),
        (lambda x: poptile.identity_loss(x, "max"), "sum, mean or none"),
        (lambda x: poptile.Attribute(name={"key": 1}), "dict of strings"),
        (lambda x: poptile.NameScope(3), "must be a string"),
    ],
)
def test_bad_calls(function, message):
    error = refusal(function, torch.ones(2))
    assert message in error
    assert line_of(function) in error
