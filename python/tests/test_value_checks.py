"""A value that is read only to decide whether to raise becomes a check on the tiles."""

import contextlib
import logging
import math

import poptile
import pytest
import torch
import torch.nn.functional as F
from capturing import Call, check, plain, refusal
from gradient_checks import check_training
from poptile._backend import backend

GOOD, BAD = torch.tensor([0.25, 0.5, 1.0]), torch.tensor([0.25, -0.5, 1.0])

# pytest rewrites each `assert` in this file. These stay as Python compiles them.
PLAIN = """
def require(holds, what="x"):
    if not holds:
        raise ValueError(f"{what} is wrong")

def fail(text):
    raise KeyError(text)

def is_valid(x):
    return bool((x > 0).all())

def forward(x):
    name = "x"
    {}
    return x * 2
"""


def model_with(statement):
    variables = {"torch": torch, "math": math, "contextlib": contextlib, "logging": logging}
    source = PLAIN.replace("{}", statement.replace("\n", "\n    "))
    exec(compile(source, "model.py", "exec"), variables)
    return variables["forward"]


def failure(executor, *arguments):
    with pytest.raises(poptile.Error) as caught:
        executor(*arguments)
    assert caught.value.type == "poplar_application_runtime_error"
    return caught.value


@pytest.mark.parametrize(
    "statement",
    [
        "if not (x > 0).all(): raise ValueError('negative')",
        "if (x < 0).any(): raise ValueError(f'{name!r} of {tuple(x.shape)}, {x.size(0):03}')",
        "if (x < 0).any() or x.isnan().any(): raise ValueError('%s is %d' % (name, 3))",
        "if (x < 0).sum(): raise ValueError('{} is {how}'.format(name, how='bad') + '!')",
        "if (x > 0).all(): x = x + 1\nelse: raise ValueError('negative')",
        "if (x < 0).any() and name == 'x': raise ValueError('negative')",
        "if (x < 0).any():\n  text = 'in ' + name\n  raise ValueError(text)",
        "if (x < 0).any(): fail(1 * 2)",
        "assert (x > 0).all(), 'negative'",
        "assert x.min() >= 0 and x.max() <= 1",
        "assert 0 <= x[1] <= 1",
        "assert not torch.isnan(x.log()).any()",
        "assert torch.allclose(x, x.abs(), atol=1e-3), name",
        "assert x.equal(x.abs()) is True",
        "assert all(part > 0 for part in x)",
        "assert torch._is_all_true(x > 0)",
        "assert not torch._is_any_true(x < 0)",
        "assert is_valid(x), 'negative'",
        "same = torch.equal(x, x.abs())\ny = x + 1\nassert same",
        "assert (x > 0).all().item()",
        "assert x.prod().item() > 0",
        "assert 0 == (x < 0).sum().item() % 2",
        "assert abs(x.sum().item() - x.abs().sum().item()) / 2 < 1e-3",
        "low = x.min().item()\nx.abs_()\nassert isinstance(low, float) and low > 0",
        "assert x.min().item() > 0.25 - 1e-12",
        "require((x > 0).all())",
        "require(x.min().item() > 0, what='the least')",
        "torch._check(x.min().item() > 0, lambda: f'{name} is negative')",
        "torch._check_value(bool(x.min() > 0), lambda: 'negative')",
        "torch._check_tensor_all(x > 0, lambda: 'negative')",
        "torch._assert((x > 0).all(), 'negative')",
        "with torch.no_grad(), contextlib.nullcontext(): assert x.min() > 0",
        "try: assert x.min() > 0\nexcept (KeyError, TypeError): pass\nfinally: name = None",
    ],
)
def test_a_check_is_made_in_every_call(statement):
    forward = model_with(statement)
    executor = poptile.inferenceModel(plain(forward))
    with pytest.raises((AssertionError, ValueError, KeyError, RuntimeError)) as eager:
        forward(BAD.clone())
    error = failure(executor, BAD.clone())
    assert error.message.startswith(eager.type.__name__)
    assert eager.type is KeyError or error.message.endswith(str(eager.value))
    assert "model.py:" in error.location
    torch.testing.assert_close(executor(GOOD.clone()), forward(GOOD.clone()))


@pytest.mark.parametrize(
    "statement",
    [
        "if (x < 0).any(): x = -x",
        "if (x < 0).any(): return x",
        "if (x < 0).any() and name == 'y': raise ValueError",
        "assert x[0] > 0 or x[1] > 0",
        "if (x < 0).any(): print('negative'); raise ValueError",
        "if (x < 0).any(): logging.error('negative'); raise ValueError",
        "if (x < 0).any(): forward.failed = True; raise ValueError",
        "if (x < 0).any(): x += 1; raise ValueError",
        "if (x < 0).any(): raise ValueError(x.zero_())",
        "try: assert x.min() > 0\nexcept AssertionError: x = -x",
        "try: require(x.min() > 0)\nexcept (KeyError, Exception): x = -x",
        "try: require(x.min().item() > 0)\nexcept: x = -x",
        "try:\n  try: assert x.min() > 0\n  except KeyError: pass\nexcept Exception: pass",
        "try: assert x.min() > 0\nfinally: return x",
        "with contextlib.suppress(AssertionError): assert x.min() > 0",
        "with contextlib.suppress(ValueError), torch.no_grad(): require(x.min() > 0)",
        "with contextlib.ExitStack(): assert x.min() > 0",
        "assert max(x[0], x[1]) is not None",
        "assert any(part > 0 for part in x)",
        "assert [x[0].item(), x[1].item()] != [0, 0]",
        "if (x[0].item(), x[1].item()) == (0, 0): raise ValueError",
        "low = x.min().item()\nassert low > 0\nx = x * low",
        "low = x.min().item()\nassert low > 0\nx = torch.full((3,), low)",
        "low = x.min().item()\nassert low > 0\nx = x * math.exp(low)",
        "low = x.min().item()\nassert low > 0\nreturn x, low",
        "x = x * (type(x[0].item()) is float)",
        "while (x < 0).any(): x = x + 1",
    ],
)
def test_a_value_that_decides_more_is_refused(statement, capsys):
    error = refusal(model_with(statement), GOOD)
    assert "reads a tensor's value" in error
    assert "model.py:" in error
    assert not capsys.readouterr().out


def test_an_assert_that_pytest_has_rewritten():
    def forward(x):
        assert x.min() >= 0 and x.max().item() <= 1, "out of range"
        return x + 1

    executor = check(forward, GOOD)
    for x in BAD, GOOD * 2:
        error = failure(executor, x)
        assert "out of range" in error.message
        assert f"test_value_checks.py:{forward.__code__.co_firstlineno + 1}" in error.location


def test_a_message_names_the_values_that_it_would_show():
    forward = model_with("assert x.min() > 0, f'{name} has {x.min().item():.2f} in {x}'")
    error = failure(poptile.inferenceModel(plain(forward)), BAD)
    assert error.message == "AssertionError: x has {x.min().item()} in {x}"


def test_the_managers_of_the_model_are_looked_into():
    @contextlib.contextmanager
    def manager(kind):
        try:
            yield
        finally:
            pass

    @contextlib.contextmanager
    def forgiving(kind):
        with contextlib.suppress(kind):
            yield

    def forward(self, x):
        with self.manager(AssertionError):
            assert x.min() > 0
        return x + 1

    failure(check(Call(forward, manager=manager), GOOD), BAD)
    assert "reads a tensor's value" in refusal(Call(forward, manager=forgiving), GOOD)


def test_a_setting_that_decides_with_the_value_is_guarded():
    def forward(self, x):
        if (x < 0).any() and self.is_strict:
            raise ValueError("negative")
        return x + 1

    model = Call(forward, is_strict=True)
    executor = check(model, GOOD)
    model.is_strict = False
    with pytest.raises(poptile.Error, match="reads a tensor's value"):
        executor(BAD)


def test_checks_in_loops_and_branches():
    positive = model_with("assert x.min() > 0, 'negative'")

    def looping(x):
        return poptile.for_loop(3, lambda x: positive(x) / 2 - 0.1, [x])

    assert "negative" in failure(check(looping, GOOD), GOOD - 0.1).message

    def branching(x):
        return poptile.cond(x[0] > 0, positive, [x], torch.neg, [x])

    assert "negative" in failure(check(branching, GOOD, -GOOD), BAD).message


def test_a_check_in_training():
    def forward(self, x):
        y = self.a(x)
        assert y.isfinite().all() and y.abs().max().item() < 100, "diverged"
        return self.b(y)

    check_training(forward)


def test_a_failed_check_leaves_the_weights():
    def forward(self, x):
        assert x.min() > 0
        return poptile.identity_loss(self.layer(x), "sum")

    model = Call(forward, layer=torch.nn.Linear(3, 1))
    executor, before = poptile.trainingModel(model), model.layer.weight.clone()
    failure(executor, BAD)
    assert torch.equal(model.layer.weight, before)


def test_a_check_within_pytorch():
    x, target, variance = torch.rand(3, 4)
    executor = check(F.gaussian_nll_loss, (x, target, variance))
    assert "var has negative" in failure(executor, x, target, -variance).message


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("assert (x > 0).all(), 'negative'", "negative"),
        ("torch._check(0 < x.min().item() * 2)", "assertion failed"),
    ],
)
def test_a_check_under_torch_compile(statement, message):
    compiled = torch.compile(model_with(statement), backend=backend, fullgraph=True)
    torch.testing.assert_close(compiled(GOOD), GOOD * 2)
    assert message in failure(compiled, BAD).message
