"""Tiny ONNX models of the ops and graph forms that the standard cases leave out.

The tests compare each with ONNX Runtime, and the fuzzer starts from them.
"""

from onnx_forms import attention, fusions, graphs, quantized
from onnx_forms.case import Case

CONTRIB: dict[str, Case] = {**fusions.CASES, **quantized.CASES, **attention.CASES}
GRAPHS: dict[str, Case] = graphs.CASES
