"""Losses."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cases.harness import UNDECOMPOSED, Cases, extremes, flags, integers, normal

CASES = Cases()
aten = torch.ops.aten


@CASES.add(lambda: (normal(3, 4), normal(3, 4), normal(4).abs(), extremes()))
def elementwise_losses(x: Tensor, y: Tensor, weight: Tensor, edge: Tensor) -> object:
    p, q, finite = x.sigmoid(), y.sigmoid(), edge[:10]
    bce, with_logits = F.binary_cross_entropy, F.binary_cross_entropy_with_logits
    return (
        [F.l1_loss(x, y), F.mse_loss(x, y, reduction="sum"), F.mse_loss(x[:0], y[:0])],
        [F.smooth_l1_loss(x, y, beta=0.5), F.huber_loss(edge, edge * 0.5, "none", 0.7)],
        [bce(p, q, weight), bce(p.round(), q.round(), reduction="none")],
        [with_logits(x, q, pos_weight=weight), with_logits(x, q, weight, reduction="sum")],
        with_logits(finite, finite.cos().abs(), reduction="none"),
        [F.kl_div(x, y.relu(), reduction="none"), F.kl_div(x, y, None, None, "batchmean", True)],
        [F.poisson_nll_loss(x, y.relu() * 3, full=True), F.poisson_nll_loss(p, q, log_input=False)],
        F.soft_margin_loss(x, y.sign()),
    )


@CASES.add(lambda: (normal(3, 4), normal(3, 4), normal(3, 4), flags(3) * 2 - 1))
def margin_losses(x: Tensor, y: Tensor, z: Tensor, side: Tensor) -> object:
    return (
        F.hinge_embedding_loss(x, y.round(), 0.5, reduction="none"),
        F.margin_ranking_loss(x[:, 0], y[:, 0], side, 0.3),
        F.cosine_embedding_loss(x, y, side, -0.5, reduction="none"),
        F.cosine_embedding_loss(x[0], y[0] * 0, side[0]),
        [F.triplet_margin_loss(x, y, z), F.triplet_margin_loss(x, y, z, 2.0, 3, swap=True)],
    )


@CASES.add(lambda: (normal(3, 4, 2, 2), integers(0, 4, 3, 2, 2), normal(4).abs()))
def class_losses(images: Tensor, maps: Tensor, weight: Tensor) -> object:
    x, target = images[..., 0, 0], maps[:, 0, 0]
    ignored = maps.masked_fill(maps == 1, -100)
    return (
        [F.nll_loss(x, target), F.nll_loss(x[0], target[0], weight, reduction="sum")],
        [F.nll_loss(images, ignored, weight), F.nll_loss(images[..., 0], maps[..., 0])],
        [F.nll_loss(x, target * 0, ignore_index=0), aten.nll_loss(x, target, weight, 0)],
        (aten.nll_loss2d(images, maps), aten.nll_loss2d_forward(images, maps, weight, 1, 2)),
        tuple(aten.nll_loss_forward(x, target, weight, reduction, 2) for reduction in (0, 2)),
        [F.cross_entropy(x * 100, target), F.cross_entropy(images, ignored, reduction="none")],
        F.cross_entropy(images, ignored, weight, label_smoothing=0.2),
        F.cross_entropy(images, images.cos().softmax(1), weight, label_smoothing=0.1),
        F.cross_entropy(x[0], x[1].softmax(0), reduction="none"),
    )


def label_rows() -> Tensor:
    return torch.tensor([[3, 0, -1, 1], [-1, 2, 2, 2], [1, 1, 0, 2]])


@CASES.add(lambda: (normal(3, 4), integers(0, 4, 3), label_rows(), normal(4).abs()), UNDECOMPOSED)
def class_margin_losses(x: Tensor, target: Tensor, labels: Tensor, weight: Tensor) -> object:
    return (
        [F.multi_margin_loss(x, target), F.multi_margin_loss(x[0], target[0], reduction="sum")],
        F.multi_margin_loss(x, target, 2, 0.5, weight, reduction="none"),
        F.multilabel_margin_loss(x, labels, reduction="none"),
        aten.multilabel_margin_loss_forward(x[0], labels[0], 1)[0],
    )


def ctc_inputs() -> tuple[Tensor, ...]:
    """A repeated label, a target that does not fit its input, and an empty one."""
    targets = torch.tensor([[1, 1, 2], [3, 2, 2], [1, 9, 9], [2, 3, 9]])
    lengths = torch.tensor([6, 3, 4, 5]), torch.tensor([3, 3, 0, 2])
    return normal(6, 4, 4).log_softmax(2), targets, torch.tensor([1, 1, 2, 3, 2, 2, 2, 3]), *lengths


# `torch.export` cannot export CTC.
@CASES.add(ctc_inputs, ("model.pt",))
def ctc(x: Tensor, rows: Tensor, joined: Tensor, steps: Tensor, lengths: Tensor) -> object:
    listed = [6, 3, 4, 5], [3, 3, 0, 2]
    return (
        F.ctc_loss(x, rows, steps, lengths, zero_infinity=True),
        F.ctc_loss(x, joined - 1, steps, lengths, blank=3, reduction="none"),
        F.ctc_loss(x[:, 0], rows[0], steps[0], lengths[0], reduction="none"),
        F.ctc_loss(x[:1], rows, steps.clamp(max=1), lengths, reduction="none"),
        [aten.ctc_loss(x, rows, *listed, 0, 0), aten.ctc_loss(x, joined, *listed, 0, 2, True)],
        [
            aten._ctc_loss(x, rows, steps, lengths)[0],
            aten._ctc_loss(x, joined, *listed, 0, True)[0],
        ],
    )
