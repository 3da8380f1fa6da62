"""Loops and branches on the device."""

import poptile
import pytest
import torch
from capturing import Call, check, line_of, plain, refusal
from torch import nn

YES, NO = torch.tensor(True), torch.tensor(False)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_a_loop_carries_values_and_reads_what_is_outside(count):
    small, large = torch.randn(4), torch.randn(5, 4)

    def forward(self, x, y):
        outside = y * 2

        def body(a, b):
            fresh = torch.tensor([1.0, 2.0, 3.0, 4.0]).mul_(small)
            return self.layer(b).tanh() + outside + fresh, a + large[1]

        a, b = poptile.for_loop(count, body, [x, y])
        return a + small, self.layer(b) + large[0]

    check(Call(forward, layer=nn.Linear(4, 4)), (torch.randn(3, 4), torch.randn(3, 4)))


def test_a_loop_body_is_traced_and_compiled_once():
    traces = []

    def body(x):
        traces.append(None)
        return x + 1

    executor = poptile.inferenceModel(plain(lambda x: poptile.for_loop(1000, body, [x])))
    assert executor(torch.zeros(2))[0].tolist() == [1000, 1000]
    assert len(traces) == 1
    assert "Repeat" in executor.stage("ir")


def test_loops_and_branches_nest():
    def collatz(n, steps):
        (following,) = poptile.cond(n % 2 == 0, lambda n: n // 2, [n], lambda n: 3 * n + 1, [n])
        return poptile.cond(n == 1, lambda: (n, steps), [], lambda s: (following, s + 1), [steps])

    def forward(n):
        inner = lambda *state: poptile.for_loop(5, collatz, state)  # noqa: E731
        return poptile.for_loop(4, inner, [n, torch.zeros_like(n)])

    executor = check(forward, torch.tensor(7), torch.tensor(6))
    assert executor(torch.tensor(7))[1].item() == 16


@pytest.mark.parametrize("conditions", [(YES, NO), (torch.tensor([0.5]), torch.tensor([0.0]))])
def test_each_call_takes_its_own_branch(conditions):
    def forward(self, condition, x, y):
        return poptile.cond(condition, self.layer, [x], lambda a, b: a * b, [x, y])

    x, y = torch.randn(2, 3), torch.randn(3)
    executor = check(Call(forward, layer=nn.Linear(3, 3)), *[(c, x, y) for c in conditions])
    assert "If" in executor.stage("ir")


def test_the_branch_not_taken_does_not_run():
    def forward(x, index):
        return poptile.cond(index < 3, lambda: x.index_select(0, index), [], lambda: x[:1], [])

    check(forward, *[(torch.randn(3), torch.tensor([index])) for index in (1, 99)])


def test_results_are_new_tensors():
    def forward(condition, x):
        (y,) = poptile.cond(condition, lambda x: x, [x], torch.neg, [x])
        (z,) = poptile.for_loop(2, lambda x: x, [x])
        return y.add_(1), z.add_(2), x

    check(forward, (YES, torch.randn(2)), (NO, torch.randn(2)))


def test_a_python_condition_picks_its_branch_at_compile_time():
    executor = check(lambda x: poptile.cond(False, torch.sin, [x], torch.cos, [x]), torch.randn(2))
    assert "sin" not in executor.stage("aten")


def test_torch_cond():
    def forward(self, x):
        def then(x):
            return {"a": self.layer(x), "b": (x.contiguous().sin(),)}

        return torch.cond(x.sum() > 0, then, lambda x: {"a": -x, "b": (x.cos(),)}, (x,))

    model = Call(forward, layer=nn.Linear(3, 3))
    executor = poptile.inferenceModel(model)
    x = torch.rand(3)
    torch.testing.assert_close(executor(x), {"a": model.layer(x), "b": (x.sin(),)})
    torch.testing.assert_close(executor(-x), {"a": x, "b": (x.cos(),)})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: poptile.for_loop(2, torch.sum, [x]), "takes (f32[2]) but returns (f32[])"),
        (lambda x: poptile.for_loop(-1, torch.neg, [x]), "at least 0"),
        (lambda x: poptile.for_loop(x.sum().long(), torch.neg, [x]), "not a tensor"),
        (lambda x: poptile.for_loop(2, torch.neg, x), "list of tensors"),
        (lambda x: poptile.for_loop(2, lambda x: [1], [x]), "list of tensors"),
        (lambda x: poptile.for_loop(2, lambda x: x * x[0].item(), [x]), "into Python"),
        (lambda x: poptile.cond(x > 0, torch.neg, [x], torch.neg, [x]), "one element"),
        (lambda x: poptile.cond(x[0], torch.neg, [x], torch.sum, [x]), "the other (f32[])"),
        (lambda x: torch.cond(x[0] > 0, lambda: (x, 1), lambda: (x, 2)), "same structure"),
    ],
)
def test_bad_loops_and_branches(function, message):
    error = refusal(function, torch.ones(2))
    assert message in error
    assert line_of(function) in error


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x: x.add_(1),
        lambda self, x: self.buffer.add_(x),
        lambda self, x: self.small.add_(x),
        lambda self, x: self.large[:2].add_(x),
    ],
)
def test_a_body_may_not_write_to_what_it_did_not_make(body):
    def forward(self, x):
        return poptile.for_loop(2, lambda x: body(self, x), [x * 1])

    model = Call(forward, {"buffer": torch.ones(2)}, small=torch.ones(2), large=torch.ones(40))
    assert line_of(body) in refusal(model, torch.ones(2))


def test_a_tensor_may_not_escape_a_body():
    def forward(self, x):
        def body(x):
            self.count = self.count + 1
            return x

        return poptile.for_loop(3, body, [x])

    assert "used outside" in refusal(Call(forward, {"count": torch.zeros(())}), torch.ones(2))
