"""ONNX Runtime's ops on quantized tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from onnx_forms.case import Array, Case, floats, i7, i8, i32, integers, node, scales, u8

INT4 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
UINT4 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.UINT4)


def like(x: Array, factor: float = 1) -> list[Array]:
    """A scale and a zero point for integers like those of `x`."""
    middle = np.iinfo(x.dtype).min + 128
    return [scales() * np.float32(factor), integers(middle - 20, middle + 20, dtype=x.dtype)]


def quantized(x: Array) -> list[Array]:
    return [x, *like(x)]


def of_bytes(kind: str, draw: Callable[..., Array]) -> dict[str, Case]:
    x, image = draw(2, 5, 16), draw(2, 3, 8, 7)
    least = np.iinfo(x.dtype).min
    every = np.arange(least, least + 256).astype(x.dtype)
    # With one scale on both sides, many means are ties.
    same = like(x)

    def binary(op: str, left: Array, right: Array) -> Case:
        return node(op, [*quantized(left), *quantized(right), *like(x, 2)])

    def pool(**attributes: Any) -> Case:
        return node("QLinearAveragePool", [image, *same, *same], **attributes)

    def softmax(scale: float, **attributes: Any) -> Case:
        inputs = [*quantized(x), np.float32(scale), every[0]]
        return node("QLinearSoftmax", inputs, **attributes)

    overhang: dict[str, Any] = {
        "kernel_shape": [3, 2],
        "strides": [2, 2],
        "pads": [1, 0, 1, 0],
        "ceil_mode": 1,
    }
    half, one, odd = np.float32(0.5), np.float32(1), every[129]
    cases = {
        "add": binary("QLinearAdd", *np.meshgrid(every, every)),
        "add_rows": binary("QLinearAdd", every[:, None], every),
        "add_columns": binary("QLinearAdd", every, every[:, None]),
        "add_ties": node("QLinearAdd", [x, half, same[1], x[::-1], half, same[1], one, odd]),
        "not_finite": node("QuantizeLinear", [np.array([np.nan, np.inf, -np.inf], "f"), *same]),
        "mul": binary("QLinearMul", every[:, None], every),
        "sigmoid": node("QLinearSigmoid", [*quantized(every), np.float32(1 / 256), every[0]]),
        "leaky": node("QLinearLeakyRelu", [*quantized(every), *like(x)], alpha=0.2),
        "softmax": softmax(1 / 256, opset=13),
        "softmax_axis": softmax(0.0037, opset=13, axis=1),
        "softmax_old": softmax(1 / 256, opset=11, axis=1),
        "concat": node("QLinearConcat", [*same, x, *same, *quantized(draw(2, 1, 16))], axis=-2),
        "where": node("QLinearWhere", [x > 9, *quantized(x), *quantized(draw(16)), *like(x)]),
        "pool": pool(kernel_shape=[2, 2]),
        "pool_overhang": pool(**overhang),
        "pool_counts_pads": pool(count_include_pad=1, **overhang),
        "pool_whole": pool(kernel_shape=[8, 7]),
        "pool_last": pool(kernel_shape=[2, 3], channels_last=1, auto_pad="SAME_UPPER"),
        "global": node("QLinearGlobalAveragePool", [*quantized(image), *like(x, 0.2)]),
        "global_last": node("QLinearGlobalAveragePool", [image, *same, *same], channels_last=1),
        "max_pool_last": node("NhwcMaxPool", [image], **overhang),
        "conv_last": node(
            "QLinearConv",
            [*quantized(image), i7(4, 7, 2, 2), scales(4), np.int8(0), *like(x, 4)],
            channels_last=1,
            pads=[1, 0, 0, 1],
        ),
    }
    return {f"{name}_{kind}": case for name, case in cases.items()}


def lstm(directions: int, *columns: int, lengths: Any = None, **attributes: Any) -> Case:
    shape = (directions, *columns)
    states = floats(2, directions, 2, 4)
    weights = [i7(directions, 5, 16), i7(directions, 4, 16), floats(directions, 32)]
    numbers = [x for _ in "WR" for x in (scales(*shape), np.zeros(shape, np.int8))]
    inputs = [floats(3, 2, 5), *weights, lengths, *states, None, *numbers]
    return node("DynamicQuantizeLSTM", inputs, (0, 1, 2), hidden_size=4, **attributes)


def n_bits(bits: int, *more: Any) -> Case:
    inputs = [floats(2, 40), u8(5, 3, 2 * bits), scales(5, 3), *more]
    return node("MatMulNBits", inputs, K=40, N=5, bits=bits, block_size=16)


def swapped(case: Case) -> Case:
    """The case with its first two inputs exchanged, so that the first is the initializer."""
    case.model.graph.node[0].input[:2] = ["x1", "x0"]
    return case


def gather(*table: Array, **attributes: Any) -> Case:
    indices = [[4, -1], [0, 2]]
    return swapped(node("GatherBlockQuantized", [indices, *table], block_size=16, **attributes))


def embed() -> Case:
    tokens, tables = integers(0, 9, 2, 3), [u8(9, 8), u8(5, 8), u8(2, 8), u8(8), u8(8)]
    mask = i32([[1, 1, 0], [1, 0, 0]])
    inputs = [tokens, tokens % 2, *tables, mask, *scales(5), *u8(5)]
    return node("QEmbedLayerNormalization", inputs, (0, 1))


BY_COLUMN = [scales(6), integers(-5, 5, 6, dtype=np.int8)]
CASES = {
    **of_bytes("u8", u8),
    **of_bytes("i8", i8),
    "quantize_16": node("QuantizeLinear", [floats(2, 6), np.float32(1e-4), np.uint16(30000)]),
    "quantize_axis": node("QuantizeLinear", [floats(6, 2), *BY_COLUMN], axis=0),
    "dequantize_16": node(
        "DequantizeLinear", [np.array([-32768, 77], np.int16), scales(), np.int16(9)]
    ),
    "dequantize_4": swapped(
        node("DequantizeLinear", [scales(6), integers(-8, 8, 2, 6, dtype=INT4)], axis=1)
    ),
    "qgemm": node(
        "QGemm",
        [*quantized(u8(3, 7)), i7(6, 7), *BY_COLUMN, integers(-999, 999, 6), *like(u8(), 3)],
        transB=1,
        alpha=0.7,
    ),
    "qgemm_to_floats": node("QGemm", [*quantized(u8(7, 3)), *quantized(u8(7, 6))], transA=1),
    "dynamic_matmul": node("DynamicQuantizeMatMul", [floats(2, 3, 7), u8(7, 6), scales()]),
    "dynamic_matmul_columns": node(
        "DynamicQuantizeMatMul", [floats(2, 3, 7), i7(7, 6), *BY_COLUMN, floats(6)]
    ),
    "matmul_to_floats": node(
        "MatMulIntegerToFloat",
        [u8(2, 3, 7), i7(7, 6), scales(1), BY_COLUMN[0], u8(), BY_COLUMN[1], floats(6)],
    ),
    "matmul_to_floats_swapped": node(
        "MatMulIntegerToFloat", [u8(3, 7), u8(7, 6), scales(6), scales()]
    ),
    "lstm": lstm(1, lengths=i32([3, 3])),
    "lstm_columns": lstm(2, 16, direction="bidirectional"),
    "qembed": embed(),
    **{f"bits_{bits}": n_bits(bits) for bits in (2, 4, 8)},
    **{f"bits_{bits}_zeros": n_bits(bits, u8(5, -(-3 * bits // 8))) for bits in (2, 4, 8)},
    "bits_bias": n_bits(4, floats(5, 3), None, floats(5)),
    **{
        f"bnb_{name}": node(
            "MatMulBnb4", [floats(2, 21), u8(53), scales(7)], K=21, N=5, block_size=16, quant_type=i
        )
        for i, name in enumerate(["fp4", "nf4"])
    },
    "gather_i4": gather(integers(-8, 8, 5, 40, dtype=INT4), scales(5, 3)),
    "gather_u4": gather(
        integers(0, 16, 5, 40, dtype=UINT4), scales(5, 3), integers(0, 16, 5, 3, dtype=UINT4)
    ),
    "gather_along_blocks": gather(integers(-8, 8, 3, 40, dtype=INT4), scales(3, 3), gather_axis=1),
    "gather_outside": gather(integers(-8, 8, 3, 32, dtype=INT4), scales(3, 2)),
    **{f"gather_{n}_bits": gather(u8(5, 6 * n), scales(5, 3), bits=n) for n in (2, 4, 8)},
    "gather_packed_zeros": gather(u8(5, 24), scales(5, 3), u8(5, 2)),
}
