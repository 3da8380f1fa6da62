"""The native forms of softmax and the norms, their gradients, and running statistics."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cases.harness import EXPORTED, Cases, normal

CASES = Cases()
aten = torch.ops.aten


@CASES.add(lambda: (normal(3, 4), normal(3, 4)))
def softmax_forms(x: Tensor, dy: Tensor) -> object:
    hidden = x.masked_fill(torch.arange(4) >= torch.arange(3).unsqueeze(1), float("-inf"))
    return (
        [torch.special.softmax(x, 0), torch.special.log_softmax(x, 1, dtype=torch.float64)],
        [aten._safe_softmax(hidden, 1), hidden.softmax(1), x[0, 0].softmax(0), x[:0].softmax(0)],
        aten._softmax_backward_data(dy, x.softmax(0), 0, x.dtype),
        aten._log_softmax_backward_data(dy, x.log_softmax(1), -1, x.dtype),
    )


@CASES.add(lambda: (normal(2, 4, 3) + 1, normal(2, 4, 3), normal(4, 3), normal(4, 3)), EXPORTED)
def native_norms(x: Tensor, dy: Tensor, scale: Tensor, bias: Tensor) -> object:
    gains, sizes, every = scale[:, 0].contiguous(), (2, 4, 3, 2), [True] * 3
    layer = aten.native_layer_norm(x, [4, 3], scale, bias, 0.1)
    group = aten.native_group_norm(x, gains, None, *sizes, 0.1)
    return (
        [layer, aten.native_layer_norm_backward(dy, x, [4, 3], *layer[1:], scale, bias, every)],
        [group, aten.native_group_norm_backward(dy, x, *group[1:], gains, *sizes, every)],
        aten._weight_norm_interface(scale, gains.unsqueeze(1), 0),
        [torch.norm_except_dim(x, 2, 1), torch.norm_except_dim(x, 3, -1)],
    )


@CASES.add(lambda: (normal(3, 4, 5) * 2 + 1, normal(4), normal(4)))
class RunningStatistics(nn.Module):
    """Each op that updates them has a pair of its own."""

    def __init__(self) -> None:
        super().__init__()
        for index in range(6):
            self.register_buffer(f"mean{index}", normal(4))
            self.register_buffer(f"variance{index}", normal(4).abs() + 0.5)

    def pair(self, index: int) -> tuple[Tensor, Tensor]:
        return self.get_buffer(f"mean{index}"), self.get_buffer(f"variance{index}")

    def forward(self, x: Tensor, scale: Tensor, bias: Tensor) -> object:
        return (
            F.batch_norm(x, *self.pair(0), scale, bias, True, 0.3),
            F.instance_norm(x, *self.pair(1), None, bias, True, 0.3),
            aten.native_batch_norm(x, scale, None, *self.pair(2), True, 0.5, 0.1),
            aten._native_batch_norm_legit(x[..., 0], None, None, *self.pair(3), True, 1.0, 0.1),
            aten._batch_norm_with_update(x, scale, bias, *self.pair(4), 0.2, 0.1),
            aten._batch_norm_no_update(x, scale, bias, *self.pair(5), 0.2, 0.1),
            aten._native_batch_norm_legit(x, scale, bias, True, 0.1, 0.1),
        )
