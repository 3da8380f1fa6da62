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
import logging
import warnings
from pathlib import Path

import torch
from cases import elementwise, layers, mutation, programs, refused, shapes, stages
from cases.harness import save_case


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes the tiny models that test every aten op.")
    parser.add_argument("--out", type=Path, required=True, help="gets one folder per case")
    parser.add_argument("--only", nargs="+", metavar="CASE", help="write just these")
    arguments = parser.parse_args()
    # The cases do on purpose much that PyTorch warns of.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)

    for family in (elementwise, shapes, layers, mutation, programs, stages):
        for case in family.CASES:
            if arguments.only is None or case.name in arguments.only:
                save_case(case, arguments.out / case.name)
    if arguments.only is None or "refused" in arguments.only:
        refused.save_all(arguments.out / "refused")


if __name__ == "__main__":
    main()
