"""Writes the tiny models that test every aten op, each with PyTorch's results.

A case's folder holds:

- `model.pt`, `model.pt2` and `core.pt2` (after `run_decompositions()`), but for the forms that the
  case leaves out; or `scripted.pt`;
- `inputs.safetensors` and `expected.safetensors`, with keys "0", "1", ... in order;
- `after.safetensors`, if a call changes anything: inputs by position and buffers by name.

`refused/` holds files that must not compile. Beside each, `NAME.txt` has the phrases that its error
must contain, one on each line. `gradients/` and `guards/` are described by their own scripts.
"""

import argparse
import importlib
import logging
import pkgutil
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import cases
import torch
from cases import gradients, guards, refused
from cases.harness import Case, save_case


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes the tiny models that test every aten op.")
    parser.add_argument("--out", type=Path, required=True, help="gets one folder per case")
    parser.add_argument("--only", nargs="+", metavar="CASE", help="just these cases or files")
    arguments = parser.parse_args()
    wanted = [
        name
        for name, (family, _) in all_cases().items()
        if arguments.only is None or {name, family} & set(arguments.only)
    ]
    with ProcessPoolExecutor(initializer=quieten) as pool:
        jobs = [pool.submit(save, name, arguments.out) for name in wanted]
        if arguments.only is None or "refused" in arguments.only:
            jobs.append(pool.submit(refused.save_all, arguments.out / "refused"))
        for name, family in [("gradients", gradients), ("guards", guards)]:
            if arguments.only is None or name in arguments.only:
                jobs.append(pool.submit(family.save_all, arguments.out / name))
        for job in jobs:
            job.result()


@cache
def all_cases() -> dict[str, tuple[str, Case]]:
    """Each case by its name, with the name of its file."""
    found = {}
    for _, family, _ in pkgutil.iter_modules(cases.__path__):
        for case in getattr(importlib.import_module(f"cases.{family}"), "CASES", []):
            if case.name in found:
                raise SystemExit(f"two cases are named {case.name}")
            found[case.name] = family, case
    return found


def quieten() -> None:
    """The cases do on purpose much that PyTorch warns of."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)


def save(name: str, folder: Path) -> None:
    save_case(all_cases()[name][1], folder / name)


if __name__ == "__main__":
    main()
