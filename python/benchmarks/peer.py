"""Times one model in Python, on request.

It prints the bytes of the model's weights once it is ready. It then answers each line of its input
with a number of seconds: `eager` with the median of some calls, `compile` with the first call
through `torch.compile`, and `poptile` with the first call through `poptile.inferenceModel`.
"""

import sys

import poptile
import torch
from models import load
from ratios import THREADS, seconds
from torch import Tensor, nn


def answer(request: str, model: nn.Module, inputs: tuple[Tensor, ...], calls: int) -> float:
    if request == "poptile":
        return seconds(lambda: poptile.inferenceModel(model)(*inputs))
    with torch.inference_mode():
        if request == "compile":
            return seconds(lambda: torch.compile(model)(*inputs))
        return seconds(lambda: model(*inputs), calls)


def main() -> None:
    name, calls = sys.argv[1], int(sys.argv[2])
    # Importing a compiler is no part of compiling.
    __import__("torch._inductor.compile_fx")
    torch.set_num_threads(THREADS)
    model, inputs = load(name)
    answer("eager", model, inputs, calls=3)
    print(sum(tensor.nbytes for tensor in {*model.parameters(), *model.buffers()}), flush=True)
    for request in sys.stdin:
        print(answer(request.strip(), model, inputs, calls), flush=True)


if __name__ == "__main__":
    main()
