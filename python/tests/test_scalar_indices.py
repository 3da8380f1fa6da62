"""Indexing by a rank-0 tensor, whose value only the device knows."""

import poptile
import pytest
import torch
from capturing import check, line_of, plain, refusal

INDICES = [
    lambda i, j: i,
    lambda i, j: (slice(None), i),
    lambda i, j: (i, j),
    lambda i, j: (i, slice(1, None), j),
    lambda i, j: (..., i),
    lambda i, j: (None, 1, ..., j, None),
    lambda i, j: (i, ..., 0, j),
]


def calls():
    x = torch.randn(3, 4, 5, 6)
    return [(x, torch.tensor(i), torch.tensor(j, dtype=torch.int32)) for i, j in [(2, 0), (-1, -3)]]


@pytest.mark.parametrize("index", INDICES)
def test_reading(index):
    check(lambda x, i, j: x[index(i, j)], *calls())


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("value", [lambda old: 2, lambda old: old[None] * 2, lambda old: old > 0])
def test_writing(index, value):
    def forward(x, i, j):
        x[index(i, j)] = value(x[index(i, j)])
        return x + 1

    check(forward, *calls())


@pytest.mark.parametrize("index", [lambda m: m, lambda m: (1, m), lambda m: (..., m, slice(None))])
@pytest.mark.parametrize("value", [lambda x: 2, lambda x: x[0, 0] * 2])
def test_writing_under_a_truth_value(index, value):
    def forward(x, mask):
        x[index(mask)] = value(x)
        return x + 1

    check(forward, *((torch.randn(2, 3, 4), torch.tensor(mask)) for mask in (True, False)))


def test_an_index_out_of_range():
    with pytest.raises(poptile.Error, match="out of range"):
        poptile.inferenceModel(plain(lambda x, i: x[i]))(torch.ones(3), torch.tensor(3))


def test_a_write_that_pytorch_would_pass_to_the_base():
    def forward(x, i):
        x[i][1:].zero_()
        return x

    assert line_of(forward, 1) in refusal(forward, torch.ones(3, 2), torch.tensor(1))


def test_a_write_that_pytorch_would_show_in_the_result():
    def forward(x, i):
        row = x[i][i]
        x.zero_()
        return row + 1

    assert line_of(forward, 3) in refusal(forward, torch.ones(3, 2), torch.tensor(1))
