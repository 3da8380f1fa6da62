"""Writes the models of ONNX's node cases and of `onnx_forms`, for the fuzzer to start from.

The integer inputs of the former become initializers, since those often fix a shape.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx_forms import CONTRIB, GRAPHS
from onnx_forms.graphs import backwards


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    folder = parser.parse_args().out
    folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    for case in cases:
        if case.model is None or not case.data_sets or "expanded" in case.name:
            continue
        graph = case.model.graph
        for declared, value in zip(graph.input, case.data_sets[0][0], strict=False):
            if isinstance(value, np.ndarray) and value.dtype == np.int64:
                graph.initializer.append(numpy_helper.from_array(value, declared.name))
        (folder / f"{case.name}.onnx").write_bytes(case.model.SerializeToString())
    reversed_graphs = {f"{name}_backwards": backwards(form) for name, form in GRAPHS.items()}
    for name, form in (CONTRIB | GRAPHS | reversed_graphs).items():
        (folder / f"form_{name}.onnx").write_bytes(form.model.SerializeToString())


if __name__ == "__main__":
    main()
