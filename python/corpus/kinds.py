"""The kinds of file, and the sizes at which each is run."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from corpus import converters, exporters
from corpus.architecture import Architecture, Sizes


class Kind(NamedTuple):
    name: str
    suffix: str
    write: Callable[..., None]

    is_converted: bool = False
    """Whether it is made from an ONNX file."""

    is_rounded: bool = False
    """Whether it computes in fewer bits than `f32` has."""

    def calls(self, architecture: Architecture) -> list[list[Sizes]]:
        """The sizes of each call, followed by those to try if the file's runtime refuses them."""
        at, example = architecture.sizes_at, architecture.example_sizes
        if self.write is exporters.trace:
            return [[example]]
        single = [at(1, batch=1), at(0, batch=1), at(1, batch=2)]
        several = [at(2, batch=3), at(1, batch=3), at(0, batch=3), at(2, batch=2), example]
        return [several] if self.is_converted else [single, several]


ONNX_SOURCES = (
    Kind("onnx", ".onnx", exporters.onnx_by_tracing),
    Kind("dynamo", ".onnx", exporters.onnx_by_dynamo),
)

KINDS = (
    Kind("trace", ".pt", exporters.trace),
    Kind("script", ".pt", exporters.script),
    Kind("export", ".pt2", exporters.export),
    Kind("strict", ".pt2", exporters.strict_export),
    *ONNX_SOURCES,
    Kind("dynamic", ".onnx", converters.quantize_dynamic, is_converted=True, is_rounded=True),
    Kind(
        "qoperator", ".onnx", converters.quantize_to_operators, is_converted=True, is_rounded=True
    ),
    Kind("qdq", ".onnx", converters.quantize_to_qdq, is_converted=True, is_rounded=True),
    Kind("optimizer", ".onnx", converters.optimize_transformer, is_converted=True),
    Kind("extended", ".onnx", converters.optimize_extended, is_converted=True),
    Kind("f16", ".onnx", converters.convert_to_f16, is_converted=True, is_rounded=True),
)
