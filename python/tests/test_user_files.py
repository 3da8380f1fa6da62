"""The command on files as people save them, written by NumPy, safetensors and PyTorch."""

import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from poptile import _native
from safetensors.numpy import save_file
from torch import nn
from torch.export import Dim


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 3)

    def forward(self, values, ids):
        return values * self.table(ids)


VALUES, IDS = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([4, 1])


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a model in a folder with an awkward name. It gives the output, or None, and stderr."""
    (folder := tmp_path / "mes modèles").mkdir()
    monkeypatch.chdir(folder)

    def run(model, *inputs):
        words = [word for given in inputs for word in ("--input", str(given))]
        status = _native.main(["poptile", "run", str(folder / model), "--out", "sortie é", *words])
        return np.load("sortie é/0.npy") if status == 0 else None, capfd.readouterr().err

    return run


def export(module, *inputs, **options):
    program = torch.export.export(module.eval(), inputs, **options)
    torch.export.save(program, "a model.pt2")
    return module


@pytest.fixture
def expected(run):
    inputs = torch.from_numpy(VALUES), torch.from_numpy(IDS)
    return export(Lookup(), *inputs)(*inputs).detach().numpy()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_header_in_fortran_order_and_big_endian(run, expected, version):
    for name, array in ("v.npy", np.asfortranarray(VALUES.astype(">f4"))), ("i.npy", IDS):
        with open(name, "wb") as file:
            np.lib.format.write_array(file, array, version)
    output, notes = run("a model.pt2", "v.npy", "i.npy")
    assert (output == expected).all() and not notes


def test_archives_by_name_and_by_position(run, expected):
    np.savez("named.npz", ids=IDS, values=VALUES)
    np.savez_compressed("positional.npz", VALUES, IDS)
    np.savez("lone.npz", anything=VALUES)
    save_file({"ids": IDS, "values": VALUES}, "both.safetensors")
    for inputs in (
        ["named.npz"],
        ["positional.npz"],
        ["both.safetensors"],
        ["ids=both.safetensors", "lone.npz"],
    ):
        output, notes = run("a model.pt2", *inputs)
        assert (output == expected).all() and not notes


def test_a_spare_array_is_noted_and_a_misspelt_one_is_named(run, expected):
    np.savez("spare.npz", ids=IDS, values=VALUES, labels=IDS)
    output, notes = run("a model.pt2", "spare.npz")
    assert (output == expected).all() and "no use for labels" in notes
    np.savez("misspelt.npz", ids=IDS, valeus=VALUES, labels=IDS)
    assert "no input `valeus`; the nearest is `values`" in run("a model.pt2", "misspelt.npz")[1]


@pytest.mark.parametrize(
    ("array", "content"),
    [
        (np.array(["cat", "dog"]), "strings"),
        (np.array([b"cat"]), "strings"),
        (np.array([{}, None]), "pickled objects"),
        (np.array(["2020-01-01"], "datetime64[D]"), "dates or times"),
        (np.zeros(2, [("id", "i4"), ("score", "f4")]), "records"),
    ],
)
def test_an_array_that_is_no_tensor_matters_only_if_it_is_used(run, expected, array, content):
    np.savez("spare.npz", names=array, ids=IDS, values=VALUES)
    output, notes = run("a model.pt2", "spare.npz")
    assert (output == expected).all() and "no use for names" in notes
    assert (run("a model.pt2", "ids=spare.npz", "values=spare.npz")[0] == expected).all()
    np.savez("used.npz", ids=array, values=VALUES)
    output, error = run("a model.pt2", "used.npz")
    assert output is None and f"used.npz: `ids`: the array holds {content}, not plain" in error


def test_a_safetensors_entry_of_an_unknown_dtype_matters_only_if_it_is_used(run, expected):
    scales = torch.ones(2).to(torch.float8_e8m0fnu)
    inputs = {"values": torch.from_numpy(VALUES), "ids": torch.from_numpy(IDS)}
    safetensors.torch.save_file(inputs | {"scales": scales}, "spare.safetensors")
    output, notes = run("a model.pt2", "spare.safetensors")
    assert (output == expected).all() and "no use for scales" in notes
    safetensors.torch.save_file(inputs | {"values": scales}, "used.safetensors")
    assert "`values` has the dtype F8_E8M0" in run("a model.pt2", "used.safetensors")[1]


def test_a_dtype_is_converted_with_a_note_if_that_is_safe(run, expected):
    np.savez("loose.npz", VALUES.astype(np.float64), IDS.astype(np.int32))
    output, notes = run("a model.pt2", "loose.npz")
    assert (output == expected).all()
    assert "`values` is converted from f64 to f32" in notes and "from i32 to i64" in notes
    np.savez("huge.npz", VALUES.astype(np.float64) * 1e300, IDS)
    assert "too large for f32" in run("a model.pt2", "huge.npz")[1]
    np.savez("objects.npz", np.array([print]), IDS)
    assert "pickled objects" in run("a model.pt2", "objects.npz")[1]


def test_a_model_that_is_zipped_again_with_deflate_and_zip64(run, expected, monkeypatch):
    # Every size and offset then takes the form that one beyond 4 GB has.
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 0)
    with (
        zipfile.ZipFile("a model.pt2") as old,
        zipfile.ZipFile("packed.pt2", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    np.savez_compressed("inputs.npz", VALUES, IDS)
    assert (run("packed.pt2", "inputs.npz")[0] == expected).all()


def test_dynamic_sizes_are_bound_from_the_inputs_within_their_guards(run):
    module = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.MaxPool2d(2), nn.Flatten())
    export(module, torch.randn(2, 3, 16, 16), dynamic_shapes=[dict.fromkeys([0, 2, 3], Dim.AUTO)])
    np.save("x.npy", (x := torch.randn(5, 3, 21, 12)).numpy())
    np.testing.assert_allclose(run("a model.pt2", "x.npy")[0], module(x).detach(), atol=1e-6)
    np.save("x.npy", x[:, :, :5].numpy())
    assert "was exported for sizes with" in run("a model.pt2", "x.npy")[1]


def test_a_size_may_follow_from_another(run):
    class Shifted(nn.Module):
        def forward(self, x, y):
            return x + y[1:]

    size = Dim("size", max=100)
    export(Shifted(), torch.ones(4), torch.ones(5), dynamic_shapes=[{0: size}, {0: size + 1}])
    np.savez("inputs.npz", np.ones(7, np.float32), np.arange(8, dtype=np.float32))
    assert run("a model.pt2", "inputs.npz")[0].tolist() == list(range(2, 9))
    np.savez("inputs.npz", np.ones(7, np.float32), np.ones(7, np.float32))
    assert "following from other axes, here as 8" in run("a model.pt2", "inputs.npz")[1]
