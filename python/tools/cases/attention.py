"""Attention, and the Transformer modules."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cases.harness import UNDECOMPOSED, Cases, flags, normal

CASES = Cases()
aten = torch.ops.aten


# PyTorch's decomposition of the flash form returns the weights in place of `logsumexp`.
@CASES.add(
    lambda: (normal(2, 4, 3, 8), normal(2, 4, 5, 8), normal(2, 4, 5, 8), flags(3, 5)), UNDECOMPOSED
)
def attention_forms(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> object:
    attend = F.scaled_dot_product_attention
    flash = aten._scaled_dot_product_flash_attention_for_cpu
    math = aten._scaled_dot_product_attention_math
    return (
        (flash(q, k, v), flash(q, k, v, is_causal=True, scale=0.3)),
        (flash(q, k, v, attn_mask=mask * 2.0), math(q, k, v, mask * 2.0)),
        math(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True),
        [attend(q, k[:, :, :0], v[:, :, :0]), attend(q[:0], k[:0], v[:0])],
        attend(q, k[:1], v[:1], mask[:1] | (torch.arange(5) == 0)),
    )


@CASES.add(lambda: (normal(2, 5, 8), flags(2, 5) & (torch.arange(5) > 0)))
class FusedTransformer(nn.Module):
    """With the batch first and no gradients, tracing records one op for each of these modules."""

    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.post_norm = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.pre_norm = nn.TransformerEncoderLayer(
            8, 4, 16, activation="gelu", batch_first=True, norm_first=True
        )

    def forward(self, x: Tensor, padding: Tensor) -> object:
        future = torch.arange(5).unsqueeze(1) < torch.arange(5)
        return (
            (self.attention(x, x, x), self.attention(x, x, x, need_weights=False)[0]),
            self.attention(x, x, x, padding, average_attn_weights=False),
            [self.post_norm(x), self.post_norm(x, future), self.pre_norm(x, future, padding)],
            self.pre_norm(x, src_key_padding_mask=padding),
        )
