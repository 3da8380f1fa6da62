"""ONNX Runtime's tools that make one ONNX file of another, each with its default settings."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx
import onnxruntime  # type: ignore[import-untyped]
from onnxruntime import quantization

from corpus.architecture import Architecture


def quantize_dynamic(architecture: Architecture, source: Path, path: Path) -> None:
    quantization.quantize_dynamic(source, path)


def quantize_to_operators(architecture: Architecture, source: Path, path: Path) -> None:
    # The quantizer warns against signed activations in this format.
    settings = {
        "quant_format": quantization.QuantFormat.QOperator,
        "activation_type": quantization.QuantType.QUInt8,
    }
    quantization.quantize_static(source, path, _Calibration(architecture, source), **settings)


def quantize_to_qdq(architecture: Architecture, source: Path, path: Path) -> None:
    quantization.quantize_static(source, path, _Calibration(architecture, source))


def optimize_transformer(architecture: Architecture, source: Path, path: Path) -> None:
    from onnxruntime.transformers import optimizer  # type: ignore[import-untyped]

    kind = architecture.name if architecture.name in optimizer.MODEL_TYPES else "bert"
    optimizer.optimize_model(str(source), kind).save_model_to_file(str(path))


def optimize_extended(architecture: Architecture, source: Path, path: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    options.intra_op_num_threads = 1
    # Given a path, it would write references to the source's external data.
    model = onnx.load(source).SerializeToString()
    onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def convert_to_f16(architecture: Architecture, source: Path, path: Path) -> None:
    from onnxruntime.transformers import float16

    onnx.save(float16.convert_float_to_float16(onnx.load(source), keep_io_types=True), path)


class _Calibration:
    """A few batches of the example's size, as `quantize_static` reads them."""

    def __init__(self, architecture: Architecture, source: Path) -> None:
        names = [port.name for port in onnx.load(source, load_external_data=False).graph.input]
        batches = (architecture.inputs(architecture.example_sizes, draw) for draw in range(20, 24))
        self._batches = ({name: batch[name].numpy() for name in names} for batch in batches)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._batches, None)
