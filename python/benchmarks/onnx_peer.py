"""Prints the seconds that ONNX Runtime takes to open a model, for one call, and for more."""

import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from ratios import THREADS, seconds


def main() -> None:
    folder, calls = Path(sys.argv[1]), int(sys.argv[2])
    arrays = [np.load(path) for path in sorted(folder.glob("input*.npy"))]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    start = time.perf_counter()
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    opening = time.perf_counter() - start
    inputs = {port.name: array for port, array in zip(session.get_inputs(), arrays, strict=True)}
    print(opening, *(seconds(lambda: session.run(None, inputs), times) for times in (1, calls)))


if __name__ == "__main__":
    main()
