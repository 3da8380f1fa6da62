"""Shapes that depend on data, in files and in exports, each against its own runtime."""

import json

import numpy as np
import onnx
import onnxruntime
import poptile
import pytest
import torch
from masked_programs import MASKS, PROGRAMS, inputs
from model_files import assert_same
from poptile import onnx_backend
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.filterwarnings("ignore")


class Flat(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, x, mask, labels):
        # Every input is used, so that no exporter drops one.
        return x, mask, labels, *tree_leaves(PROGRAMS[self.name](x, mask, labels))


def run_onnx(path, arguments):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feeds = {it.name: x.numpy() for it, x in zip(session.get_inputs(), arguments, strict=True)}
    return [torch.from_numpy(y) for y in session.run(None, feeds)]


# Each exporter takes seconds for a program, and cannot write some. So they share them out.
EXPORTED = {
    "export": [
        "beside an index",
        "nonzero",
        "reshaped",
        "sliced",
        "sized",
        "losses",
        "in a branch",
    ],
    "core": ["unique", "repeated", "variances", "joined", "put back", "experts"],
    "trace": sorted(PROGRAMS.keys() - {"in a branch"}),
}
IN_ONNX = {
    False: [
        *("rows", "elements", "masked_select", "beside an index", "twice", "nonzero", "unique"),
        *("unique rows", "maps", "products", "two counts", "sums", "variances", "centred"),
        *("softmax", "sorted", "joined", "reshaped", "regrouped", "sliced", "reversed", "sized"),
        *("as an index", "gathered from", "layers", "attention", "written", "put back", "experts"),
    ],
    True: ["columns", "means", "sliced", "sized"],
}


def each_of(table):
    return [(kind, name) for kind, names in table.items() for name in names]


@pytest.mark.parametrize(("kind", "name"), each_of(EXPORTED))
def test_pytorchs_files(files, kind, name):
    example = inputs(MASKS[0])
    if kind == "core":
        program = torch.export.export(Flat(name), example).run_decompositions()
        torch.export.save(program, path := files.folder / "core.pt2")
    else:
        path = getattr(files, kind)(Flat(name), *example)
    for mask in MASKS[1:3] + MASKS[4:]:
        files.compare(path, *inputs(mask), equal_nan=True)


@pytest.mark.parametrize(("dynamo", "name"), each_of(IN_ONNX))
def test_onnx_files(files, dynamo, name):
    path = files.folder / "model.onnx"
    names = [f"y{position}" for position in range(len(Flat(name)(*inputs(MASKS[0]))))]
    torch.onnx.export(
        Flat(name), inputs(MASKS[0]), path, dynamo=dynamo, output_names=names, verbose=False
    )
    for mask in MASKS[4:] + MASKS[1:3]:
        arguments = inputs(mask)
        expected = run_onnx(path, arguments)
        assert_same(files.run(path, *arguments), expected, equal_nan=True)


class Scripted(nn.Module):
    def forward(self, x: Tensor, mask: Tensor, labels: Tensor):
        y = x[mask]
        n = y.size(0)
        total = y.amax(0) if n > 0 else x.new_zeros(4)
        for row in range(n):
            total = total + y[row] * row
        return total, y.view(n, 2, 2) / max(n, 1), torch.zeros(int(mask.sum())), y[: n // 2]


def test_a_script_branches_and_loops_on_a_count(files):
    path = files.script(Scripted())
    for mask in MASKS:
        files.compare(path, *inputs(mask))


class Best(nn.Module):
    def forward(self, x, mask, labels):
        scores = x[mask][:, 0]
        k = torch.cat([torch._shape_as_tensor(scores), torch.tensor([3])]).min()
        return x, mask, labels, *scores.topk(k)


def test_onnx_takes_as_many_as_there_are_up_to_a_limit(files):
    """torchvision's detectors are exported so."""
    path, names = files.folder / "model.onnx", [f"y{position}" for position in range(5)]
    torch.onnx.export(Best(), inputs(MASKS[0]), path, dynamo=False, output_names=names)
    for arguments in map(inputs, MASKS):
        assert_same(files.run(path, *arguments), run_onnx(path, arguments), equal_nan=True)


@pytest.mark.parametrize("bounds", ["n, six, one", "zero, six, n", "zero, n, many"])
def test_a_range_takes_a_count_only_as_its_limit(bounds):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 18]>
        g (bool[6] mask) => (int64[k] y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64 six = {{6}}, int64 many = {{10000}}>
        {{ at = NonZero(mask) n = Size(at) y = Range({bounds}) }}""")
    with pytest.raises(poptile.Error, match="how many elements the data selects"):
        onnx_backend.run_model(model, [np.ones(6, bool)])


@pytest.mark.parametrize("name", ["columns", "joined", "losses", "unique rows"])
def test_an_export_has_no_padding(tmp_path, name):
    model = poptile.inferenceModel(Flat(name))
    model.compile(*inputs(MASKS[0]))
    model.exportONNX(path := tmp_path / "model.onnx")
    for arguments in map(inputs, MASKS):
        found = run_onnx(path, arguments)
        torch.testing.assert_close(found, list(Flat(name)(*arguments)), equal_nan=True)


def test_the_check_compares_what_remains(files):
    path, words = files.trace(Flat("joined"), *inputs(MASKS[0])), []
    for position, tensor in enumerate(inputs(MASKS[4], is_clean=True)):
        np.save(files.folder / f"{position}.npy", tensor.numpy())
        words += ["--input", files.folder / f"{position}.npy"]
    outputs = json.loads(files.command("check", path, *words, "--json"))["outputs"]
    assert [output["error"] for output in outputs] == [0] * 5
