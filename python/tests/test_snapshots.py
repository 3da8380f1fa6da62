"""Snapshots of a user's model: the pytest helper, and how little a small change shows."""

import difflib

import poptile
import pytest
import torch
from poptile.testing import assertSnapshot
from small_models import conv_and_norm
from torch import nn

IMAGE = torch.zeros(1, 3, 224, 224)
GRAPHS = ["aten", "functional", "ir"]


def review(model, x=IMAGE):
    return poptile.inferenceModel(model.eval()).review(x)


def resnet(depth):
    return getattr(pytest.importorskip("torchvision").models, f"resnet{depth}")()


def test_the_helper_fails_with_the_diff_until_it_is_accepted(tmp_path, monkeypatch):
    x, model = torch.zeros(1, 2, 5, 5), conv_and_norm()
    monkeypatch.setenv("POPTILE_SNAPSHOTS", "check")
    with pytest.raises(AssertionError, match="has no snapshot of aten"):
        assertSnapshot(review(model, x), tmp_path)
    monkeypatch.delenv("POPTILE_SNAPSHOTS")
    assertSnapshot(review(model, x), tmp_path)

    changed = poptile.inferenceModel(model.append(nn.Tanh()).eval())
    changed(x)
    with pytest.raises(AssertionError, match=r"(?s)=== aten.*\+.*aten\.tanh.*=== cost"):
        assertSnapshot(changed, tmp_path)
    assertSnapshot(changed, tmp_path, mode="accept")
    assertSnapshot(changed, tmp_path, mode="check", max_cycles=changed.cycleCount())
    with pytest.raises(AssertionError, match="the budget is 100"):
        assertSnapshot(changed, tmp_path, max_tile_bytes=100)
    with pytest.raises(poptile.Error, match="unknown mode"):
        assertSnapshot(changed, tmp_path, mode="update")


def test_new_weights_change_no_stage(tmp_path):
    assertSnapshot(review(resnet(18)), tmp_path)
    other = resnet(18)
    for tensor in other.state_dict().values():
        tensor.add_(1)
    assertSnapshot(review(other), tmp_path, mode="check")


def test_an_inserted_layer_changes_only_nearby_lines():
    model = resnet(18)
    before = review(model)
    model.layer2.add_module("extra", nn.Conv2d(128, 128, 1))
    after = review(model)
    for stage in GRAPHS:
        lines = difflib.ndiff(*(each.stage(stage).splitlines() for each in (before, after)))
        changed = [line for line in lines if line[0] in "+-"]
        # Two weights and the op; and the two ops that read it, each as it was and as it is.
        assert len(changed) == 7, "\n".join(changed)
        assert all("layer2.extra" in line or "@layer3.0." in line for line in changed)


def test_the_tile_program_of_resnet_50_is_short_enough_to_read():
    assert len(review(resnet(50)).stage("tiles").splitlines()) < 5000
