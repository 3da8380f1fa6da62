"""Products of matrices and of tensors."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cases.harness import UNDECOMPOSED, Cases, flags, integers, normal

CASES = Cases()
aten = torch.ops.aten


@CASES.add(lambda: (normal(2, 3, 4), normal(4, 3), normal(4), normal(3), flags(3)))
def matrix_products(x: Tensor, m: Tensor, v: Tensor, w: Tensor, truth: Tensor) -> object:
    poisoned, square = torch.full_like(w, float("nan")), x[..., :3] * 0.5
    return (
        [torch.addmv(w, x[0], v, beta=2, alpha=0.5), torch.addmv(poisoned, x[0], v, beta=0)],
        [torch.addr(w, v, w, alpha=2), torch.addr(poisoned, v, w, beta=0)],
        [torch.addr(truth, truth, ~truth), torch.addbmm(w, x, x.mT, beta=0.5)],
        [v.vdot(v), v.ger(w), torch.linalg.matmul(x, m), aten.chain_matmul([m, x[0], m, x[1]])],
        [torch.linalg.multi_dot([v, m, x[0], v]), torch.linalg.multi_dot([x[0], m, x[1][:, :1]])],
        [square.matrix_power(0), square.matrix_power(5), torch.linalg.matrix_power(square[0], 2)],
    )


@CASES.add(lambda: (normal(2, 3, 4), normal(4, 3), normal(5, 4, 3), integers(-3, 4, 4)))
def tensor_products(x: Tensor, m: Tensor, weight: Tensor, n: Tensor) -> object:
    return (
        [torch.tensordot(x, m, ([1, 2], [1, 0])), torch.tensordot(m[0], m[1], 0)],
        [torch.tensordot(x, m[:1], 1), x.inner(m.t()), n.inner(n), m[0, 0].inner(n)],
        [torch.linalg.vecdot(x, m.t()), torch.linalg.vecdot(x, x[:1], dim=0)],
        [m.kron(x), n.kron(m), F.bilinear(x, x[..., :3], weight, weight[:, 0, 0])],
        aten._trilinear(x[0], weight, m[:3], [1, 3], [0], [1, 2], [2, 3]),
        [torch.linalg.cross(m, m[:1]), torch.cross(x, x * x, 1)],
        [torch.vander(m[0]), torch.vander(n, 3, increasing=True), torch.linalg.vander(m, N=4)],
    )


@CASES.add(lambda: (normal(2, 3, 4), normal(4, 3), normal(3, 2, 3), integers(-3, 4, 3, 3)))
def einsums(x: Tensor, m: Tensor, cube: Tensor, n: Tensor) -> object:
    einsum = torch.einsum
    return (
        [einsum("bij,jk->bki", x, m), einsum("...j, jk", x, m), einsum("bAj,jk", x, m)],
        [einsum("iji->ij", cube), einsum("ii", n), einsum("i...i", cube), einsum("ijk->", x)],
        [einsum("...ij,...ji->...", x, m), einsum("ij,ij->j", m, m[:1]), einsum("ij,kl", n, n)],
        [einsum("bij,jk,kbi->k", x, m, cube), einsum("ij,jk->ik", m[:, :0], m[:0])],
        aten.einsum("bij,jk,kbl->il", [x, m, cube], path=[1, 2, 0, 1]),
    )


def _experts() -> tuple[Tensor, ...]:
    # PyTorch exports this op for bfloat16 alone.
    x, experts = (integers(-3, 4, *shape, dtype=torch.bfloat16) for shape in [(6, 8), (3, 8, 8)])
    return x, experts, integers(0, 3, 2)


@CASES.add(_experts)
def grouped_products(x: Tensor, experts: Tensor, sizes: Tensor) -> object:
    # Rows past the last group have no defined value.
    ends = torch.cat([sizes.cumsum(0), torch.tensor([6])]).int()
    return aten._grouped_mm(x, experts, ends)


def _bytes() -> tuple[Tensor, ...]:
    return *(integers(-9, 9, size, 16, dtype=torch.int8) for size in (24, 8)), normal(8).abs()


@CASES.add(_bytes, UNDECOMPOSED)
def quantized_products(x: Tensor, weight: Tensor, scales: Tensor) -> object:
    floats, zeros = x.float() / 7, weight[:, 0].int().clamp(-4, 4)
    return (
        [aten._int_mm(x, weight.t()), aten._weight_int8pack_mm(floats, weight, scales)],
        torch.fake_quantize_per_tensor_affine(floats, 0.3, 1, -4, 4),
        torch.fake_quantize_per_tensor_affine(floats, scales[0], zeros[0], -4, 4),
        torch.fake_quantize_per_channel_affine(floats[:8], scales, zeros, 0, -4, 4),
    )


@CASES.add(lambda: (normal(4, 16), normal(1).abs()))
class Float8Weights(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fn = nn.Buffer(normal(16, 16).to(torch.float8_e4m3fn))
        self.fnuz = nn.Buffer(normal(16).to(torch.float8_e4m3fnuz))
        self.wide = nn.Buffer(normal(16).to(torch.float8_e5m2))
        self.wide_fnuz = nn.Buffer(normal(16).to(torch.float8_e5m2fnuz))

    def forward(self, x: Tensor, scale: Tensor) -> object:
        rounded = x.to(self.fn.dtype)
        product = aten._scaled_mm(rounded, self.fn.t(), scale, scale, out_dtype=torch.float32)
        others = self.fnuz, self.wide, self.wide_fnuz
        return product, rounded, *(x.to(it.dtype).float() + it.float() for it in others)
