"""Packed sequences, with lengths that are inputs or constants."""

import poptile
import pytest
import torch
from capturing import Call, check, plain, refusal
from gradient_checks import check_training
from torch import nn
from torch.nn.utils.rnn import (
    PackedSequence,
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
)

LAYERS = {
    "lstm": lambda: nn.LSTM(4, 3, 2, bidirectional=True),
    "projected": lambda: nn.LSTM(4, 3, bias=False, proj_size=2, batch_first=True),
    "gru": lambda: nn.GRU(4, 3, 2, bidirectional=True),
    "tanh": lambda: nn.RNN(4, 3),
    "relu": lambda: nn.RNN(4, 3, nonlinearity="relu", bidirectional=True),
}


def batch(*lengths):
    """Samples of five steps, with NaN beyond their lengths."""
    x, lengths = torch.randn(len(lengths), 5, 4), torch.tensor(lengths)
    return x.masked_fill((torch.arange(5) >= lengths[:, None])[..., None], torch.nan), lengths


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_a_layer_on_lengths_that_are_inputs(layer):
    def forward(self, x, lengths):
        output, states = self.layer(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return pad_packed_sequence(output, True, -1.0, total_length=5), states

    check(Call(forward, layer=layer()), batch(2, 5, 3), batch(1, 4, 4))


@pytest.mark.parametrize("lengths", [[4, 2, 2], [1, 1, 1], [2, 5, 3]])
def test_a_layer_on_constant_lengths(lengths):
    def forward(self, x, h):
        packed = pack_padded_sequence(x, lengths, True, enforce_sorted=lengths[0] >= lengths[1])
        output, states = self.layer(packed, (h, -h))
        return output, states, pad_packed_sequence(output), pad_packed_sequence(output, False, 2, 7)

    call = batch(*lengths)[0], torch.randn(4, 3, 3)
    check(Call(forward, layer=LAYERS["lstm"]()), call)


def test_sizes_that_depend_on_the_lengths():
    def forward(self, x, lengths):
        output, _ = self.layer(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return output, pad_packed_sequence(output), output.data.mean(0)

    check(Call(forward, layer=LAYERS["gru"]()), batch(2, 5, 3), batch(1, 2, 1))


@pytest.mark.parametrize("is_constant", [True, False])
def test_ops_on_the_data(is_constant):
    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, [4, 3, 1] if is_constant else lengths, True)
        output, _ = self.layer(PackedSequence(self.linear(packed.data), packed.batch_sizes))
        output.data.mul_(2)
        return pad_packed_sequence(output, total_length=4)

    model = Call(forward, layer=LAYERS["tanh"](), linear=nn.Linear(4, 4))
    check(model, batch(4, 3, 1))


def test_a_list_of_sequences_and_a_packed_argument():
    layer, sequences = LAYERS["lstm"](), [torch.randn(steps, 4) for steps in (2, 4, 1)]
    check(Call(lambda self, *x: self.layer(pack_sequence(x, False)), layer=layer), (*sequences,))
    executor = poptile.inferenceModel(layer)
    for scale in 1, 2:
        packed = pack_sequence([x * scale for x in sequences], enforce_sorted=False)
        torch.testing.assert_close(executor(packed), layer(packed))
    with pytest.raises(poptile.Error, match=r"batch sizes \[3, 2, 1, 1\]"):
        executor(pack_sequence([torch.randn(steps, 4) for steps in (3, 3, 1)], False))


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_gradients(layer, is_constant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.layer = nn.Linear(1, 2), layer(2, 3, 2, bidirectional=True)

        def forward(self, x):
            lengths = [2, 4, 1] if is_constant else (x > 0).sum(1).clamp(min=1)
            packed = pack_padded_sequence(self.first(x[..., None]), lengths, True, False)
            output, states = self.layer(packed)
            padded, _ = pad_packed_sequence(output, total_length=4)
            loss = padded.sin().sum() + states[-1].cos().sum() + output.data.square().mean()
            return padded, poptile.identity_loss(loss, "sum")

    check_training(Model())


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([3, 0], "must be positive"), ([6, 1], "more than the 5 steps"), ([1, 2], "must be sorted")],
)
def test_wrong_lengths(lengths, message):
    def forward(x, lengths):
        return pad_packed_sequence(pack_padded_sequence(x, lengths), total_length=4)[0]

    x = torch.ones(5, 2)
    assert message in refusal(lambda x: forward(x, lengths), x)
    executor = poptile.inferenceModel(plain(forward))
    with pytest.raises(poptile.Error, match=message):
        executor(x, torch.tensor(lengths))
    with pytest.raises(poptile.Error, match="longer than total_length"):
        executor(x, torch.tensor([5, 1]))
