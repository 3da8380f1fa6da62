"""ONNX Runtime's attention. Most cases have 2 samples of 3 steps, in 2 heads of 4."""

from typing import Any

import numpy as np
import onnx

from onnx_forms.case import Case, floats, i7, i32, integers, node, scales, u8

X = floats(2, 3, 8)
MASKS = {
    "ends": i32([3, 1]),
    "starts": i32([3, 2, 1, 0]),
    "flags": i32([[0, 1, 1], [1, 1, 0]]),
    "matrix": integers(0, 2, 2, 3, 3) | np.eye(3, dtype=np.int32),
}


def packed(*more: Any, outputs: tuple[int, ...] = (0,), **attributes: Any) -> Case:
    inputs = [X, floats(8, 24) / 3, floats(24), *more]
    return node("Attention", inputs, outputs, num_heads=2, **attributes)


def separate(*more: Any, outputs: tuple[int, ...] = (0,), **attributes: Any) -> Case:
    return node("MultiHeadAttention", [X, *more], outputs, num_heads=2, **attributes)


def grouped(
    steps: int, kept: int, lengths: list[int], *more: Any, joined: bool = False, **attributes: Any
) -> Case:
    """4 heads of 16 share 2. The cache has room for `kept` steps."""
    parts = [floats(len(lengths), steps, heads * 16) for heads in (4, 2, 2)]
    inputs: list[Any] = [np.concatenate(parts, 2), None, None] if joined else parts
    past = floats(2, len(lengths), 2, kept, 16) if kept else [None, None]
    inputs = [*inputs, *past, i32(lengths) - 1, np.int32(max(lengths)), *more]
    return node("GroupQueryAttention", inputs, (0, 1, 2), num_heads=4, kv_num_heads=2, **attributes)


def with_scores() -> Case:
    """ONNX Runtime cannot infer their type."""
    case = separate(*floats(2, 2, 3, 8), None, None, floats(1, 2, 3, 3), outputs=(0, 1, 2, 3))
    case.model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return case


SELF = [*floats(2, 2, 3, 8)]
PAST = floats(2, 2, 2, 2, 4)
LONG_MASK = i32([[0, 1, 1, 1, 1], [1, 1, 1, 0, 1]])
TABLES = floats(2, 9, 8)
CASES = {
    "attention": packed(),
    **{f"attention_{name}": packed(mask) for name, mask in MASKS.items()},
    **{
        f"attention_causal_{name}": packed(mask, unidirectional=1, mask_filter_value=-2.0)
        for name, mask in MASKS.items()
    },
    "attention_offsets": packed(i32([3, 1, 0, 3, 4, 0, 3, 4])),
    "attention_one_flag": packed(i32([[1], [0]])),
    "attention_bias": packed(MASKS["flags"], None, floats(1, 2, 3, 3), scale=0.3),
    "attention_past": packed(LONG_MASK, PAST, outputs=(0, 1), unidirectional=1),
    "attention_widths": node(
        "Attention", [X, floats(8, 14) / 3, floats(14)], num_heads=2, qkv_hidden_sizes=[4, 4, 6]
    ),
    "qattention": node(
        "QAttention", [u8(2, 3, 8), i7(8, 24), floats(24), scales(), scales()], num_heads=2
    ),
    "qattention_past": node(
        "QAttention",
        [u8(2, 3, 8), i7(8, 24), floats(24), scales(), scales(24), LONG_MASK, u8(), i7(24), PAST],
        (0, 1),
        num_heads=2,
        unidirectional=1,
    ),
    "heads_cross": separate(floats(2, 5, 8), floats(2, 5, 6), floats(22), LONG_MASK),
    "heads_cached": separate(*floats(2, 2, 2, 5, 4), floats(24)),
    "heads_causal": separate(*SELF, unidirectional=1, scale=0.9),
    "heads_causal_cross": separate(*floats(2, 2, 5, 8), unidirectional=1),
    **{f"heads_{it}": separate(*SELF, None, MASKS[it]) for it in ("ends", "flags", "matrix")},
    "heads_past": separate(
        *SELF, floats(24), LONG_MASK, floats(2, 1, 3, 5), *PAST, outputs=(0, 1, 2), unidirectional=1
    ),
    "heads_scores": with_scores(),
    "rotary": node("RotaryEmbedding", [X, integers(0, 9, 2, 3, dtype=np.int64), *floats(2, 9, 2)]),
    "rotary_offset": node("RotaryEmbedding", [floats(2, 2, 3, 16), [4], *TABLES], interleaved=1),
    "rotary_part": node(
        "RotaryEmbedding", [X, [0], *floats(2, 9, 1)], num_heads=2, rotary_embedding_dim=2
    ),
    "grouped_prompt": grouped(3, 0, [3, 3]),
    "grouped_padded": grouped(4, 0, [4, 2]),
    "grouped_room": grouped(3, 6, [3, 3], joined=True),
    "grouped_step": grouped(1, 4, [5, 3], *TABLES, do_rotary=1),
    "grouped_step_in_room": grouped(1, 7, [2, 5], scale=0.2, softcap=1.5),
    "grouped_more": grouped(3, 2, [5], *TABLES, joined=True, do_rotary=1, rotary_interleaved=1),
    "grouped_positions": grouped(1, 4, [5, 3], *TABLES, [[7], [1]], do_rotary=1),
    "grouped_prompt_positions": grouped(3, 0, [3, 3], *TABLES, [[2, 5, 1], [4, 0, 3]], do_rotary=1),
    "grouped_window": grouped(5, 0, [5, 5], local_window_size=2),
    "grouped_padded_window": grouped(5, 0, [5, 2], local_window_size=2),
    "grouped_bias": grouped(1, 6, [5, 3], None, None, None, floats(2, 1, 1, 5), softcap=2.0),
    "grouped_sinks": grouped(3, 0, [3, 3], None, None, None, None, floats(4)),
    "grouped_smooth": grouped(3, 0, [3, 3], smooth_softmax=1),
    "grouped_both_ways": grouped(3, 0, [3, 2], causal=0),
}
