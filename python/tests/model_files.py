"""Runs saved models through the command, and compares them with their own runtime."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from poptile import _native
from torch.utils._pytree import tree_leaves


class Refused(Exception):
    pass


class Files:
    def __init__(self, folder, capfd):
        self.folder, self.capfd = folder, capfd

    def command(self, *words):
        """What the command prints. It raises `Refused` with the message if the command fails."""
        self.capfd.readouterr()
        status = _native.main(["poptile", *map(str, words)])
        printed = self.capfd.readouterr()
        if status != 0:
            raise Refused(printed.err)
        return printed.out

    def run(self, path, *inputs):
        folder, words = Path(tempfile.mkdtemp(dir=self.folder)), []
        tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
        for position, tensor in enumerate(tensors):
            np.save(folder / f"{position}.npy", tensor.numpy())
            words += ["--input", folder / f"{position}.npy"]
        out = folder / "out"
        self.command("run", path, *words, "--out", out)
        return [np.load(out / f"{position}.npy") for position in range(len(list(out.iterdir())))]

    def script(self, module):
        torch.jit.script(module.eval()).save(path := self.folder / "scripted.pt")
        return path

    def trace(self, module, *inputs):
        torch.jit.trace(module.eval(), inputs).save(path := self.folder / "traced.pt")
        return path

    def export(self, module, *inputs, **options):
        program = torch.export.export(module.eval(), inputs, **options)
        torch.export.save(program, path := self.folder / "exported.pt2")
        return path

    def compare(self, path, *inputs, **tolerance):
        """The file gives what it gives in PyTorch."""
        assert_same(self.run(path, *inputs), own_result(path, *inputs), **tolerance)

    def refuses(self, path, *inputs, saying):
        with pytest.raises(Refused, match=saying):
            self.run(path, *inputs)


def own_result(path, *inputs):
    if path.suffix == ".pt2":
        return torch.export.load(path).module()(*copy.deepcopy(inputs))
    # Its optimizer would take time, and changes no result.
    with torch.jit.optimized_execution(False):
        return torch.jit.load(path)(*copy.deepcopy(inputs))


def assert_same(outputs, result, **tolerance):
    leaves = [leaf for leaf in tree_leaves(result) if leaf is not None]
    assert len(outputs) == len(leaves)
    for output, leaf in zip(outputs, leaves, strict=True):
        expected = torch.as_tensor(np.array(leaf)) if isinstance(leaf, int | float) else leaf
        ours = torch.from_numpy(output)
        # NumPy has no `bf16`, so the command writes that as `f32`.
        ours = ours.bfloat16() if expected.dtype == torch.bfloat16 else ours
        torch.testing.assert_close(ours, expected.detach(), **tolerance)
