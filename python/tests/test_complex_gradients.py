"""Gradients through complex values, and the training of complex parameters."""

from functools import partial

import poptile
import pytest
import torch
import torch.nn.functional as F
from gradient_checks import check_gradients
from torch import nn
from trained_models import Twins, adam, sgd


def plane(*shape):
    return torch.randn(shape, dtype=torch.cdouble)


def parts(z, w, x):
    made = [torch.complex(x, z.real), torch.polar(x.abs(), z.imag), x.to(torch.cdouble)]
    paired = torch.view_as_complex(torch.stack([x, x * x], -1))
    return [*made, paired, z.conj(), z.abs(), w.angle(), z.sgn(), z.detach() * w]


def arithmetic(z, w, x):
    return [z + w, x - z, -z, z * w, z * x, z * 2j, z / w, x / z, z.reciprocal(), z.addcdiv(z, w)]


def functions(z, w, x):
    waves = [z.exp(), z.sin(), z.cos(), z.tan(), z.sinh(), z.cosh(), z.tanh()]
    powers = [z.sqrt(), z.rsqrt(), z.square(), z**w, z**x, 2**w, z**1.5, z**-2, z**5]
    return [*waves, *powers, z.log(), z.log2(), z.log10()]


def products(z, w, x):
    sums = [z.sum(0), z.mean(), z.cumsum(1), z.norm(), z.diff(), F.l1_loss(z, z * w)]
    matrices = [z @ w, z @ z.mH, F.linear(z, z, w[:2]), w.vdot(z[0]), w.outer(w), z.kron(z)]
    contractions = [torch.einsum("ij,kj,j->ik", z, z, w), torch.einsum("ij,j->j", z, w)]
    signal = z.repeat(1, 3)[None]
    filters = torch.stack([z, z * w])
    return [*sums, *matrices, *contractions, F.conv1d(signal, filters, w[:2], 2, 1) * x[0]]


def movement(z, w, x):
    changed, picks = z.clone(), torch.tensor([2, 0, 2])
    changed[0, 1:] *= w[:2]
    changed[:, picks[:2]] = w[1:]
    padded = [F.pad(z, (1, 2), value=3), F.pad(z, (2, 1), "reflect"), z.unfold(1, 2, 1)]
    picked = [z[:, picks], w.gather(0, picks), z.index_select(1, picks), z.where(x > 0, w)]
    return [changed, *padded, *picked, torch.cat([z, x[None]]), z.roll(1, 1).flip(0), z.tril()]


class Turn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3j


def control(z, w, x):
    [power] = poptile.for_loop(3, lambda total: total * w + x, [torch.ones_like(z)])
    [side] = poptile.cond(x.sum() > 0, lambda z: z * z, [z], lambda z: z.conj() * 3, [z])
    return [power, side, Turn.apply(z)]


@pytest.mark.parametrize("function", [parts, arithmetic, functions, products, movement, control])
def test_gradients(function):
    check_gradients(function, plane(2, 3), plane(3), torch.randn(3, dtype=torch.double))


def test_gradients_at_zero_and_on_the_real_axis():
    z = torch.tensor([0, 2, -1, 1j], dtype=torch.cdouble)
    check_gradients(lambda z: [z.abs(), z.angle(), z.sgn(), z.exp(), z.sin(), z.cosh(), z**2.5], z)


class SpectralLayer(nn.Module):
    """That of a Fourier neural operator: it mixes the channels of the lowest frequencies."""

    def __init__(self):
        super().__init__()
        self.lift = nn.Conv2d(1, 3, 1)
        self.modes = nn.Parameter(torch.randn(3, 2, 2, 3, dtype=torch.cfloat))
        self.gain = nn.Parameter(torch.tensor(0.5 + 1j))

    def forward(self, x, target):
        spectra = torch.fft.rfft2(self.lift(x))
        mixed = spectra.new_zeros(len(x), 2, *spectra.shape[2:])
        mixed[..., :2, :3] = torch.einsum("bixy,ioxy->boxy", spectra[..., :2, :3], self.modes)
        return F.mse_loss(torch.fft.irfft2(mixed * self.gain, x.shape[2:]), target)


def fields(count=4):
    return torch.randn(count, 1, 6, 7), torch.randn(count, 2, 6, 7)


def rms_prop(module):
    """A small `eps` would magnify the rounding of gradients that cancel."""
    return torch.optim.RMSprop(module.parameters(), 0.01, eps=0.1, momentum=0.5, centered=True)


def adam_w(module):
    return torch.optim.AdamW(module.parameters(), 0.01, weight_decay=0.1, amsgrad=True)


@pytest.mark.parametrize("optimizer", [sgd, adam_w, rms_prop])
def test_complex_parameters_train(optimizer):
    twins = Twins(optimizer, module=SpectralLayer())
    for _ in range(3):
        twins.step(fields())
    twins.check()
    twins.check_state()


def test_replicas_share_the_update_of_complex_parameters():
    options = poptile.Options().replicationFactor(2)
    options.Training.gradientAccumulation(2)
    sharded = poptile.TensorLocationSettings().useReplicatedTensorSharding(True)
    options.TensorLocations.setOptimizerLocation(sharded.minElementsForReplicatedTensorSharding(1))
    twins = Twins(adam, module=SpectralLayer(), options=options)
    for data in [fields(), fields()]:
        twins.model(*data)
        twins.reference.zero_grad()
        twins.expected(*data).backward()
        twins.reference.step()
    twins.check()
    twins.check_state()


def test_the_state_of_a_complex_parameter_cannot_be_narrower():
    module = SpectralLayer()
    narrow = partial(poptile.optim.Adam, first_order_momentum_accum_type=torch.half)
    with pytest.raises(poptile.Error, match="cannot have its `exp_avg` in f16"):
        poptile.trainingModel(module, optimizer=narrow(module.parameters()))(*fields())


def test_a_complex_loss_is_refused():
    class Loss(SpectralLayer):
        def forward(self, x):
            return poptile.identity_loss(self.gain * x, "sum")

    with pytest.raises(poptile.Error, match="complex"):
        poptile.trainingModel(Loss())(torch.ones(2))
