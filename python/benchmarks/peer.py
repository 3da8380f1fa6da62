"""Times PyTorch on one pretrained model, on request.

It prints the bytes of the model's weights once it is ready. It then answers each line of its input
with one number: `eager` with the median seconds of a call, and `compile` with the seconds of the
first call through `torch.compile`.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import pretrained
import torch


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description="Times PyTorch on one pretrained model.")
    parser.add_argument("name", choices=pretrained.NAMES)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--calls", type=int, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    model, inputs = pretrained.load(arguments.name)
    # Importing the compiler is no part of compiling.
    __import__("torch._inductor.compile_fx")

    with torch.inference_mode():
        for _ in range(3):
            model(*inputs)
        print(sum(tensor.nbytes for tensor in model.state_dict().values()), flush=True)
        for request in sys.stdin:
            if request.strip() == "compile":
                answer = seconds(lambda: torch.compile(model)(*inputs))
            else:
                calls = (seconds(lambda: model(*inputs)) for _ in range(arguments.calls))
                answer = statistics.median(calls)
            print(answer, flush=True)


if __name__ == "__main__":
    main()
