"""Complex tensors: their parts, arithmetic and movement, and as inputs, outputs and weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cases.harness import EXPORTED, Cases, flags, integers, normal

CASES = Cases()


def plane(*shape: int) -> Tensor:
    return torch.complex(normal(*shape), normal(*shape))


@CASES.add(lambda: (plane(2, 3), normal(2, 3, 2), normal(3)))
def complex_parts(z: Tensor, pairs: Tensor, x: Tensor) -> object:
    with_zero = F.pad(z, (1, 0))
    return (
        [z.real, z.imag, torch.view_as_real(z), torch.view_as_complex(pairs), z.conj().imag],
        [torch.complex(pairs[..., 0], x), torch.polar(x.abs(), pairs[..., 1]), z.conj() * 1],
        [
            z.conj_physical(),
            z.conj().resolve_conj(),
            torch._conj_physical(z),
            torch.ops.aten.conj(z) + 1,
        ],
        [with_zero.abs(), with_zero.angle(), with_zero.sgn(), with_zero.isreal(), z.isnan()],
        [torch._neg_view(x) * 1],
        [x.to(torch.cfloat), x.long().to(torch.cfloat), z.to(torch.cdouble).imag],
        [z.double(), with_zero.bool()],
    )


@CASES.add(lambda: (plane(2, 3), plane(3), plane(), normal(3), flags(3)))
def complex_arithmetic(z: Tensor, w: Tensor, s: Tensor, x: Tensor, p: Tensor) -> object:
    return (
        [z + w, z - x, 2 - z, z * w, x * s, z * 0.5, -z, z.add(w, alpha=0.5), z * p],
        [z / w, x / z, z / 3, (z * 1e30) / (w * 1e30), z.reciprocal(), z**2, z**-1, z.exp()],
        [z == z[0], z != z[0].conj(), z == 0, torch.where(p, z, x), z.masked_fill(p, s)],
        [z.sum(), z.sum(0), z.cumsum(1), z @ w, z @ z.t(), F.linear(z, z, w[:2])],
        [(z * x.double()).real, (x.double() * s).imag, (x.long() * s)],
    )


@CASES.add(lambda: (plane(2, 3), plane(3), plane(2, 2, 3)))
def complex_functions(z: Tensor, w: Tensor, u: Tensor) -> object:
    return (
        [z.sqrt(), z.rsqrt(), z.log(), z.log2(), z.log10(), z**1.5, z**w, z.isinf(), z.isfinite()],
        [z.sin(), z.cos(), z.tan(), z.sinh(), z.cosh(), z.tanh()],
        [z.mH * 1, torch.vdot(w, z[0]), torch.einsum("ik,oik->ok", z, u), z.norm(), z.mean(0)],
    )


@CASES.add(lambda: (plane(3), normal(3)), forms=EXPORTED)
def complex_python_numbers(z: Tensor, x: Tensor) -> object:
    return (1j * x).exp(), z + (2 - 0.5j), (x.double() * 0.1j).imag, z**2j, x.long() / 1j


@CASES.add(lambda: (plane(2, 3, 4), integers(0, 3, 5), plane(0, 2)))
def complex_movement(z: Tensor, n: Tensor, empty: Tensor) -> object:
    changed = z.clone()
    changed[:, 1] *= z[:, 0]
    return (
        [z.permute(2, 0, 1), z.reshape(4, 6), z[1, :, ::2], z.flip(1), z[0].expand(2, 3, 4)],
        [torch.cat([z, z.real], 1), torch.stack([z, z], -1), z.index_select(1, n), z[:, n]],
        [F.pad(z, (1, 2), value=3), torch.zeros_like(z), z.new_ones(2), changed, empty.sum(0)],
    )


@CASES.add(lambda: (normal(2, 4), plane(2)))
class ComplexState(nn.Module):
    """Rotates pairs of features, as rotary embeddings do, and changes a buffer and an input."""

    turns: Tensor
    total: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(plane(2))
        self.register_buffer("turns", torch.polar(torch.ones(2, 2), normal(2, 2)).t())
        self.register_buffer("total", plane())

    def forward(self, x: Tensor, z: Tensor) -> object:
        rotated = torch.view_as_complex(x.view(2, 2, 2)) * (self.turns * self.gain)
        self.total.add_(z.sum())
        z.mul_(self.gain)
        return torch.view_as_real(rotated).flatten(1), self.total * 1
