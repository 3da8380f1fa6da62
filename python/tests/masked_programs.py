"""Programs with shapes that depend on data.

Each takes `x[6, 4]`, a `mask[6]` of its rows and `labels[6]` below 4. The rows outside the mask
hold infinities and NaN, which no result may show.
"""

import math

import torch
import torch.nn.functional as F

MASKS = [[1, 0, 1, 1, 0, 1], [0] * 6, [1] * 6, [0, 0, 0, 0, 1, 0], [0, 1, 1, 0, 0, 0]]
WEIGHT = torch.linspace(-1, 2, 12).view(3, 4)


def inputs(mask, is_clean=False):
    mask = torch.tensor(mask, dtype=torch.bool)
    x = torch.randn(6, 4)
    if not is_clean:
        x[~mask] = torch.tensor([math.nan, math.inf, -math.inf, 0])
    return x, mask, torch.randint(4, (6,))


def _written(x, mask, labels):
    y = x[mask]
    y += 1
    y[:, 0] = 5
    y[:2] *= 2
    return y.relu_()


def _put_back(x, mask, labels):
    y = torch.zeros(6, 4)
    y[mask] = x[mask].tanh()
    y[labels[mask], 1] = 7
    return y


def _prefix_written(x, mask, labels):
    y = torch.ones(6, 4)
    y[: mask.sum()] = x[mask]
    return y


def _sized(x, mask, labels):
    n = x[mask].shape[0]
    return (
        torch.ones(n + 2, 3),
        torch.arange(n) * n,
        torch.full((2, n), n),
        x[mask].new_zeros(2 * n),
    )


def _copied(x, mask, labels):
    y = x[mask]
    left = y[:, :2].clone()
    left *= 10
    y += 1
    return y, left, y.T.neg().contiguous().mul_(2)


def _padded_back(x, mask, labels):
    y = x[mask]
    rest = y.new_zeros(6 - y.shape[0], 4)
    return torch.cat([y, rest]) + labels[:, None], torch.cat([y, x[~mask].isnan()]) * WEIGHT[
        0
    ].repeat(6, 1)


def _experts(x, mask, labels):
    y = torch.zeros(6, 3)
    for expert in range(3):
        (rows,) = torch.where(mask & (labels == expert))
        y.index_add_(0, rows, F.linear(x[rows], WEIGHT * expert).sigmoid())
    return y


def _in_a_branch(x, mask, labels):
    y = x[mask]
    return torch.cond(labels[0] > 1, lambda: y.sum(0), lambda: (y * y).sum(0), ())


PROGRAMS = {
    "rows": lambda x, m, _: x[m],
    "columns": lambda x, m, _: x.T[:, m],
    "elements": lambda x, m, _: x[m[:, None] & (x > 0)],
    "masked_select": lambda x, m, _: x.masked_select(m[:, None]),
    "beside an index": lambda x, m, k: (x[m, k[m]], x[m, 1], x[m, 1:]),
    "twice": lambda x, m, _: x[m][x[m][:, 0] > 0],
    "nonzero": lambda x, m, _: (
        m.nonzero(),
        (x[m] > 0).nonzero(),
        torch.where(m[:, None] & (x > 0)),
    ),
    "unique": lambda _, m, k: (k.unique(), k[m].unique(return_inverse=True, return_counts=True)),
    "unique rows": lambda x, m, _: (x[m, :2] > 0).long().unique(dim=0, return_counts=True),
    "consecutive": lambda _, m, k: (k // 2)[m].unique_consecutive(True, True),
    "repeated": lambda x, m, k: (x.repeat_interleave(m * k, 0), torch.repeat_interleave(k[m])),
    "bincount": lambda _, m, k: k[m].bincount(minlength=4),
    "maps": lambda x, m, k: (x[m].abs().log() / x[m].exp(), 12 // (k[m] + 1), F.gelu(x[m])),
    "products": lambda x, m, _: (
        F.linear(x[m], WEIGHT, WEIGHT[:, 0]),
        x[m].T @ x[m],
        x[m] @ x[m].T,
    ),
    "two counts": lambda x, m, k: x[m][:, None, 0] - x[m & (k > 0)][None, :, 1],
    "sums": lambda x, m, _: (x[m].sum(), x[m].prod(0), x[m].norm(), x[m].logsumexp(0), x[m].sum(1)),
    "means": lambda x, m, _: (x[m].mean(), x[m].mean(0), x[m].mean(1), x[m].nanmean()),
    "variances": lambda x, m, _: (x[m].var(0), x[m].std(0), x[m].std(correction=0)),
    "centred": lambda x, m, _: (x[m] - x[m].mean(0)) / x[m].abs().sum(),
    "truths": lambda x, m, _: ((x[m] > 0).any(), (x[m] > -3).all(), x[m].count_nonzero(0)),
    "medians": lambda x, m, _: x[m].median(),
    "scans": lambda x, m, _: (
        x[m].cumsum(0),
        x[m].cumprod(0),
        x[m].cummax(0),
        x[m].logcumsumexp(0),
    ),
    "softmax": lambda x, m, _: (x[m].softmax(0), x[m].log_softmax(0), x[m].softmax(1)),
    "sorted": lambda x, m, _: (x[m].sort(0), x[m].argsort(0, descending=True), x[m].topk(2)),
    "searched": lambda x, m, k: torch.searchsorted(x[m][:, 0].sort().values.contiguous(), k - 1.5),
    "joined": lambda x, m, k: (torch.cat([x[m], WEIGHT, x[m & (k > 1)]]), torch.stack([x[m]] * 2)),
    "reshaped": lambda x, m, _: (
        x[m].flatten(),
        x[m].T.flatten(),
        x[m].view(-1, 2),
        x[m].view(2, -1),
    ),
    "regrouped": lambda x, m, _: x[m[:, None].expand(6, 4)].view(-1, 4),
    "sliced": lambda x, m, _: (x[m][:2], x[m][1:], x[m][-2:], x[m][:-1], x[m][::2], x[m][1:-1, 2]),
    "reversed": lambda x, m, _: (
        x[m].flip(0),
        F.pad(x[m], (0, 0, 1, 2), value=3.0),
        x[m].repeat(2, 1),
    ),
    "less the first": lambda x, m, _: x[m] - x[m][:1],
    "rolled": lambda x, m, _: (x[m].roll(3, 0), x[m].roll((-9, 1), (0, 1)), x[m].roll(5)),
    "neighbours": lambda x, m, _: x[m][1:] - x[m][:-1],
    "as an index": lambda x, m, k: (
        WEIGHT.T[k[m]],
        F.embedding(k[m], WEIGHT.T),
        F.one_hot(k[m], 4),
    ),
    "gathered from": lambda x, m, k: (x[m][x[m][:, 0].argsort() - 1], x[m].gather(1, k[m, None])),
    "scattered": lambda x, m, k: (
        torch.zeros(4, 4).index_add(0, k[m], x[m]),
        torch.zeros(4).scatter_reduce(0, k[m], x[m][:, 0], "mean", include_self=False),
        torch.zeros(4).scatter_reduce(0, k[m], x[m][:, 0], "amax"),
        torch.zeros(6, 4).masked_scatter(m[:, None], x[m]),
    ),
    "layers": lambda x, m, _: (
        F.layer_norm(x[m], [4]),
        F.conv1d(x[m][:, None], WEIGHT[:, None, :2]),
    ),
    "attention": lambda x, m, _: F.scaled_dot_product_attention(*[x[m][None]] * 3),
    "losses": lambda x, m, k: (
        F.mse_loss(x[m], x[m] * 2),
        F.l1_loss(x[m][:, 0], k[m].float(), reduction="sum"),
        F.cross_entropy(x[m], k[m], WEIGHT[2], label_smoothing=0.1),
        F.cross_entropy(x[m], k[m], reduction="none"),
        F.binary_cross_entropy_with_logits(x[m], x[m].detach().sigmoid() / 2),
        F.binary_cross_entropy(x[m].sigmoid(), torch.ones_like(x[m])),
        F.kl_div(x[m].log_softmax(1), x[m].flip(1).softmax(1), reduction="batchmean"),
    ),
    "written": _written,
    "put back": _put_back,
    "prefix written": _prefix_written,
    "sized": _sized,
    "copied": _copied,
    "padded back": _padded_back,
    "experts": _experts,
    "in a branch": _in_a_branch,
}
