"""Complex tensors at the boundary, their functions on the axes, and what is refused for them."""

import poptile
import pytest
import torch
from capturing import check
from torch import nn


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(3, dtype=torch.complex128))

    def forward(self, z):
        return z * self.gain, z.sum()


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, z):
        return self.function(z)


def plane(*shape):
    return torch.randn(shape, dtype=torch.complex64)


def test_a_lazily_conjugated_input_has_its_values():
    model, z = Scale(), plane(2, 3).conj()
    torch.testing.assert_close(poptile.inferenceModel(model)(z), model(z))


def test_complex_weights_can_be_replaced():
    model, z = Scale(), plane(2, 3)
    executor = poptile.inferenceModel(model)
    executor(z)
    with torch.no_grad():
        model.gain.mul_(2j)
    executor.copyWeightsToDevice()
    torch.testing.assert_close(executor(z), model(z))


def test_device_iterations_join_complex_scalars():
    model, z = Scale(), plane(4, 3)
    products, sums = poptile.inferenceModel(model, poptile.Options().deviceIterations(2))(z)
    torch.testing.assert_close(products, model(z)[0])
    torch.testing.assert_close(sums, z.view(2, 6).sum(1))


def test_a_loop_carries_a_complex_value():
    def eighth_power(z):
        return poptile.for_loop(3, lambda w: w * w, [z])[0]

    z = plane(5).sgn()
    torch.testing.assert_close(poptile.inferenceModel(Calls(eighth_power))(z), z**8)


@pytest.mark.parametrize("function", [torch.var, torch.asin, torch.sigmoid, torch.prod])
def test_a_rule_for_reals_never_sees_a_complex_tensor(function):
    with pytest.raises(poptile.Error, match="not supported for complex"):
        poptile.inferenceModel(Calls(function))(plane(4))


@pytest.mark.parametrize("view", [torch.real, torch.imag, torch.conj, torch.view_as_real])
def test_a_write_through_a_part_is_refused(view):
    def write(z):
        z = z.clone()
        view(z).zero_()
        return z

    with pytest.raises(poptile.Error):
        poptile.inferenceModel(Calls(write))(plane(4))


def test_a_mean_of_complex_numbers():
    model, z = Calls(lambda z: (z.mean(), z.mean(1, keepdim=True))), plane(2, 3)
    torch.testing.assert_close(poptile.inferenceModel(model)(z), model(z))


def test_functions_on_the_axes_and_at_zero():
    def functions(z):
        logarithms = [z.log(), z.log2(), z.log10()]
        waves = [z.sin(), z.cos(), z.tan(), z.sinh(), z.cosh(), z.tanh()]
        powers = [z.sqrt(), z**0, z**0.5, z**2.5, z**5]
        return logarithms, waves, powers, z.sgn(), z.isinf(), z.isfinite()

    parts = torch.tensor([-30, -1, -0.0, 0.0, 1e-30, 0.5, 4], dtype=torch.double)
    check(functions, torch.complex(*torch.meshgrid(parts, parts, indexing="ij")))
