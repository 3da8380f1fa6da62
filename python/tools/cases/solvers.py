"""Factorizations of matrices, and what follows from them."""

import torch
from torch import Tensor, linalg

from cases.harness import Cases, normal

CASES = Cases()
aten = torch.ops.aten


def regular(*batch: int, side: int) -> Tensor:
    """Well-conditioned matrices whose rows must be swapped."""
    return (normal(*batch, side, side) / 4 + 2 * torch.eye(side)).roll(1, -2)


def positive(*batch: int, side: int) -> Tensor:
    x = regular(*batch, side=side)
    return x @ x.mT


@CASES.add(lambda: (positive(2, side=4), normal(3, 1, 4, 2)))
def cholesky_factors(a: Tensor, b: Tensor) -> object:
    lower, (upper, info) = linalg.cholesky(a), linalg.cholesky_ex(a, upper=True)
    return (
        [lower, upper, info, linalg.cholesky_ex(-a).info],
        [torch.cholesky_solve(b, lower), torch.cholesky_inverse(upper, upper=True)],
        linalg.solve_triangular(a, b.mT, upper=True, left=False),
        linalg.solve_triangular(a, b, upper=False, unitriangular=True),
        list(torch.triangular_solve(b, a, transpose=True)),
    )


@CASES.add(lambda: (regular(2, side=4), normal(4, 2)))
def lu_factors(a: Tensor, b: Tensor) -> object:
    lu, pivots = linalg.lu_factor(a)
    return (
        [lu, pivots, *linalg.lu_factor_ex(a[:, :3]), *aten._lu_with_info(a[0, :, :2])],
        [*linalg.lu(a[..., :3]), *torch.lu_unpack(lu, pivots)],
        [linalg.lu_solve(lu, pivots, b, adjoint=True), torch.lu_solve(b, lu, pivots)],
    )


@CASES.add(lambda: (regular(2, side=4), normal(4, 2)))
def inverses(a: Tensor, b: Tensor) -> object:
    return (
        [linalg.solve(a, b), linalg.solve(a, b.T), *linalg.solve_ex(a, b.T[None], left=False)],
        [linalg.inv(a), aten.inverse(a[0]), *linalg.inv_ex(a), a.matrix_power(-2)],
        [linalg.tensorinv(a[0].reshape(2, 2, 4)), linalg.tensorsolve(a[0].view(4, 2, 2), b[:, 0])],
        [linalg.det(a), aten.det(a[0]), *linalg.slogdet(a), *aten.slogdet(a), a.flip(1).logdet()],
        [linalg.matrix_exp(a), aten.matrix_exp(-a[0])],
    )


@CASES.add(lambda: (regular(2, side=4), normal(2, 4, 2)))
def qr_factors(a: Tensor, b: Tensor) -> object:
    reflectors, scales = torch.geqrf(a[..., :3])
    return (
        [*linalg.qr(a[:, :3]), *linalg.qr(a[..., :2], "complete"), linalg.qr(a, "r").R],
        [reflectors, scales, linalg.householder_product(reflectors, scales)],
        [torch.orgqr(reflectors, scales[:, :2]), torch.ormqr(reflectors, scales, b)],
    )
