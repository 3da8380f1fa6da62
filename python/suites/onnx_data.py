"""The cases of `onnx.backend.test`, kept in the development cache."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy
import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests

_OLD_VERSION = "1.17.0"
_OLD_KINDS = ("pytorch-converted", "pytorch-operator")
_DATA = "onnx/backend/test/data"


def cached(name: str) -> Path:
    """A folder of the cache that `cargo xtask` uses."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("POPTILE_DEV_CACHE") or caches / "poptile") / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def installed_cases(kind: str) -> list[TestCase]:
    return load_model_tests(kind=kind)


def node_cases() -> list[TestCase]:
    """The package computes these anew each time, which takes ten seconds."""
    path = cached("onnx-cases") / f"onnx-{onnx.__version__}-numpy-{numpy.__version__}.pickle"
    if not path.exists():
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            pickle.dump(installed_cases("node"), file)
        os.replace(file.name, path)
    cases: list[TestCase] = pickle.loads(path.read_bytes())
    return cases


def opset6_cases() -> list[TestCase]:
    """The models converted from PyTorch, out of an older wheel, which is downloaded once."""
    folder = cached("onnx-cases") / f"onnx-{_OLD_VERSION}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            with zipfile.ZipFile(_download(scratch)) as wheel:
                prefixes = tuple(f"{_DATA}/{kind}/" for kind in _OLD_KINDS)
                wheel.extractall(scratch, [x for x in wheel.namelist() if x.startswith(prefixes)])
            Path(scratch, _DATA).rename(folder)
    return [case for kind in _OLD_KINDS for case in load_model_tests(str(folder), kind)]


def _download(folder: str) -> Path:
    # Only its data is used, so the wheel of any platform will do.
    which = ["--only-binary=:all:", "--python-version=3.11", "--platform=manylinux2014_x86_64"]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    subprocess.run([*pip, *which, f"onnx=={_OLD_VERSION}"], check=True)
    return next(Path(folder).glob("*.whl"))
