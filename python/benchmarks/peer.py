"""Times one pretrained model in Python, on request.

It prints the bytes of the model's weights once it is ready. It then answers each line of its input
with a number of seconds: `eager` with the median of some calls, `compile` with the first call
through `torch.compile`, `poptile` with the first call through `poptile.inferenceModel`, and
`poptile_again` with the median of its calls.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import poptile
import pretrained
import torch
from torch import Tensor, nn


def load(name: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
    if name == "one_op":
        return nn.ReLU(), (torch.randn(32, 32),)
    if name == "distilgpt2":
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
        return model.eval(), (torch.randint(model.config.vocab_size, (1, pretrained.TOKENS)),)
    return pretrained.load(name)


def seconds(call: Callable[[], object], times: int = 1) -> float:
    """The median."""
    samples = []
    for _ in range(times):
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def answer(request: str, model: nn.Module, inputs: tuple[Tensor, ...], calls: int) -> float:
    if request == "poptile":
        return seconds(lambda: poptile.inferenceModel(model)(*inputs))
    if request == "poptile_again":
        executor = poptile.inferenceModel(model)
        return seconds(lambda: executor(*inputs), calls)
    with torch.inference_mode():
        if request == "compile":
            # Importing the compiler is no part of compiling.
            __import__("torch._inductor.compile_fx")
            return seconds(lambda: torch.compile(model)(*inputs))
        return seconds(lambda: model(*inputs), calls)


def main() -> None:
    parser = argparse.ArgumentParser(description="Times one pretrained model in Python.")
    parser.add_argument("name", choices=[*pretrained.NAMES, "distilgpt2", "one_op"])
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--calls", type=int, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    model, inputs = load(arguments.name)
    answer("eager", model, inputs, calls=3)
    print(sum(tensor.nbytes for tensor in model.state_dict().values()), flush=True)
    for request in sys.stdin:
        print(answer(request.strip(), model, inputs, arguments.calls), flush=True)


if __name__ == "__main__":
    main()
