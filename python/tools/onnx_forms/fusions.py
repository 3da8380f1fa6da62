"""ONNX Runtime's fused ops on floats."""

from typing import Any

import numpy as np

from onnx_forms.case import Case, floats, i32, integers, node

ROWS = floats(2, 3, 8)
HALVES = ROWS.astype(np.float16)
TOKENS = integers(0, 9, 2, 3)
MASK = i32([[1, 1, 1], [1, 0, 0]])


def conv(*more: Any, **attributes: Any) -> Case:
    inputs = [floats(2, 4, 5, 5), floats(6, 2, 3, 3), floats(6), *more]
    return node("FusedConv", inputs, group=2, pads=[1, 0, 1, 0], **attributes)


def gemm(activation: str, **numbers: float) -> Case:
    attributes: dict[str, Any] = {f"activation_{name}": x for name, x in numbers.items()}
    inputs = [floats(3, 4), floats(5, 4), floats(5)]
    return node("FusedGemm", inputs, transB=1, alpha=0.5, activation=activation, **attributes)


def embed(segments: Any, *more: Any, outputs: tuple[int, ...] = (0, 1)) -> Case:
    table = None if segments is None else floats(2, 8)
    inputs = [TOKENS, segments, floats(9, 8), floats(5, 8), table, floats(8), floats(8), *more]
    return node("EmbedLayerNormalization", inputs, outputs, epsilon=1e-3)


CASES = {
    "conv_plain": conv(),
    **{f"conv_{name}": conv(activation=name) for name in ("Relu", "Tanh", "Sigmoid")},
    "conv_sum": conv(floats(2, 6, 5, 3), activation="Relu"),
    "conv_leaky": conv(activation="LeakyRelu", activation_params=[0.3]),
    "conv_clip": conv(activation="Clip", activation_params=[-1.0, 2.0]),
    "conv_hard_sigmoid": conv(activation="HardSigmoid", activation_params=[0.1, 0.4]),
    **{f"gemm_{name}": gemm(name) for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")},
    **{f"gemm_{name}": gemm(name, alpha=0.3) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")},
    **{f"gemm_{name}": gemm(name, alpha=0.3, beta=0.6) for name in ("HardSigmoid", "ScaledTanh")},
    "gemm_Selu": gemm("Selu", alpha=1.2, gamma=0.7),
    "matmul_scaled": node("FusedMatMul", [ROWS, floats(2, 5, 8)], transB=1, alpha=0.25),
    "matmul_vector": node("FusedMatMul", [floats(3), ROWS], transA=1),
    "matmul_batches": node(
        "FusedMatMul",
        [floats(4, 2, 3, 5), floats(4, 2, 3, 6)],
        transA=1,
        transBatchA=1,
        transBatchB=1,
    ),
    "matmul_old_name": node("TransposeMatMul", [ROWS, floats(3, 4)], transA=1),
    "gelu": node("Gelu", [ROWS]),
    "gelu_bias": node("BiasGelu", [ROWS, floats(8)]),
    "gelu_fast": node("FastGelu", [ROWS]),
    "gelu_fast_bias": node("FastGelu", [ROWS, floats(8)]),
    "gelu_quick": node("QuickGelu", [ROWS]),
    "gelu_quick_swish": node("QuickGelu", [ROWS], alpha=1.0),
    "grid_sample": node("GridSample", [floats(1, 2, 4, 5), floats(1, 3, 3, 2)], mode="bicubic"),
    "triangle": node("Trilu", [ROWS, 1], upper=0),
    "norm_before_17": node("LayerNormalization", [ROWS, floats(8), floats(8)], (0, 1, 2), ""),
    "norm_simplified": node("SimplifiedLayerNormalization", [ROWS, floats(8)], (0, 1), ""),
    "skip": node("SkipLayerNormalization", [ROWS, floats(3, 8), floats(8)]),
    "skip_sum": node(
        "SkipLayerNormalization", [ROWS, floats(2, 3, 8), *floats(3, 8)], (0, 3), epsilon=0.1
    ),
    "skip_halves": node(
        "SkipLayerNormalization", [HALVES, HALVES[::-1], *floats(3, 8, dtype=np.float16)], (0, 3)
    ),
    "skip_simplified": node(
        "SkipSimplifiedLayerNormalization", [ROWS, floats(1, 3, 8), *floats(2, 8)], (0, 3)
    ),
    "embed": embed(None),
    "embed_segments": embed(TOKENS % 2, MASK, outputs=(0, 1, 2)),
    "embed_positions": embed(None, MASK, integers(0, 5, 2, 3)),
    "embed_shared_positions": embed(None, None, integers(0, 5, 1, 3)),
}
