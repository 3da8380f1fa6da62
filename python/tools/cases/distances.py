"""Norms and distances."""

import torch
import torch.nn.functional as F
from torch import Tensor, linalg

from cases.harness import Cases, normal

CASES = Cases()
aten = torch.ops.aten
INF = float("inf")


@CASES.add(lambda: (normal(2, 3, 4), normal(2, 1, 1)))
def norms(x: Tensor, gain: Tensor) -> object:
    return (
        [linalg.vector_norm(x.relu(), order, (0, 2)) for order in (0, 1, 2, 3.5, -1, INF, -INF)],
        [linalg.vector_norm(gain * 1e30, dim=1), linalg.vector_norm(x[:0], dtype=torch.float64)],
        [aten.norm(x), aten.norm(x, 1, [1], True), aten.frobenius_norm(x, [0, 2])],
        [linalg.norm(x), linalg.norm(x, 3, 1), linalg.norm(x[0], 1), linalg.norm(x[0], "fro")],
        [
            linalg.matrix_norm(x),
            linalg.matrix_norm(x, -1),
            linalg.matrix_norm(x, INF, (2, 0), True),
        ],
        [x.renorm(2, 1, 2.5), F.normalize(x.relu(), dim=0), torch.norm_except_dim(x, 1, 1)],
        (torch._weight_norm(x, gain), aten._weight_norm_interface(x, gain)),
    )


@CASES.add(lambda: (normal(2, 3, 4), normal(5, 4)))
def distances(x: Tensor, y: Tensor) -> object:
    return (
        [x.dist(y[0]), x.dist(y[0], 1), F.pairwise_distance(x, y[:3], 3, keepdim=True)],
        [F.cosine_similarity(x, y[:3], -1), F.cosine_similarity(x, x * 0)],
        [torch.cdist(x, y, order) for order in (0, 1, 2, INF)],
        [torch.cdist(y, x, compute_mode="use_mm_for_euclid_dist"), aten._euclidean_dist(x[0], y)],
        [aten._cdist_forward(x, x, 1.5, None), aten._pdist_forward(y, 1)],
        [F.pdist(y), F.pdist(y[:1]), F.pdist(y[:2], INF)],
    )


@CASES.add(lambda: (normal(130, 256),), ("model.pt2",))
def distances_row_by_row(x: Tensor) -> object:
    """There are too many differences to hold at once."""
    return F.pdist(x, INF)
