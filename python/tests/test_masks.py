"""Shapes that depend on data, against eager PyTorch."""

import copy
import re

import poptile
import pytest
import torch
import torch.nn.functional as F
from capturing import Call, check, line_of, plain, refusal
from masked_programs import MASKS, PROGRAMS, inputs
from torch import nn
from torch.utils import _pytree as pytree

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

WITHOUT_GRADIENTS = {"nonzero", "unique", "unique rows", "consecutive", "bincount", "truths"}
WITHOUT_GRADIENTS |= {"searched", "as an index", "sized"}


@pytest.mark.parametrize("name", PROGRAMS)
def test_results(name):
    check(PROGRAMS[name], *map(inputs, MASKS))


class Shifted(nn.Module):
    """A weighted sum of what a program makes of `x` times a parameter, plus another."""

    def __init__(self, program):
        super().__init__()
        self.program = program
        self.scale, self.shift = nn.Parameter(torch.ones(())), nn.Parameter(torch.zeros(6, 4))

    def forward(self, x, mask, labels):
        results = pytree.tree_leaves(self.program(x + self.shift, mask, labels))
        floats = [(y * self.scale).flatten() for y in results if y.is_floating_point()]
        terms = [(y * torch.arange(1, y.shape[0] + 1).sqrt()).sum() for y in floats]
        return poptile.identity_loss(sum(terms), "none")


def gradients_of(model, options, *arguments):
    names = [name for name, _ in model.named_parameters()]
    for name in names:
        options.anchorTensor(name, f"Gradient___{name}")
    executor = poptile.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=0.0))
    for each in arguments:
        eager = copy.deepcopy(model)
        expected = eager(*each)
        torch.testing.assert_close(executor(*each), expected, equal_nan=True, rtol=1e-4, atol=1e-5)
        wanted = torch.autograd.grad(expected, list(eager.parameters()), materialize_grads=True)
        found = tuple(executor.getAnchoredTensor(name) for name in names)
        torch.testing.assert_close(found, wanted, equal_nan=True, rtol=1e-4, atol=1e-5)
        model.load_state_dict(eager.state_dict())


@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() - WITHOUT_GRADIENTS))
def test_gradients(name):
    gradients_of(Shifted(PROGRAMS[name]), poptile.Options(), *map(inputs, MASKS))


class MaskedLoss(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.layer, self.loss = nn.Linear(4, 4), loss

    def forward(self, x, mask, labels):
        return self.loss(self.layer(x)[mask], labels[mask])


LOSSES = {
    "classes": F.cross_entropy,
    "squares": lambda y, labels: F.mse_loss(y[:, 0], labels.float()),
    "logits": lambda y, labels: F.binary_cross_entropy_with_logits(y[:, 0], labels / 3),
    "summed": lambda y, labels: F.huber_loss(y.sum(1), labels.float(), reduction="sum"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_masked_loss_is_the_objective(name):
    """With an empty mask the mean is NaN, as in PyTorch, and every gradient is 0."""
    calls = [inputs(mask, is_clean=True) for mask in MASKS]
    gradients_of(MaskedLoss(LOSSES[name]), poptile.Options(), *calls)


def test_a_target_of_a_fixed_size():
    executor = check(lambda x, mask, _: F.mse_loss(x[mask], torch.ones(4, 4)), inputs(MASKS[0]))
    with pytest.raises(poptile.Error, match="two sizes to be equal"):
        executor(*inputs(MASKS[2]))


def test_padding_raises_no_floating_point_exception():
    def forward(self, x, mask, labels):
        y = self.layer(x[mask])
        z = (y.square() + 1).log() / y.abs().sum() + y.sigmoid().logit() + (y.exp() + 1).acosh()
        z = z.softmax(0) + 3 / (labels[mask] + 1)[:, None] + F.layer_norm(y, [4])
        return poptile.identity_loss(z.square(), "sum")

    options = poptile.Options()
    options.Precision.enableFloatingPointExceptions(True)
    gradients_of(Call(forward, layer=nn.Linear(4, 4)), options, *map(inputs, MASKS))


def test_batch_norm_counts_only_the_selected_rows():
    model = Call(lambda self, x, mask, _: self.norm(x[mask]), norm=nn.BatchNorm1d(4)).train()
    eager, executor = copy.deepcopy(model), poptile.inferenceModel(model)
    for mask in [*MASKS[:3], MASKS[4]]:
        arguments = inputs(mask)
        torch.testing.assert_close(executor(*arguments), eager(*arguments), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(model.state_dict(), eager.state_dict())
    with pytest.raises(poptile.Error, match="more than 1 value"):
        executor(*inputs(MASKS[3]))


def test_a_long_axis_is_compacted_by_shifts():
    def forward(self, x, mask):
        picked = (x * self.scale)[:, mask]
        return (picked * mask.nonzero().T).sum() + F.mse_loss(picked[0], picked[1].detach())

    model = Call(forward, scale=nn.Parameter(torch.ones(2, 40_001)))
    x, shares = torch.rand(2, 40_001), torch.rand(40_001)
    gradients_of(model, poptile.Options(), *((x, shares < share) for share in (0.001, 0.5, 1)))


def test_a_mean_of_many_in_a_half_precision_model():
    x, options = torch.rand(100_000) + 1, poptile.Options()
    options.Precision.setComputeType(torch.half)
    found = poptile.inferenceModel(plain(lambda x: x[x > 1.1].mean()), options)(x)
    torch.testing.assert_close(found, x[x > 1.1].mean(), rtol=1e-3, atol=0)


def test_the_batches_of_a_call_are_joined_without_their_padding():
    x, options = torch.randn(12, 3), poptile.Options().deviceIterations(2).replicationFactor(2)
    executor = poptile.inferenceModel(plain(lambda x: x[x[:, 0] > 0]), options)
    assert torch.equal(executor(x), x[x[:, 0] > 0])
    with pytest.raises(poptile.Error, match="cannot be joined"):
        poptile.inferenceModel(plain(lambda x: x[:, x[0] > 0]), options)(torch.ones(12, 12).triu())
    with pytest.raises(poptile.Error, match="cannot be summed"):
        options = poptile.Options().deviceIterations(2).outputMode(poptile.OutputMode.Sum)
        poptile.inferenceModel(plain(lambda x: x[x > 0]), options)(x)


def test_a_saved_executable_trims_its_outputs(tmp_path):
    check(PROGRAMS["joined"], inputs(MASKS[0])).save(tmp_path / "model.ptile")
    arguments = inputs(MASKS[4])
    found = poptile.load(tmp_path / "model.ptile")(*arguments)
    torch.testing.assert_close(found, PROGRAMS["joined"](*arguments))


@pytest.mark.parametrize(
    ("function", "works", "fails", "message"),
    [
        (lambda x, m, _: x[m].max(), 0, 1, "no elements"),
        (lambda x, m, _: x[m][-2], 0, 3, "fails a check"),
        (lambda x, m, _: x[m].topk(2, 0, largest=False), 4, 3, "too few elements"),
        (lambda x, m, k: x[m][k % 2 + 2], 0, 4, "out of range"),
        (lambda x, m, _: x[m] + x[m][:1] + x[m][:2], 4, 0, "sizes do not match"),
        (lambda x, m, _: x[m].sum() / x[m].diagonal().shape[0], 0, 4, "too few elements"),
        (lambda x, m, _: x[m].view(-1, 8), 0, 3, "rows of 8"),
        (lambda x, m, _: m.nonzero().squeeze(), 1, 3, "a squeeze must"),
        (lambda x, m, _: x[m] if x[m].numel() else x, 0, 1, "to have elements"),
        (lambda x, m, _: x.repeat_interleave(~m * 300, 0), 2, 0, "output_size"),
    ],
)
def test_a_call_fails_where_its_counts_do_not_suit(function, works, fails, message):
    executor = check(function, inputs(MASKS[works]))
    with pytest.raises(poptile.Error, match=message) as caught:
        executor(*inputs(MASKS[fails]))
    assert line_of(function) in str(caught.value)


def test_a_bound_on_the_repeats_makes_room_for_them():
    check(lambda k: torch.repeat_interleave((k * 200).clamp(max=500)), torch.arange(5))


def test_a_count_as_a_number():
    def uses(x, mask, labels):
        n = x[mask].shape[0]
        total = torch.cond(n > 0, lambda: x[mask].amax(0), lambda: x.new_ones(4), ())
        mean = x[mask].sum() / torch.sym_max(n, 1)
        return total, mean, torch.tensor(n), x.new_tensor(n), labels[n - 1], labels.roll(-n)

    check(uses, *map(inputs, MASKS))


def test_as_many_as_there_are_up_to_a_limit():
    def best(x, mask, _):
        return x[mask].topk(torch.sym_min(x[mask].shape[0], 3), 0)

    check(best, *map(inputs, MASKS))


def _until_none_is_left(x, mask, _):
    x = x[mask]
    while x.shape[0] > 0:
        x = x[x[:, 0] > x[0, 0]]
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, m, _: x.sum() / len(x[m]), r"x.shape\[0\]"),
        (lambda x, m, _: x if x[m].shape[0] > 2 else -x, "read into Python"),
        (lambda x, m, _: x[m].chunk(2), "not supported along an axis"),
        (lambda x, m, _: torch.fft.rfft(x[m], dim=0), "not supported along an axis"),
        (lambda x, m, _: x[m].as_strided([2], [1]), "fixed shape"),
        (lambda x, m, _: poptile.for_loop(2, lambda y: y * 2, [x[m]]), "a loop"),
        (lambda x, m, _: poptile.CPU(torch.neg, "neg")(x[m]), "the host"),
        (lambda x, m, k: k[m].bincount(), "minlength"),
        (lambda x, m, _: torch.randint(x[m].shape[0], (8,)), "`high` must be known"),
        (lambda x, m, _: x.tensor_split([x[m].shape[0]]), "must be known"),
        (lambda x, m, _: x[:: x[m].shape[0] + 1], "must be known"),
        (lambda x, m, _: torch.arange(0, x[m].shape[0], 10_000), "must be known"),
        (lambda x, m, _: x.var(correction=x[m].shape[0]), "must be known"),
        (lambda x, m, _: x[m].tensor_split([-2, 3]), "not supported along an axis"),
        (lambda x, m, _: x.view(x[m].shape[0], -1), "depends on data"),
        (lambda x, m, _: torch.cross(x[m][:, :3], x[m][:, 1:]), "without `dim`"),
        (lambda x, m, _: ((y := x[: m.sum()])[:, 1:].contiguous().zero_(), y), "clone one of them"),
        (lambda x, m, _: x[m].shape, "return `torch.tensor"),
        (_until_none_is_left, "read into Python"),
    ],
)
def test_refusals(function, message):
    assert re.search(message, refusal(function, *inputs(MASKS[0])))


def test_a_selection_cannot_be_kept_on_the_module():
    model = Call(lambda self, x: setattr(self, "last", x[x > 0]) or x)
    assert "cannot be kept" in refusal(model, torch.ones(3))
