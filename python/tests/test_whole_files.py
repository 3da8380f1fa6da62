"""Files appear whole or not at all, and what is loaded does not depend on its file."""

import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import onnx
import poptile
import pytest
import torch
from onnx import helper, numpy_helper
from poptile import onnx_backend
from torch import nn
from torch.testing import assert_close

MLP = Path(__file__).parents[2] / "examples/models/mlp.pt2"


@contextmanager
def full_disk():
    """A write fails after 100 bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("what", ["page", "trace", "executable", "snapshot"])
def test_a_failed_write_leaves_the_old_file(what, tmp_path, monkeypatch):
    executor, x, path = poptile.inferenceModel(nn.Linear(8, 8)), torch.ones(8), tmp_path / "ir.txt"
    executor(x)
    review = executor.review(x)
    monkeypatch.setenv("POPTILE_SNAPSHOTS", "accept")
    write = {
        "page": review.save,
        "trace": review.saveTrace,
        "executable": executor.save,
        "snapshot": lambda _: poptile.testing.assertSnapshot(review, tmp_path, stages=["ir"]),
    }[what]
    path.write_text("old")
    with pytest.raises(poptile.Error, match="too large"), full_disk():
        write(path)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


def command(*words, **streams):
    script = "import sys, _poptile_command; sys.exit(_poptile_command.main())"
    line = [sys.executable, "-c", script, *map(str, words)]
    return subprocess.run(line, check=True, stderr=subprocess.PIPE, **streams)


def test_standard_output_gets_the_file_alone(tmp_path):
    piped = command("compile", MLP, "-o", "/dev/stdout", stdout=subprocess.PIPE)
    assert b"wrote /dev/stdout" in piped.stderr
    path = tmp_path / "log"
    path.write_bytes(b"before")
    with path.open("ab") as appended:
        command("compile", MLP, "-o", "/dev/stdout", stdout=appended)
    assert path.read_bytes() == b"before" + piped.stdout
    path.write_bytes(piped.stdout)
    poptile.load(path)


def test_an_onnx_model_outlives_its_external_data(tmp_path):
    x, w = torch.randn(4096), torch.randn(4096)
    ports = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [4096])] for name in "xy"]
    nodes, weights = [helper.make_node("Mul", "xw", "y")], [numpy_helper.from_array(w.numpy(), "w")]
    model = helper.make_model(helper.make_graph(nodes, "g", *ports, weights))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="data")
    executor = onnx_backend.prepare(tmp_path / "model.onnx")
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    assert_close(executor.run([x.numpy()])[0], (x * w).numpy())
