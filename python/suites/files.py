"""The suite `files`: the cases of `nn`, saved by PyTorch and run by the `poptile` command.

The variants are `pt2` from `torch.export`, `core` after its `run_decompositions()`, and `pt` from
`torch.jit.trace`. A case that PyTorch cannot save is unrunnable.
"""

from __future__ import annotations

import dataclasses
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy
import torch
from torch.utils import _pytree as pytree

from suites import nn_tests
from suites.call import Observed, instantiate
from suites.case import Case, Outcome, Sample, Verdict
from suites.compare import Judge, Mismatch
from suites.inference import Refusal, both_ways, first_line

# What the wheel installs as `poptile`.
_COMMAND = [sys.executable, "-Sc", "import _poptile_command as c, sys; sys.exit(c.main())"]


def cases() -> Iterator[Case]:
    originals = list(nn_tests.cases())
    for variant in ("pt2", "core", "pt"):
        for case in originals:
            key = case.key._replace(suite="files", variant=variant)
            yield dataclasses.replace(case, key=key, check=_check)


def _check(case: Case, sample: Sample) -> Verdict:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            arguments = _save(sample, case.key.variant, folder)
        except Exception as error:
            return Verdict(Outcome.UNRUNNABLE, f"PyTorch cannot save it: {first_line(error)}")
        return both_ways(case, sample, lambda *way: _run(arguments, folder, *way))


def _save(sample: Sample, variant: str, folder: Path) -> list[str]:
    """Writes the model and its inputs, and gives the command's arguments for them."""
    call, inputs = instantiate(sample)
    path = folder / ("model.pt" if variant == "pt" else "model.pt2")
    arguments = [str(path)]
    for position, tensor in enumerate(inputs):
        numpy.save(folder / f"input{position}.npy", tensor.contiguous().numpy())
        arguments += ["--input", str(folder / f"input{position}.npy")]
    if variant == "pt":
        torch.jit.trace(call, tuple(inputs), check_trace=False).save(path)
    else:
        program = torch.export.export(call, tuple(inputs))
        torch.export.save(program.run_decompositions() if variant == "core" else program, path)
    return arguments


def _run(arguments: list[str], folder: Path, judge: Judge, is_finest: bool) -> Observed:
    out = folder / ("finest" if is_finest else "plain")
    way = ["--finest-split", "--mode", "strict"] if is_finest else []
    command = [*_COMMAND, "run", *arguments, *way, "--out", str(out)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 1 and done.stderr.startswith("error: "):
        raise Refusal(done.stderr.removeprefix("error: ").replace(f"{arguments[0]}: ", ""))
    if done.returncode != 0:
        raise Mismatch(f"the command ended with status {done.returncode}: {done.stderr.strip()}")

    # The command gives the tensors of the result in order, and nothing else.
    leaves, spec = pytree.tree_flatten(judge.expected.result)
    places = [at for at, leaf in enumerate(leaves) if leaf is not None]
    if (count := len(list(out.iterdir()))) != len(places):
        raise Mismatch(f"there are {count} outputs, but PyTorch has {len(places)}")
    for position, at in enumerate(places):
        leaves[at] = torch.from_numpy(numpy.load(out / f"{position}.npy"))
    return judge.expected._replace(result=pytree.tree_unflatten(leaves, spec))
