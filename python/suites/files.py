"""The suite `files`: the cases of `nn`, saved by PyTorch and run by the `poptile` command.

The variants are `pt2` from `torch.export`, `core` after its `run_decompositions()`, `pt` from
`torch.jit.trace`, and `script` from `torch.jit.script`. A case that PyTorch cannot save faithfully
is unrunnable.
"""

from __future__ import annotations

import dataclasses
import io
import logging
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch.utils import _pytree as pytree

from suites import nn_tests
from suites.call import Observed, instantiate
from suites.case import Case, Outcome, Sample, Verdict
from suites.compare import Judge, Mismatch
from suites.inference import Refusal, both_ways, first_line

# What the wheel installs as `poptile`.
_COMMAND = [sys.executable, "-Sc", "import _poptile_command as c, sys; sys.exit(c.main())"]


def cases() -> Iterator[Case]:
    originals = [case for case in nn_tests.cases() if case.key.variant == "f32"]
    for variant in ("pt2", "core", "pt", "script"):
        for case in originals:
            key = case.key._replace(suite="files", variant=variant)
            # Many cases wrap a Python function, which cannot be scripted.
            yield dataclasses.replace(case, key=key, check=_check, is_optional=variant == "script")


def _check(case: Case, sample: Sample) -> Verdict:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            with quietly():
                arguments = _save(sample, case.key.variant, folder)
        except Exception as error:
            return Verdict(Outcome.UNRUNNABLE, f"PyTorch cannot save it: {first_line(error)}")
        verdict = both_ways(partial(Judge, case, sample), partial(_run, arguments, folder))
        if verdict.outcome is Outcome.WRONG and (
            fault := _fault_of_file(case, sample, arguments[0])
        ):
            return Verdict(Outcome.UNRUNNABLE, f"PyTorch saves another program: {fault}")
        return verdict


@contextmanager
def quietly() -> Iterator[None]:
    """A failed export prints its graph, and logs."""
    logging.disable(logging.WARNING)
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _fault_of_file(case: Case, sample: Sample, path: str) -> str | None:
    """How the file differs from the module when PyTorch itself runs it, if it does."""
    saved = torch.jit.load(path) if path.endswith(".pt") else torch.export.load(path).module()
    judge = Judge(case, sample)
    try:
        judge.check(judge.expected._replace(result=saved(*instantiate(sample)[1])))
    except Mismatch as mismatch:
        return str(mismatch)
    return None


def _save(sample: Sample, variant: str, folder: Path) -> list[str]:
    """Writes the model and its inputs, and gives the command's arguments for them."""
    call, inputs = instantiate(sample)
    path = folder / ("model.pt" if variant in ("pt", "script") else "model.pt2")
    arguments = [str(path)]
    for position, tensor in enumerate(inputs):
        numpy.save(folder / f"input{position}.npy", tensor.contiguous().numpy())
        arguments += ["--input", str(folder / f"input{position}.npy")]
    if variant == "pt":
        torch.jit.trace(call, tuple(inputs), check_trace=False).save(path)
    elif variant == "script":
        torch.jit.script(call.target).save(path)
    else:
        program = torch.export.export(call, tuple(inputs))
        torch.export.save(program.run_decompositions() if variant == "core" else program, path)
    return arguments


def run(arguments: list[str], out: Path) -> list[NDArray[Any]]:
    """The outputs of `poptile run`, which it writes to the new folder `out`."""
    command = [*_COMMAND, "run", *arguments, "--out", str(out)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    # Notes on the inputs may come before the error.
    error = re.search(r"^error: (.*)", done.stderr, re.MULTILINE | re.DOTALL)
    if done.returncode == 1 and error:
        raise Refusal(error[1].replace(f"{arguments[0]}: ", ""))
    if done.returncode != 0:
        raise Mismatch(f"the command ended with status {done.returncode}: {done.stderr.strip()}")
    return [numpy.load(out / f"{position}.npy") for position in range(len(list(out.iterdir())))]


def _run(arguments: list[str], folder: Path, judge: Judge, is_finest: bool) -> Observed:
    way = ["--finest-split", "--mode", "strict"] if is_finest else []
    outputs = run([*arguments, *way], folder / ("finest" if is_finest else "plain"))

    # The command gives the tensors of the result in order, and nothing else.
    leaves, spec = pytree.tree_flatten(judge.expected.result)
    places = [at for at, leaf in enumerate(leaves) if leaf is not None]
    if len(outputs) != len(places):
        raise Mismatch(f"there are {len(outputs)} outputs, but PyTorch has {len(places)}")
    for at, output in zip(places, outputs, strict=True):
        leaves[at] = torch.from_numpy(output)
    return judge.expected._replace(result=pytree.tree_unflatten(leaves, spec))
