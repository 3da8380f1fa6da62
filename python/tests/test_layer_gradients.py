"""The gradients of layers, norms and losses at ties, kinks, zeros and infinities."""

from functools import partial
from math import inf

import poptile
import pytest
import torch
import torch.nn.functional as F
from capturing import Call, plain
from torch import nn


def t(*values):
    return torch.tensor(values)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def model_of(calls):
    """Each call is a function and its arguments, which become parameters."""
    leaves = {
        f"{name} {at}": nn.Parameter(torch.as_tensor(value, dtype=torch.float32).clone())
        for name, (_, *values) in calls.items()
        for at, value in enumerate(values)
    }

    def forward(self, scale):
        total = 0
        for name, (function, *values) in calls.items():
            y = function(*(self.leaves[f"{name} {at}"] for at in range(len(values)))).flatten()
            total = total + (y * (torch.arange(len(y)) % 5 + scale)).sum()
        return poptile.identity_loss(total, "none")

    return Call(forward, leaves=nn.ParameterDict(leaves))


def check_gradients(calls):
    model, scale = model_of(calls), torch.tensor(0.5)
    leaves = dict(model.named_parameters())
    expected = torch.autograd.grad(model(scale), list(leaves.values()), materialize_grads=True)
    options = poptile.Options()
    for name in leaves:
        options.anchorTensor(name, f"Gradient___{name}")
    trainer = poptile.trainingModel(model, options)
    trainer(scale)
    faults = []
    for name, theirs in zip(leaves, expected, strict=True):
        ours, size = trainer.getAnchoredTensor(name), theirs.abs().nan_to_num(0, 0).max()
        if not torch.allclose(ours, theirs, 1e-4, 1e-5 * min(size, 1), equal_nan=True):
            faults.append(f"{name}: {ours.tolist()} is not {theirs.tolist()}")
    assert not faults, "\n".join(faults)


def test_pools_give_each_window_to_one_element():
    ties = (noise(1, 2, 5, 7) * 0.7).round()
    samples = torch.full((1, 2, 2), 0.4)
    check_gradients(
        {
            "overlapping": (lambda x: F.max_pool2d(x, 3, 2, 1), ties),
            "ceil": (lambda x: F.max_pool2d(x, 2, ceil_mode=True), ties),
            "double": (lambda x: F.max_pool2d(x.double(), 3, 1, 1, 2).float(), ties),
            "lowest": (lambda x: F.max_pool1d(x, 2, 1, 1), [[-inf, -inf, -inf]]),
            "adaptive": (lambda x: F.adaptive_max_pool2d(x, (3, 4)), ties),
            "even": (lambda x: F.adaptive_max_pool2d(x, (1, 7)), ties),
            "fractional": (lambda x: F.fractional_max_pool2d(x, 2, 3, None, False, samples), ties),
            "unpool": (lambda x: F.max_unpool1d(x, t([1, 1, 4]), 2), [[1, 2, 3]]),
            "lp": (lambda x: F.lp_pool1d(x, 2, 2), [[0, 0, 0, 2, -1, 1]]),
        }
    )


def test_norms_and_distances_at_zeros_and_ties():
    rows = [[0, 0, 0], [0, 2, -2], [1, -1, 3], [0, 0, 0]]
    calls = {
        "product": (partial(torch.cdist, compute_mode="use_mm_for_euclid_dist"), rows, rows[1:]),
        "cosine": (partial(F.cosine_similarity, eps=3.0), rows, noise(4, 3)),
        "pairwise": (partial(F.pairwise_distance, eps=0), rows, rows[::-1]),
        "normalize": (partial(F.normalize, eps=0.5), rows),
        "renorm": (lambda x: x.renorm(1, 0, 4), rows),
    }
    for at, order in enumerate([0.5, 1, 1.5, 2, 3, inf, -1, -inf]):
        calls[f"norm{at}"] = partial(torch.linalg.vector_norm, ord=order, dim=1), rows
        if order > 0:
            calls[f"cdist{at}"] = partial(torch.cdist, p=order), rows, rows[:2]
            calls[f"pdist{at}"] = partial(F.pdist, p=order), rows
    check_gradients(calls)


def test_losses_at_their_kinks_and_bounds():
    def each(loss, **options):
        return partial(loss, reduction="none", **options)

    logits, halves = [0, 100, -100, -20, 3], [0.3, 0.3, 1, 0, 0.5]
    check_gradients(
        {
            "bce": (each(F.binary_cross_entropy), [0, 0, 1, 1, 0.3, 1e-20], [0, 1, 0, 1, 0.2, 0.5]),
            "logits": (each(F.binary_cross_entropy_with_logits), logits, halves),
            "tiny": (lambda x: F.binary_cross_entropy_with_logits(x, t(0.0)), [-20]),
            "positive": (
                partial(F.binary_cross_entropy_with_logits, weight=t(2.0), pos_weight=t(3.0)),
                logits,
                halves,
            ),
            "kl": (each(F.kl_div), [-1, -2], [0, 0.5]),
            "huber": (each(F.huber_loss), [0, 1, -1, inf], [0, 0, 0, 0]),
            "smooth": (each(F.smooth_l1_loss, beta=2), [0, 2, -inf], [0, 0, 0]),
            "hinge": (lambda x: F.hinge_embedding_loss(x, t(-1, 1, -1)), [1, 1, 0]),
            "ranking": (lambda x, y: F.margin_ranking_loss(x, y, t(1, -1)), [1, 2], [1, 1]),
            "cosine": (lambda x, y: F.cosine_embedding_loss(x, y, t(-1)), [[1, 0]], [[0, 1]]),
            "triplet": (
                each(F.triplet_margin_loss, eps=0),
                [[0, 0], [1, 1]],
                [[0, 1], [1, 1]],
                [[2, 0], [1, 1.5]],
            ),
            "margin": (lambda x: F.multi_margin_loss(x, t(0)), [[2, 1, 1.5]]),
            "labels": (lambda x: F.multilabel_margin_loss(x, t([0, -1, 1])), [[2, 1, 1.5]]),
        }
    )


def test_ignored_targets():
    scores, target = [[1, -inf], [0.5, 2], [-inf, 1], [inf, 0]], t(-100, 0, -100, -100)
    check_gradients(
        {
            "nll": (lambda x: F.nll_loss(x, target, t(2.0, 3.0)), scores),
            "entropy": (lambda x: F.cross_entropy(x, target), scores),
            "smooth": (
                lambda x: F.cross_entropy(x, target, t(2.0, 3.0), label_smoothing=0.2),
                scores,
            ),
            "all": (lambda x: F.cross_entropy(x, t(-100), label_smoothing=0.1), [[2, 1]]),
        }
    )


def test_ctc_with_impossible_and_short_samples():
    targets, lengths = t([1, 1], [1, 2], [2, 1], [1, 1]), ([2, 3, 4, 4], [2, 1, 2, 0])
    scores = noise(4, 4, 3)
    never = scores.clone()
    never[1, 2, 0] = -inf

    def ctc(x, **options):
        return F.ctc_loss(x, targets, *lengths, **options)

    check_gradients(
        {
            "infinite": (ctc, scores),
            "zeroed": (partial(ctc, zero_infinity=True), never),
            "normalized": (lambda x: ctc(x.log_softmax(2), zero_infinity=True), scores),
            "raw": (lambda x: torch._ctc_loss(x, targets, *lengths, 0, True)[0], scores),
        }
    )


def test_hidden_rows_and_saved_statistics():
    x, mask = noise(2, 4, 3), torch.ones(4, 4, dtype=torch.bool).tril(-1)
    attend = partial(F.scaled_dot_product_attention, attn_mask=mask)

    def all_results(op, *arguments):
        return lambda *x: torch.cat([y.flatten() for y in op(*x, *arguments)])

    check_gradients(
        {
            "attention": (attend, x, x.flip(1), x.flip(2)),
            "safe": (lambda x: torch._safe_softmax(x, 1), [[-inf, -inf], [1, 2], [0, -inf]]),
            "batch": (all_results(torch.native_batch_norm, *[None] * 4, True, 0.1, 1e-5), x),
            "layer": (all_results(torch.native_layer_norm, [3], None, None, 1e-5), x),
            "group": (all_results(torch.native_group_norm, None, None, 2, 4, 3, 2, 1e-5), x),
            "weight": (all_results(torch._weight_norm_interface), x, noise(2, 1, 1)),
        }
    )


def test_a_class_weight_has_no_gradient():
    model = model_of({"loss": (lambda x, w: F.cross_entropy(x, t(0), w), [[2, 1]], [1, 2])})
    with pytest.raises(poptile.Error, match="no gradient"):
        poptile.trainingModel(model)(torch.tensor(1.0))


def test_bce_takes_only_probabilities():
    model, half = poptile.inferenceModel(plain(F.binary_cross_entropy)), t(0.5, 0.5)
    torch.testing.assert_close(model(t(0.0, 1.0), half), torch.tensor(50.0))
    for wrong in (1.5, -0.1, torch.nan):
        with pytest.raises(poptile.Error, match=r"an input .* between 0 and 1"):
            model(t(0.5, wrong), half)
        with pytest.raises(poptile.Error, match=r"a target .* between 0 and 1"):
            model(half, t(wrong, 0.5))
