"""Runs the scripts of a range of seeds, and prints each that goes wrong."""

import argparse
import gc
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import poptile
import torch

from suites.random_scripts.trial import trial


def main() -> int:
    parser = argparse.ArgumentParser("python -m suites.random_scripts", description=__doc__)
    parser.add_argument("--count", type=int, default=2000, help="how many seeds")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    given = parser.parse_args()
    torch.set_num_threads(1)
    poptile.setLogLevel("ERR")
    # The collector would otherwise walk PyTorch's tables again and again.
    gc.freeze()

    start, wrong = time.perf_counter(), 0
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("fork")) as pool:
        for fault in filter(None, pool.map(trial, range(given.first, given.first + given.count))):
            wrong += 1
            print(fault, flush=True)
    print(f"{given.count} scripts in {time.perf_counter() - start:.0f} s: {wrong} wrong")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
