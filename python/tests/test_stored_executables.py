"""The executables that earlier releases have written, with what Python attached to them."""

import json
import math
import struct
from pathlib import Path

import numpy as np
import poptile
import pytest
import torch
from poptile._saved.values import _OPTIMIZERS
from torch.testing import assert_close

STORED = Path(__file__).parents[2] / "crates/poptile/tests/stored"

OPTIMIZERS = {
    "training": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "scaled-sgd": poptile.optim.SGD,
    "adam": poptile.optim.Adam,
    "adamw": torch.optim.AdamW,
    "clipped-adamw": poptile.optim.AdamW,
    "rmsprop": torch.optim.RMSprop,
    "tf-rmsprop": poptile.optim.RMSprop,
    "lamb": poptile.optim.LAMB,
}


def stored(name, **keywords):
    *inputs, expected = map(torch.from_numpy, np.load(STORED / f"format-1-{name}.npz").values())
    return poptile.load(STORED / f"format-1-{name}.ptile", **keywords), inputs, expected


@pytest.mark.parametrize("name", [*OPTIMIZERS, "half", "text"])
def test_the_second_call_gives_the_stored_result(name):
    model, inputs, expected = stored(name)
    model(*inputs)
    assert_close(model(*inputs), expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_after_saving_again(name, tmp_path):
    model, inputs, expected = stored(name)
    model(*inputs)
    model.save(tmp_path / "again.ptile")
    assert_close(poptile.load(tmp_path / "again.ptile")(*inputs), expected)


def test_an_anchor_is_restored():
    model, inputs, _ = stored("sgd")
    weight = model.model.weight.detach().clone().requires_grad_()
    ((inputs[0] * weight).tanh() * weight).tanh().square().mean().backward()
    model(*inputs)
    assert_close(model.getAnchoredTensor("gradient"), weight.grad)


def test_arguments_and_results_keep_their_structure():
    model, (x, count), y = stored("calls")
    more = {"function": torch.tanh, "scale": 2.0, "count": count}
    with torch.autocast("cpu", torch.bfloat16):
        first, fields = model(x, more=more)
    assert_close([first, fields.pair.first, fields.rest[0].a], [y, -y, y + 1])
    assert (fields.pair.second, fields.rest[1], count.item()) == (torch.half, {3: None}, 1)


def test_a_pickled_module_gives_its_host_functions(monkeypatch, capsys):
    monkeypatch.syspath_prepend(STORED)
    model, (x,), expected = stored("host", trusted=True)
    assert_close(model(x), expected)
    assert capsys.readouterr().out.startswith("y: ")
    assert model.model.unused.tolist() == [0, 1, 2]
    with pytest.raises(poptile.Error, match="x must be positive"):
        model(-x)


def attachments(path):
    """The bytes of those in `u8`, read as docs/executables.md lays the file out."""
    file = path.read_bytes()
    start = 32 + struct.unpack_from("<Q", file, 24)[0]
    places = json.loads(file[32:start])["attachments"]
    data = {name: file[start + (x["offset"] or 0) :] for name, x in places.items()}
    return {name: data[name][: math.prod(x["ty"][1])] for name, x in places.items()}


def test_every_kind_of_attached_value_is_in_a_stored_file():
    files = [attachments(path) for path in STORED.glob("format-1-*.ptile")]
    assert set().union(*files) >= {"python.json", "python.pickle", "python.tensor.0"}
    texts = [file["python.json"].decode() for file in files if file]
    described = [json.loads(text) for text in texts]
    assert all(any(own[key] for own in described) for key in described[0])
    assert {x["optimizer"]["class"] for x in described if x["optimizer"]} == set(_OPTIMIZERS)
    tags = "enum float dtype tuple dict location digest literal output value tensor"
    kinds = "dict record list tuple namedtuple namespace"
    for part in [*(f'{{"{x}":' for x in tags.split()), *(f'"kind": "{x}"' for x in kinds.split())]:
        assert any(part in text for text in texts), part
