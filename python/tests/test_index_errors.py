"""Indices, offsets and counts that PyTorch rejects by their values are errors here too."""

import poptile
import pytest
import torch
import torch.nn.functional as F
from capturing import plain

X = torch.arange(12.0).view(3, 4)


def assign(x, index, values):
    x = x.clone()
    x[index] = values
    return x


# A function of `X` and a tensor, a value of that tensor that is right, and some that are not.
CALLS = {
    "take": (lambda x, i: x.take(i), [11, -12], [[12, 0], [-13, 0]]),
    "joined": (lambda x, i: x[i[:1], i[1:]], [2, -4], [[0, 4], [1, -5], [3, 0]]),
    "index_put": (lambda x, i: assign(x, (i[:1], i[1:]), 1.0), [-3, 3], [[0, 4], [1, -5]]),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:1]), [2], [[3], [-1]]),
    "index_add": (lambda x, i: x.index_add(1, i, x[:, :2]), [3, 3], [[0, 4], [-1, 0]]),
    "index_fill": (lambda x, i: x.index_fill(0, i, 1), [-3], [[3], [-4]]),
    "scatter": (lambda x, i: x.scatter(0, i[:, None].expand(2, 4), 1), [0, 2], [[0, 3], [-1, 0]]),
    "masked_scatter": (lambda x, n: x.masked_scatter(x < n, x[0]), 4, [5]),
    "mask": (lambda x, n: assign(x, x < n, x[1]), 4, [3, 5]),
    "embedding_bag": (
        lambda x, offsets: F.embedding_bag(torch.arange(3), x, offsets),
        [0, 3],
        [[1, 2], [0, 4]],
    ),
    "segment_reduce": (
        lambda x, lengths: torch.segment_reduce(x, "sum", lengths=lengths),
        [1, 2],
        [[1, 1], [2, 2], [-1, 4]],
    ),
    "quantile": (lambda x, q: x.quantile(q), [1.0], [[1.01], [-0.01]]),
    "cov": (lambda x, counts: x.cov(fweights=counts), [1, 2, 0, 1], [[1, 2, -1, 1]]),
    "histc": (lambda x, scale: (x * scale).histc(3), 2.0, [float("inf")]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_value_out_of_range_is_an_error(name):
    function, right, wrong = CALLS[name]
    model = poptile.inferenceModel(plain(function).eval())
    torch.testing.assert_close(model(X, torch.tensor(right)), function(X, torch.tensor(right)))
    for values in map(torch.tensor, wrong):
        with pytest.raises((IndexError, RuntimeError)):
            function(X, values)
        with pytest.raises(
            poptile.Error, match=r"out of range|must|cannot be|do not suit|not finite"
        ):
            model(X, values)


def test_an_index_that_is_expanded_across_features_is_held_once():
    def layer(x, target):
        return torch.zeros_like(x).scatter_add(0, target[:, None].expand_as(x), x)

    model = poptile.inferenceModel(plain(layer).eval())
    model.compile(torch.randn(50, 16), torch.randint(50, (50,)))
    (scatter,) = [line for line in model.stage("optimized").splitlines() if "Scatter(" in line]
    assert "f32[1,50,16]" in scatter
