"""What it takes to compile and report for 64 chips, against 4. Each is a process of its own."""

import resource
import subprocess
import sys
import time

import poptile
import torch
import transformers

ACCUMULATION = 32


def measure(replicas: int) -> tuple[float, int]:
    """The seconds and the growth of the peak resident set, for fine-tuning BERT-base."""
    model = transformers.BertForSequenceClassification(transformers.BertConfig()).train()
    options = poptile.Options().useOfflineIpuTarget().ipus(4).replicationFactor(replicas)
    options.Training.gradientAccumulation(ACCUMULATION)
    executor = poptile.trainingModel(model, options, torch.optim.AdamW(model.parameters()))
    ids = torch.zeros(ACCUMULATION * replicas, 128, dtype=torch.int64)
    before, start = peak(), time.perf_counter()
    executor.compile(ids, labels=ids[:, 0].clone())
    assert executor.report()["ipus"] == 4 * replicas
    return time.perf_counter() - start, peak() - before


def peak() -> int:
    """In bytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def main() -> None:
    figures = [
        list(map(float, subprocess.check_output([sys.executable, __file__, count]).split()))
        for count in ("1", "16")
    ]
    print("| Chips | Compile and report | Memory |\n|---|---|---|")
    for chips, (seconds, memory) in zip((4, 64), figures, strict=True):
        print(f"| {chips} | {seconds:.1f} s | {memory / 1e6:.0f} MB |")
    time_ratio, memory_ratio = (many / one for one, many in zip(*figures, strict=True))
    print(f"| Ratio; the target is 2x or less | {time_ratio:.2f}x | {memory_ratio:.2f}x |")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(*measure(int(sys.argv[1])))
    else:
        main()
