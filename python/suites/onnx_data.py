"""The cases of `onnx.backend.test`, kept in the development cache."""

from __future__ import annotations

import os
import pickle
import tempfile
from pathlib import Path

import numpy
import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests


def cached(name: str) -> Path:
    """A folder of the cache that `cargo xtask` uses."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("POPTILE_DEV_CACHE") or caches / "poptile") / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def load_cases(kind: str) -> list[TestCase]:
    """The package's cases of one kind. It computes the node cases anew each time, which is slow."""
    if kind != "node":
        return load_model_tests(kind=kind)
    path = cached("onnx-cases") / f"onnx-{onnx.__version__}-numpy-{numpy.__version__}.pickle"
    if not path.exists():
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            pickle.dump(load_model_tests(kind=kind), file)
        os.replace(file.name, path)
    cases: list[TestCase] = pickle.loads(path.read_bytes())
    return cases
