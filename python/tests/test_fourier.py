"""Fourier transforms at the lengths and with the options that PyTorch's samples do not reach."""

import math
from functools import partial

import poptile
import pytest
import torch
from capturing import check, plain
from gradient_checks import check_gradients
from torch import fft

# Matrices alone; two and three stages; primes and their multiples, with tables that are products.
LENGTHS = [1, 2, 65, 127, 131, 262, 400, 4099, 67 * 67, 3**9]


def run(function, *inputs):
    return poptile.inferenceModel(plain(function))(*inputs)


def relative_error(found, exact):
    assert found.shape == exact.shape
    return ((found - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("length", LENGTHS)
def test_each_kind_of_length(length):
    def transforms(z, x):
        half = z[:, : length // 2 + 1]
        return fft.ifft(z), fft.rfft(x), fft.irfft(half, length), fft.fft(x[:, :3], length)

    z, x = torch.randn(2, length, dtype=torch.cfloat), torch.randn(2, length)
    for found, exact in zip(
        run(transforms, z, x), transforms(z.cdouble(), x.double()), strict=True
    ):
        assert relative_error(found, exact) < 6 * torch.finfo(torch.float32).eps


@pytest.mark.parametrize("dtype", [torch.cfloat, torch.cdouble])
@pytest.mark.parametrize("length", [2**17, 30011])
def test_a_long_transform_of_an_impulse_is_the_roots_of_unity(length, dtype):
    impulse, place = torch.zeros(length, dtype=dtype), length // 3
    impulse[place] = 1
    angles = (torch.arange(length) * place % length).double() * (-2 * math.pi / length)
    errors = run(fft.fft, impulse) - torch.polar(torch.ones_like(angles), angles)
    assert errors.abs().max() < 16 * torch.finfo(dtype).eps


def test_work_grows_as_n_log_n_and_constants_do_not():
    def measured(length):
        review = poptile.inferenceModel(plain(fft.rfft)).review(torch.zeros(length))
        cycles = review.report()["cycles"]
        return cycles["total"] - cycles["host_io"], len(review.stage("optimized"))

    (short, short_text), (long, long_text) = measured(65537), measured(1000003)
    assert long < 1.2 * short * 1000003 / 65537
    assert long_text < 3 * short_text


@pytest.mark.parametrize("length", [7, 130, 131])
def test_gradients(length):
    def transforms(z, x):
        cut, padded = length - 3, 2 * length
        whole = [
            fft.fft(z, cut),
            fft.ifft(z, padded, norm="ortho"),
            fft.fft(z).imag,
            fft.fft(x).real,
        ]
        return [*whole, fft.rfft(x), fft.ihfft(x, cut), fft.irfft(z, length), fft.hfft(z)]

    z, x = torch.randn(2, length, dtype=torch.cdouble), torch.randn(2, length, dtype=torch.double)
    check_gradients(transforms, z, x)


FRAMINGS = [
    {"hop_length": 1},
    {"hop_length": 7, "win_length": 21, "normalized": True},
    {"hop_length": 9, "center": False, "onesided": False},
]


@pytest.mark.parametrize("framing", FRAMINGS, ids=str)
def test_stft_and_istft_with_their_gradients(framing):
    def there_and_back(x, window):
        spectra = torch.stft(x, 40, window=window, return_complex=True, **framing)
        inverse = partial(torch.istft, spectra * spectra, 40, window=window, **framing)
        return spectra, inverse(), inverse(length=150)

    x = torch.randn(2, 230, dtype=torch.double)
    window = torch.rand(framing.get("win_length", 40), dtype=torch.double) + 0.5
    check(there_and_back, (x, window))
    check_gradients(there_and_back, x, window)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_istft_of_an_odd_length():
    spectra = torch.stft(torch.randn(30), 7, 2, window=torch.ones(7), return_complex=True)
    check(lambda x: torch.istft(x, 7, 2, window=torch.ones(7)), spectra)


def test_the_rarer_forms_of_stft_and_istft():
    def forms(x, z, window):
        stft = partial(torch.stft, n_fft=20, window=window.real, return_complex=True)
        spectra = torch.stft(z, 20, window=window)
        return [
            stft(x, hop_length=23, pad_mode="circular"),
            stft(x, win_length=12, window=None),
            stft(x, win_length=12, window=window.real[:12], center=False, align_to_window=True),
            stft(x, return_complex=False),
            torch.ops.aten.stft.center(x, 20, pad_mode="replicate", return_complex=True),
            spectra,
            torch.istft(spectra, 20, window=window, return_complex=True),
            torch.istft(spectra, 20, win_length=9),
            torch.istft(spectra, 20, window=window.real, length=70),
        ]

    window = torch.randn(20, dtype=torch.cdouble) + 3
    x, z = torch.randn(500, dtype=torch.double), torch.randn(2, 50, dtype=torch.cdouble)
    check(forms, (x, z, window))


def test_istft_checks_that_the_windows_cover_the_signal():
    def inverse(spectra, window):
        return torch.istft(spectra, 16, 8, window=window)

    spectra = torch.randn(9, 6, dtype=torch.cfloat)
    model = check(inverse, (spectra, torch.hann_window(16)))
    with pytest.raises(poptile.Error, match="add to zero"):
        model(spectra, (torch.arange(16) < 7).float())


def test_a_transform_stays_in_f32_when_the_model_runs_in_f16():
    options, x = poptile.Options(), torch.full((512,), 1000.0)
    options.Precision.setComputeType(torch.half)
    found = poptile.inferenceModel(plain(lambda x: fft.irfft(fft.rfft(x))), options)(x)
    torch.testing.assert_close(found, x)
