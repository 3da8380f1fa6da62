"""`.pt2` files from the `meta` device, which have types and no values."""

import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import _poptile_command
import numpy as np
import pytest
import torch
from poptile import _native
from safetensors.torch import save_file
from torch import nn
from torch._subclasses import FakeTensorMode
from transformers import LlamaConfig, LlamaForCausalLM


class Net(nn.Module):
    """Has weights of one shape, tied ones, tensors outside its state dict, and device arguments."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.c.weight = self.a.weight
        self.register_buffer("scale", torch.rand(4), persistent=False)
        self.offset = torch.rand(4)

    def forward(self, x):
        y = self.c(self.b(self.a(x)).tanh())
        y.to(x.device).add_(torch.arange(4, device=x.device))
        return y * self.scale + self.offset


X = torch.arange(8.0).reshape(2, 4) / 8


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X.numpy())
    return lambda line: (_native.main(["poptile", *line.split()]), *capfd.readouterr())


def export(path, make, *inputs, **keywords):
    with torch.device("meta"):
        model = make().eval()
    program = torch.export.export(model, tuple(x.to("meta") for x in inputs), keywords)
    torch.export.save(program, path)
    return program


def from_meta(path):
    export(path, Net, X)


def from_fake_tensors(path):
    with FakeTensorMode():
        model, x = Net().eval(), torch.empty(2, 4)
    torch.export.save(torch.export.export(model, (x,)), path)


def as_pytorch_2_8_has_it(path):
    """That release pickles the weights and the constants with `torch.save`."""
    program = export(newer := io.BytesIO(), Net, X)
    with zipfile.ZipFile(newer) as old, zipfile.ZipFile(path, "w") as new:
        root = old.namelist()[0].split("/")[0]
        for name in old.namelist():
            if "/weights/" not in name and "/constants/" not in name:
                new.writestr(name, old.read(name))
        for kind, tensors in ("weights", program.state_dict), ("constants", program.constants):
            torch.save(dict(tensors), saved := io.BytesIO())
            new.writestr(f"{root}/data/{kind}/model.pt", saved.getvalue())


def save_weights(model, without=()):
    tensors = model.state_dict() | {"scale": model.scale, "offset": model.offset}
    save_file({k: v.clone() for k, v in tensors.items() if k not in without}, "w.safetensors")


@pytest.mark.parametrize("write", [from_meta, from_fake_tensors, as_pytorch_2_8_has_it])
def test_it_compiles_and_runs_only_once_it_has_weights(command, write):
    write("m.pt2")
    for line in "report m.pt2 -o m.html", "show m.pt2 --stage tiles", "sweep m.pt2":
        assert command(line)[::2] == (0, "")
    assert command("compile m.pt2 -o m.ptile")[0] == 0

    save_weights(model := Net().eval())
    for file in "m.pt2", "m.ptile":
        for mode in "tiles", "evaluate":
            line = f"run {file} --input x.npy --mode {mode} --out y"
            status, _, errors = command(line)
            assert status == 1 and "`a.bias`" in errors and "--weights" in errors
            assert command(f"{line} --weights w.safetensors")[::2] == (0, "")
            torch.testing.assert_close(torch.from_numpy(np.load("y/0.npy")), model(X))


def test_no_sample_and_no_tensor_outside_the_state_dict_is_made_up(command):
    from_meta("m.pt2")
    save_weights(Net(), without=("scale", "offset"))
    assert "give them with --input" in command("run m.pt2 --weights w.safetensors")[2]
    for action in "run", "check":
        status, _, errors = command(f"{action} m.pt2 --input x.npy --weights w.safetensors")
        assert status == 1 and "for its weights `offset`, `scale`." in errors
    assert "has no value" in command("export m.pt2 -o m.onnx")[2]


def test_a_small_llama_has_the_figures_and_the_results_of_the_real_one(command):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 50}
    config = LlamaConfig(num_attention_heads=4, num_key_value_heads=2, use_cache=False, **sizes)
    model, ids = LlamaForCausalLM(config).eval(), torch.randint(50, (2, 8))
    export("meta.pt2", lambda: LlamaForCausalLM(config), ids)
    torch.export.save(torch.export.export(model, (ids,)), "real.pt2")
    meta, real = (json.loads(command(f"sweep {it}.pt2 --json")[1]) for it in ("meta", "real"))
    assert meta["rows"] == real["rows"] and meta["best"] == 0

    np.save("ids.npy", ids.numpy())
    save_file(model.state_dict() | dict(model.named_buffers()), "w.safetensors")
    assert command("run meta.pt2 --input ids.npy --weights w.safetensors --out y")[::2] == (0, "")
    torch.testing.assert_close(torch.from_numpy(np.load("y/0.npy")), model(ids).logits)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak of memory from /proc")
def test_the_weights_take_no_memory(tmp_path):
    export(path := tmp_path / "m.pt2", lambda: nn.Embedding(2**22, 1024), torch.tensor([0]))
    program = "import _poptile_command as it; it.main(); print(open('/proc/self/status').read())"
    done = subprocess.run(
        [sys.executable, "-c", program, "sweep", path, "-o", tmp_path / "s.json"],
        env=os.environ | {"PYTHONPATH": str(Path(_poptile_command.__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    (row,) = json.loads((tmp_path / "s.json").read_text())["rows"]
    # The table has 16 GiB, over 1,472 tiles.
    assert not row["fits"] and row["max_tile_bytes"] >= 2**34 / 1472
    assert int(done.stdout.split("VmHWM:")[1].split()[0]) < 2**19  # in KiB
