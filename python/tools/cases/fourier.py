"""Fourier transforms, their frequencies, and the short-time forms."""

import torch
from torch import Tensor, fft

from cases.complex_numbers import plane
from cases.harness import Cases, integers, normal

CASES = Cases()


@CASES.add(lambda: (plane(2, 3, 5), normal(2, 3, 4), integers(0, 3, 6)))
def fourier_along_one_axis(z: Tensor, x: Tensor, n: Tensor) -> object:
    return (
        [fft.fft(z), fft.fft(x, 7, 1, "forward"), fft.ifft(z, 3), fft.ifft(x), fft.fft(n)],
        [fft.rfft(x), fft.rfft(x, 70, norm="ortho"), fft.ihfft(x, dim=1)],
        [fft.irfft(z), fft.irfft(z, 5, 0), fft.irfft(z, 6), fft.hfft(z, 7, norm="ortho")],
    )


@CASES.add(lambda: (plane(2, 3, 5), normal(2, 3, 4)))
def fourier_along_several_axes(z: Tensor, x: Tensor) -> object:
    return (
        [fft.fft2(z), fft.ifft2(z, (2, 6)), fft.fftn(x), fft.ifftn(z, (-1, 3), (2, 0), "ortho")],
        [fft.rfft2(x), fft.rfftn(x, dim=(2, 1)), fft.ihfft2(x), fft.ihfftn(x, norm="forward")],
        [fft.irfft2(z), fft.irfftn(z, (4, 7)), fft.hfft2(z, norm="ortho"), fft.hfftn(z, dim=(0,))],
    )


@CASES.add(lambda: (normal(4, 5),))
def fourier_frequencies(x: Tensor) -> object:
    return (
        [fft.fftshift(x), fft.ifftshift(x), fft.fftshift(x, 1), x * fft.fftfreq(5, 0.5)],
        [fft.fftfreq(4, dtype=torch.double), fft.rfftfreq(7), fft.rfftfreq(6, 0.1)],
    )


@CASES.add(lambda: (normal(2, 40), plane(5, 9)))
def fourier_short_time(x: Tensor, spectra: Tensor) -> object:
    window = torch.hamming_window(8)
    return (
        torch.stft(x, 8, 3, window=window, return_complex=True),
        torch.stft(x[0], 9, 2, 8, window, center=False, normalized=True, return_complex=True),
        torch.ops.aten.stft.center(x, 8, window=window, return_complex=True),
        torch.istft(spectra, 8, window=window),
        torch.istft(spectra, 8, 3, window=window, normalized=True, length=20),
    )


@CASES.add(lambda: (normal(2, 3, 4, 3),))
def fourier_overlap_add(windows: Tensor) -> object:
    return torch.ops.aten.unfold_backward(windows, [2, 8, 4], 1, 3, 2)


@CASES.add(lambda: (normal(6),), forms=("model.pt", "model.pt2"))
def fourier_kaiser_window(x: Tensor) -> object:
    return x * torch.kaiser_window(6), torch.kaiser_window(7, False, 3.0), torch.kaiser_window(1)
