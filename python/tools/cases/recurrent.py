"""Recurrent layers and their cells."""

from torch import Tensor, nn

from cases.harness import UNDECOMPOSED, Cases, normal

CASES = Cases()


@CASES.add(lambda: (normal(3, 2, 4), normal(4, 2, 3)))
class RecurrentLayers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tanh = nn.RNN(4, 3, 2, bidirectional=True)
        self.relu = nn.RNN(4, 3, nonlinearity="relu", bias=False, batch_first=True)
        self.gru = nn.GRU(4, 3, 2, bidirectional=True)
        self.lstm = nn.LSTM(4, 3, 2, bidirectional=True)
        self.projected = nn.LSTM(4, 3, bias=False, batch_first=True, proj_size=2)

    def forward(self, x: Tensor, state: Tensor) -> object:
        return (
            (self.tanh(x, state), self.relu(x), self.relu(x[0]), self.gru(x, state)),
            (self.lstm(x, (state, state * 2)), self.projected(x), self.projected(x[:, :1])),
        )


@CASES.add(lambda: (normal(3, 2), normal(5, 2)), UNDECOMPOSED)
def padded_sequences(x: Tensor, y: Tensor) -> object:
    pad = nn.utils.rnn.pad_sequence
    return pad([x, y, x[:1]]), pad([y[:, 0].long(), x[:, 0].long()], True, -2.0, "left")


@CASES.add(lambda: (normal(2, 4), normal(2, 3)))
class RecurrentCells(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tanh, self.relu = nn.RNNCell(4, 3), nn.RNNCell(4, 3, False, "relu")
        self.gru, self.lstm = nn.GRUCell(4, 3), nn.LSTMCell(4, 3)

    def forward(self, x: Tensor, state: Tensor) -> object:
        return (
            [self.tanh(x, state), self.relu(x), self.gru(x, state), self.gru(x[0])],
            (self.lstm(x, (state, -state)), self.lstm(x[0])),
        )
