"""What a call of a training model minimises, computes and returns."""

import copy
import io
import runpy
from pathlib import Path

import poptile
import pytest
import torch
from poptile import Options, OutputMode, ReductionType
from torch import nn
from torch.nn.functional import l1_loss, mse_loss
from torch.testing import assert_close
from trained_models import Regression, Twins, adam, batch, sgd, step_on_cpu


class Losses(nn.Module):
    """Returns `function` of a layer's output and the target."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(4, 2), function

    def forward(self, x, target):
        return self.function(self.layer(x), target)


def parts(data, count):
    return list(zip(*(tensor.chunk(count) for tensor in data), strict=True))


@pytest.mark.parametrize(
    ("returned", "objective"),
    [
        (lambda y, t: (y, mse_loss(y, t)), mse_loss),
        (lambda y, t: 2 * mse_loss(y, t) + l1_loss(y, t) + y.mean(), None),
        (
            lambda y, t: (part := mse_loss(y, t), part + l1_loss(y, t)),
            lambda y, t: mse_loss(y, t) + l1_loss(y, t),
        ),
        (lambda y, t: (mse_loss(y, t), l1_loss(y.detach(), t)), mse_loss),
        (lambda y, t: poptile.identity_loss(y * t, "none"), lambda y, t: (y * t).sum()),
    ],
)
def test_the_objective(returned, objective):
    module, data = Losses(returned), batch()
    expected = copy.deepcopy(module)
    assert_close(poptile.trainingModel(module)(*data), expected(*data))
    expected.function = objective or returned
    step_on_cpu(expected, torch.optim.SGD(expected.parameters(), lr=0.01), data)
    assert_close(module.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda y, t: (y - t).sum(), "returns no loss"),
        (lambda y, t: (mse_loss(y, t), l1_loss(y, t)), "no returned value depends on all"),
    ],
)
def test_a_loss_that_cannot_be_trained_is_refused(returned, message):
    with pytest.raises(poptile.Error, match=message):
        poptile.trainingModel(Losses(returned))(*batch())


def test_a_loss_masked_with_where_has_finite_gradients():
    def masked(y, target):
        is_known = ~target.isnan()
        return mse_loss(torch.where(is_known, y, 0), torch.where(is_known, target, 0))

    twins, (x, target) = Twins(module=Losses(masked)), batch()
    twins.step((x, target.masked_fill(target > 0, torch.nan)))
    twins.check()


def test_nan_to_num_has_pytorchs_outputs_and_gradients():
    module = Losses(lambda y, t: poptile.identity_loss((y + t).nan_to_num(1, 2, 3), "none"))
    x, special = batch()
    special[:3, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    expected = module(x, special)
    expected.sum().backward()
    model = poptile.trainingModel(module, Options().anchorTensor("g", "Gradient___layer.weight"))
    assert_close(model(x, special), expected)
    assert_close(model.getAnchoredTensor("g"), module.layer.weight.grad)


def test_batch_norm_keeps_its_statistics_and_its_count():
    module = Losses(mse_loss)
    module.layer = nn.BatchNorm1d(32)
    twins = Twins(module=module)
    for _ in range(3):
        twins.step((torch.randn(50, 32) * 2 + 1, torch.randn(50, 32)))
    twins.check()
    assert module.layer.num_batches_tracked == 3


@pytest.mark.parametrize(("reduction", "rate"), [(ReductionType.Mean, 1), (ReductionType.Sum, 4)])
def test_accumulation_equals_the_large_batch(reduction, rate):
    options = Options().deviceIterations(3).outputMode(OutputMode.All)
    options.Training.gradientAccumulation(4).accumulationAndReplicationReductionType(reduction)
    twins = Twins(options=options)
    twins.reference.param_groups[0]["lr"] *= rate
    dataset = torch.utils.data.TensorDataset(*batch(48))
    loader = poptile.DataLoader(options, dataset, batch_size=2)
    assert len(loader) == 2
    for data in loader:
        losses = [step_on_cpu(twins.expected, twins.reference, part) for part in parts(data, 3)]
        assert_close(twins.model(*data).view(3, 4).mean(1), torch.stack(losses))
    twins.check()
    with pytest.raises(poptile.Error, match="multiple of 12"):
        poptile.trainingModel(twins.module, options)(*batch(8))


@pytest.mark.parametrize(
    ("mode", "select"),
    [
        (OutputMode.Default, lambda losses: losses[-1]),
        (OutputMode.All, lambda losses: losses),
        (OutputMode.EveryN, lambda losses: losses[1::2]),
        (OutputMode.Sum, torch.sum),
    ],
)
def test_each_device_iteration_is_an_update(mode, select):
    twins, data = Twins(adam, options=Options().deviceIterations(4).outputMode(mode, 2)), batch()
    losses = [step_on_cpu(twins.expected, twins.reference, part) for part in parts(data, 4)]
    assert_close(twins.model(*data), select(torch.stack(losses)))
    twins.check()
    twins.check_state()


def test_an_anchor_has_a_mode_of_its_own():
    options = Options().deviceIterations(2).anchorTensor("new", "UpdatedVar___head.bias")
    options.anchorTensor("all", "Gradient___head.bias", OutputMode.All)
    options.anchorTensor("last", "Gradient___head.bias")
    twins, data, gradients = Twins(options=options), batch(), []
    with pytest.raises(poptile.Error, match="needs a call"):
        twins.model.getAnchoredTensor("all")
    for part in parts(data, 2):
        loss = step_on_cpu(twins.expected, twins.reference, part)
        gradients.append(twins.expected.head.bias.grad)
    assert_close(twins.model(*data), loss)
    assert_close(twins.model.getAnchoredTensor("all"), torch.cat(gradients))
    assert_close(twins.model.getAnchoredTensor("last"), gradients[1])
    assert_close(twins.model.getAnchoredTensor("new"), twins.expected.head.bias)
    with pytest.raises(poptile.Error, match="anchor new, all, last"):
        twins.model.getAnchoredTensor("other")
    with pytest.raises(poptile.Error, match="no tensor `absent`"):
        poptile.trainingModel(twins.module, Options().anchorTensor("a", "absent"))(*data)


def test_an_output_is_a_plain_tensor_that_refuses_backward():
    loss = poptile.trainingModel(Regression())(*batch())
    with pytest.raises(poptile.Error, match="cannot be called explicitly"):
        loss.backward()
    assert type(loss) is torch.Tensor and not loss.requires_grad
    torch.save(loss, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())) == loss == copy.deepcopy(loss)


def test_a_training_model_can_be_left_for_an_evaluation_but_not_called_in_it():
    twins = Twins(module=Regression(nn.BatchNorm1d(6)))
    twins.step()
    data = batch()
    assert_close(poptile.inferenceModel(twins.model.eval())(*data), twins.expected.eval()(*data))
    with pytest.raises(poptile.Error, match=r"Call train\(\) again"):
        twins.model(*data)
    twins.module.train()
    twins.expected.train()
    twins.check(1)


def test_each_shape_trains_the_same_weights_and_state():
    twins = Twins(options=Options().recompilePerShape())
    for size in 8, 4, 8:
        twins.step(batch(size))
    twins.check()


def test_an_inference_model_takes_no_optimizer():
    module = Regression()
    with pytest.raises(poptile.Error, match="needs a training model"):
        poptile.inferenceModel(module).setOptimizer(sgd(module))


def test_the_example_learns_the_digits():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_digits.py"))
    assert example["main"]() > 0.97
