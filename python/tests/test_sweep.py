"""Sweeps from Python and from the command, against single compiles and arithmetic."""

import copy
import io
import json
import os
import signal
import sys
import threading
from xml.etree import ElementTree

import poptile
import pytest
import torch
from poptile import _native, _progress
from torch import nn
from torch.export import Dim

X = torch.randn(4, 32)
SVG = "{http://www.w3.org/2000/svg}"


def layers():
    return nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 8)).eval()


class Trained(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.norm = layers(), nn.BatchNorm1d(8)

    def forward(self, x, labels):
        self.last = self.norm(self.layers(x))
        return nn.functional.cross_entropy(self.last, labels)


@pytest.fixture
def small(tmp_path):
    """A chip of 64 KiB, which holds `layers()` with a small batch and not with a large one."""
    (path := tmp_path / "<small> & co.toml").write_text("tiles = 2\nbytes_per_tile = 32768\n")
    return path


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    return lambda line: (_native.main(["poptile", *line.split()]), *capfd.readouterr())


def assert_speed(row, executor, *inputs):
    """The row has the speed of a real call: its samples over its seconds."""
    executor(*inputs)
    seconds = executor.report()["device_seconds"]
    assert row["latency_seconds"] == pytest.approx(seconds)
    assert row["samples_per_second"] == pytest.approx(len(inputs[0]) / seconds)


def test_each_row_is_the_compile_of_its_point():
    model = layers()
    found = poptile.sweep(
        model,
        X,
        batch_sizes=[1, 16, 1],
        precisions=[torch.float, torch.half],
        targets=["mk1", "bow"],
    )
    points = [(row["target"], row["precision"], row["batch_size"]) for row in found.rows]
    assert points == [(t, p, b) for t in ("mk1", "bow") for p in ("f32", "f16") for b in (1, 16)]
    for row in found.rows:
        options = poptile.Options().target(row["target"])
        options.Precision.setComputeType(torch.half if row["precision"] == "f16" else torch.float)
        assert_speed(row, poptile.inferenceModel(model, options), torch.ones(row["batch_size"], 32))
    assert found.best is max(found.rows, key=lambda row: row["samples_per_second"])
    marked = [line.startswith("*") for line in str(found).splitlines()[1:9]]
    assert marked == [row is found.best for row in found.rows]


def test_throughput_counts_iterations_and_replicas_in_a_pipeline():
    model, options = layers(), poptile.Options().deviceIterations(4).replicationFactor(2)
    found = poptile.sweep(model, X, batch_sizes=[3], ipus=[1, 2], options=options)
    assert [(row["chips"], row["pipelined"]) for row in found.rows] == [(2, False), (4, True)]
    for row in found.rows:
        executor = poptile.inferenceModel(model, options.clone().ipus(row["ipus"]))
        assert_speed(row, executor, torch.ones(3 * 4 * 2, 32))
    assert "2 (uses 4)" in str(found) and "with its 8 batches" in str(found)
    # Without batch sizes, the example is a whole call. The options are still free.
    (row,) = poptile.sweep(model, torch.ones(24, 32), options=options.ipus(2)).rows
    assert row == found.rows[1]


def test_training_counts_accumulation_and_changes_nothing():
    model, options = Trained(), poptile.Options()
    options.Training.gradientAccumulation(3)
    optimizer, labels = poptile.optim.AdamW(model.parameters()), torch.zeros(4, dtype=torch.long)
    state, names, seed = copy.deepcopy(model.state_dict()), set(vars(model)), torch.get_rng_state()
    found = poptile.sweep(
        model, X, labels=labels, batch_sizes=[1, 4], options=options, optimizer=optimizer
    )
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert set(vars(model)) == names and not optimizer.state and seed.equal(torch.get_rng_state())
    # PyTorch's batch norm refuses to train on one sample.
    assert "more than 1 value per channel" in found.rows[0]["refusal"]
    assert "refused [1]" in str(found) and found.best is found.rows[1]

    executor = poptile.trainingModel(model, options, optimizer)
    assert_speed(found.best, executor, X.repeat(3, 1), labels.repeat(3))
    model.eval()
    assert poptile.sweep(executor, X, labels, batch_sizes=[1, 4]).rows == found.rows
    assert not model.training


def test_an_input_without_the_batch_keeps_its_shape():
    class Product(nn.Module):
        def forward(self, scale, x, matrix):
            return scale * x @ matrix

    scale, matrix = torch.tensor(2.0), torch.ones(32, 5)
    (row,) = poptile.sweep(Product(), scale, X, matrix, batch_sizes=[7]).rows
    report = poptile.inferenceModel(Product()).review(scale, torch.ones(7, 32), matrix).report()
    assert row["samples_per_second"] == pytest.approx(7 / report["device_seconds"])


def test_a_point_that_does_not_fit_has_its_shortfall_and_no_speed(small):
    model = layers()
    found = poptile.sweep(model, X, batch_sizes=[2, 2048], targets=[small])
    fitting, large = found.rows
    assert found.best is fitting and fitting["missing_tile_bytes"] == 0
    assert (large["fits"], large["samples_per_second"], large["refusal"]) == (False, None, None)
    executor = poptile.inferenceModel(model, poptile.Options().target(small))
    needed = executor.review(torch.ones(2048, 32)).report()["memory"]["max_tile_bytes"]
    assert f"no, {needed - 32768} bytes short" in str(found)

    none = poptile.sweep(model, X, batch_sizes=[2048], targets=[small])
    assert none.best is None and "No point fits" in str(none) and "No point fits" in none.svg()


def test_what_is_kept_in_float32_counts_only_in_half():
    options = poptile.Options()
    options.Precision.setComputeType(torch.half, ["0"])
    full, half = poptile.sweep(
        layers(), X, precisions=[torch.float, torch.half], options=options
    ).rows
    assert_speed(full, poptile.inferenceModel(layers()), X)
    assert_speed(half, poptile.inferenceModel(layers(), options), X)


def test_a_model_in_another_type_is_not_called_f32():
    found = poptile.sweep(layers().bfloat16(), X.bfloat16())
    assert found.rows[0]["model_dtype"] == "bf16"
    assert " bf16 " in str(found) and "f32" not in str(found) + found.svg()


def test_the_files_hold_the_rows_and_users_text_stays_text(small, tmp_path):
    options = poptile.Options().modelName("</text><script>\x00")
    found = poptile.sweep(layers(), X, batch_sizes=[2, 8, 2048], targets=[small], options=options)
    for name in "s.json", "s.svg":
        found.save(tmp_path / name)
    saved = json.loads((tmp_path / "s.json").read_text())
    assert saved["rows"] == found.rows and saved["rows"][saved["best"]] == found.best

    plot = ElementTree.parse(tmp_path / "s.svg").getroot()
    words = {element.text for element in plot.iter(f"{SVG}text")}
    assert {"</text><script> ", "batch size", "2048", "best", "does not fit"} <= words
    assert any(str(small) in text for text in words)
    # The first panel joins the two points that fit, and the faster one is higher.
    points = next(plot.iter(f"{SVG}polyline")).get("points").split()
    slow, fast = (float(point.split(",")[1]) for point in points)
    assert found.best is found.rows[1] and fast < slow
    assert "<script" not in found._repr_html_() and "<small" not in found._repr_html_()
    with pytest.raises(poptile.Error, match=r"saved as \.svg or \.json"):
        found.save(tmp_path / "s.png")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_sizes": [2, 0]}, "a batch size must be an integer from 1"),
        ({"batch_sizes": 8}, "batch_sizes must be a list"),
        ({"ipus": []}, "ipus must be a list of at least one"),
        ({"ipus": [1, "all"]}, "ipus must be an integer"),
        ({"precisions": [torch.half, torch.int8]}, "but got torch.int8"),
        ({"targets": "mk2"}, "targets must be a list"),
        ({"targets": ["mk2", "mk3"]}, "the target `mk3` is none of"),
        ({"targets": X}, "pass it by position"),
        ({"options": {}}, "must be poptile.Options"),
        ({"options": poptile.Options().deviceIterations(3)}, "a call has 3 batches"),
        ({"batch_size": [2]}, "unexpected keyword argument 'batch_size'"),
    ],
)
def test_a_wrong_argument_is_refused_before_any_capture(arguments, message):
    model, calls = layers(), []
    model.register_forward_pre_hook(lambda *_: calls.append(None))
    with pytest.raises(poptile.Error, match=message):
        poptile.sweep(model, X, **arguments)
    assert not calls


def test_a_terminal_gets_a_bar_and_ctrl_c_ends_the_sweep(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if "of 5000" in text and not timer.ident:
                timer.start()
            return super().write(text)

    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(_progress, "_DELAY_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        poptile.sweep(layers(), X, batch_sizes=range(1, 5001))
    assert "Sweeping Sequential: point " in sys.stderr.getvalue()


def test_the_command_finds_for_a_file_what_python_does_for_its_module(command, tmp_path):
    model = layers()
    program = torch.export.export(model, (X,), dynamic_shapes=[{0: Dim("batch", max=64)}])
    torch.export.save(program, "m.pt2")
    line = "sweep m.pt2 --batch-sizes 2,16,65 --ipus 1,2 --precisions f32,f16 --device-iterations 2"
    status, text, errors = command(f"{line} --json -o m.svg -o m.json")
    assert (status, errors) == (0, "") and text == (tmp_path / "m.json").read_text()
    assert "m.pt2" in (tmp_path / "m.svg").read_text()
    rows = json.loads(text)["rows"]
    assert all("at most 64" in row["refusal"] for row in rows[2::3])
    del rows[2::3]

    grid = {"batch_sizes": [2, 16], "ipus": [1, 2], "precisions": [torch.float, torch.half]}
    options = poptile.Options().deviceIterations(2)
    assert rows == poptile.sweep(model, X, options=options, **grid).rows


def test_the_command_sweeps_the_open_batch_of_an_onnx_file(command):
    import onnx.parser

    text = """<ir_version: 8, opset_import: ["": 17]>
    scaled (float[N, 4] x, float[4, 4] w) => (float[N, 4] y) { y = MatMul(x, w) }"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    _, text, _ = command("sweep m.onnx --shape 4x4 --shape 4x4 --batch-sizes 9 --json")
    (row,) = json.loads(text)["rows"]
    report = json.loads(command("compile m.onnx --shape 9x4 --shape 4x4 -o m.ptile --json")[1])
    assert row["samples_per_second"] == pytest.approx(9 / report["device_seconds"])
