"""Matrix products, attention, convolutions, pooling and normalization."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cases.harness import UNDECOMPOSED, Cases, flags, normal

CASES = Cases()


@CASES.add(lambda: (normal(2, 3, 4), normal(4, 5), normal(4), normal(5)))
def products(x: Tensor, m: Tensor, v: Tensor, bias: Tensor) -> object:
    poisoned = torch.full_like(bias, float("nan"))
    return (
        [x @ m, v @ m, x @ v, v @ v, x.unsqueeze(1) @ x.mT, x[0].mm(m), x.bmm(x.mT)],
        [x[0].mv(v), v.dot(v), v.outer(bias), (x * 3).long() @ (m * 3).long()],
        [F.linear(x, m.t()), F.linear(x, m.t(), bias), F.linear(v, m.t(), bias), F.linear(x, v)],
        [torch.addmm(bias, x[0], m), torch.addmm(bias, x[0], m, beta=0.5, alpha=2)],
        [torch.addmm(poisoned, x[0], m, beta=0), torch.baddbmm(x[..., :1], x, x.mT, alpha=0.5)],
    )


@CASES.add(lambda: tuple(normal(*s, dtype=torch.float16) for s in ((3, 4), (5, 4), (5,))))
def half_layers(x: Tensor, weight: Tensor, bias: Tensor) -> object:
    return F.linear(x, weight, bias), F.layer_norm(x, (4,), weight[0], weight[1]), x.softmax(1)


@CASES.add(lambda: (normal(2, 4, 3, 8), normal(2, 4, 5, 8), normal(2, 4, 5, 6), flags(3, 5)))
def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> object:
    attend = F.scaled_dot_product_attention
    with_hidden_row = mask & (torch.arange(3) > 0).unsqueeze(1)
    return (
        [attend(q, k, v), attend(q, k, v, with_hidden_row), attend(q, k, v, mask * 0.5, scale=0.2)],
        [attend(q, k, v, is_causal=True), attend(q, k[:, :2], v[:, :2], enable_gqa=True)],
        attend(q[0, 0], k[0, 0], v[0, 0]),
    )


@CASES.add(lambda: (normal(2, 4, 6, 7), normal(6, 4, 3, 2), normal(6)))
def convolutions(x: Tensor, w: Tensor, bias: Tensor) -> object:
    line, taps, volume, cube = x[:, :, 0], w[:, :, 0], x.unsqueeze(2), w.unsqueeze(2)
    return (
        [F.conv2d(x, w), F.conv2d(x, w, bias, (2, 1), (1, 2), (1, 2)), F.conv2d(x[0], w, bias)],
        [F.conv2d(x, w[:, :2], bias, groups=2), F.conv2d(x, w[:4, :1], padding=1, groups=4)],
        [F.conv2d(x, w, padding="same"), F.conv2d(x, w, bias, padding="valid", dilation=2)],
        [F.conv1d(line, taps, bias, 2, 1), F.conv1d(line, taps, padding="same", dilation=3)],
        [F.conv3d(volume, cube, bias, padding=(1, 0, 1)), F.conv3d(volume, cube, padding="same")],
    )


@CASES.add(lambda: (normal(2, 3, 6, 7),))
def pooling(x: Tensor) -> object:
    line, volume = x[:, :, 0], x.unsqueeze(1)
    return (
        [F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x[0], (2, 3), 2, 1, 1, True)],
        [F.max_pool2d(x, 2, 1, dilation=2), F.max_pool1d(line, 3, 2), F.max_pool3d(volume, 2)],
        [F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 3, 2, 1, True, False)],
        [F.avg_pool1d(line, 2, ceil_mode=True), F.avg_pool3d(volume, (1, 2, 3))],
        [F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (3, 7))],
        [F.adaptive_avg_pool2d(x, (6, 7)), F.adaptive_avg_pool1d(x[0].mT, 2)],
        F.adaptive_avg_pool3d(volume, (3, 2, 1)),
    )


@CASES.add(lambda: (normal(2, 4, 3) * 2 + 1, normal(4), normal(4), normal(3)))
def normalization(x: Tensor, scale: Tensor, bias: Tensor, last: Tensor) -> object:
    mean, variance = bias * 0.5, scale.abs() + 0.1
    return (
        [x.softmax(1), x.log_softmax(-1), x.softmax(0, torch.float64), (x * 100).log_softmax(0)],
        [F.batch_norm(x, mean, variance, scale, bias), F.batch_norm(x, mean, variance, eps=0.1)],
        [F.batch_norm(x, None, None, scale, bias, training=True), F.instance_norm(x)],
        [F.instance_norm(x, weight=scale, bias=bias), F.layer_norm(x, (4, 3))],
        F.instance_norm(x, mean, variance, use_input_stats=False),
        [F.layer_norm(x, (3,), last, last, 1e-3), F.layer_norm(x, (3,), None, last)],
        [F.group_norm(x, 2, scale, bias), F.group_norm(x, 1), F.rms_norm(x, (3,), last)],
        F.rms_norm(x, (4, 3), eps=0.5),
    )


@CASES.add(lambda: (normal(2, 3, 8, 8),))
class ResidualBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        norm = nn.BatchNorm2d(3)
        norm.running_mean, norm.running_var = normal(3), normal(3).abs() + 0.5
        self.body = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), norm, nn.ReLU(inplace=True))
        self.head = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(inplace=True), nn.Linear(3, 2)
        )

    def forward(self, x: Tensor) -> object:
        y = self.body(x)
        y += x
        return self.head(y)


@CASES.add(lambda: (normal(5, 2, 8),), UNDECOMPOSED)
class TransformerLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16)

    def forward(self, x: Tensor) -> object:
        return self.layer(x)
