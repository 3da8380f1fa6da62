"""Writes the tiny models that test every aten op, each with PyTorch's results.

A case's folder holds:

- `model.pt`, `model.pt2` and `core.pt2` (after `run_decompositions()`), but for the forms that the
  case leaves out;
- `inputs.safetensors` and `expected.safetensors`, with keys "0", "1", ... in order;
- `after.safetensors`, if a call changes anything: inputs by position and buffers by name.

`refused/` holds files that must not compile. Beside each, `NAME.txt` has the phrases that its error
must contain, one on each line.
"""

import argparse
import importlib
import logging
import pkgutil
import warnings
from pathlib import Path

import cases
import torch
from cases import refused
from cases.harness import save_case


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes the tiny models that test every aten op.")
    parser.add_argument("--out", type=Path, required=True, help="gets one folder per case")
    parser.add_argument("--only", nargs="+", metavar="CASE", help="just these cases or files")
    arguments = parser.parse_args()
    # The cases do on purpose much that PyTorch warns of.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)

    names: set[str] = set()
    for _, family, _ in pkgutil.iter_modules(cases.__path__):
        for case in getattr(importlib.import_module(f"cases.{family}"), "CASES", []):
            if case.name in names:
                raise SystemExit(f"two cases are named {case.name}")
            names.add(case.name)
            if arguments.only is None or {case.name, family} & set(arguments.only):
                save_case(case, arguments.out / case.name)
    if arguments.only is None or "refused" in arguments.only:
        refused.save_all(arguments.out / "refused")


if __name__ == "__main__":
    main()
