"""Large models on several chips. They run if `POPTILE_ALL_MODELS` is set."""

import copy
import os

import numpy
import poptile
import pytest
import torch
import transformers
from test_large_models import error
from torch import nn

pytestmark = pytest.mark.skipif(not os.environ.get("POPTILE_ALL_MODELS"), reason="they are slow")

TOKENS = 128


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(
            "google-bert/bert-base-uncased", hidden_dropout_prob=0, attention_probs_dropout_prob=0
        ).train()

    def forward(self, ids, labels):
        return self.model(ids, labels=labels).loss


def sentences(count):
    return torch.randint(1000, 30000, (count, TOKENS)), torch.randint(2, (count,))


def training(model, accumulation, options):
    options.Training.gradientAccumulation(accumulation)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    return poptile.trainingModel(model, options.outputMode(poptile.OutputMode.All), optimizer)


def offline():
    return poptile.Options().useOfflineIpuTarget()


def test_bert_fine_tunes_over_four_chips_as_in_pytorch():
    model = Classifier()
    with pytest.raises(poptile.Error, match="does not fit"):
        training(model, 8, offline()).compile(*sentences(8))
    reference = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(reference.parameters(), lr=2e-5)
    executor = training(model, 8, poptile.Options().target("mk2").ipus(4))
    for batch in [sentences(8) for _ in range(3)]:
        optimizer.zero_grad()
        (expected := reference(*batch)).backward()
        optimizer.step()
        found = executor(*batch).mean()
        print(f"loss {found.item():.6f}, and PyTorch's {expected.item():.6f}")
        torch.testing.assert_close(found, expected.detach(), rtol=1e-4, atol=0)
    assert executor.report()["pipelined"]


def test_the_pipeline_of_bert_is_balanced_and_beats_sharding():
    model, batch = Classifier(), sentences(32)
    executor = training(model, 32, offline().ipus(4))
    executor.compile(*batch)
    pipelined = executor.report()
    for stage in pipelined["stages"][1:]:
        poptile.BeginBlock(model.get_submodule(stage["first"]), ipu_id=stage["ipu"])
    executor = training(model, 32, offline().setExecutionStrategy(poptile.ShardedExecution()))
    executor.compile(*batch)
    sharded = executor.report()
    assert pipelined["stages"] == sharded["stages"]
    busy = [chip["cycles"]["total"] for chip in pipelined["chips"]]
    balance, gain = (
        max(busy) * 4 / sum(busy),
        sharded["device_seconds"] / pipelined["device_seconds"],
    )
    print(f"the slowest takes {balance:.2f}x the mean, and pipelining gains {gain:.2f}x")
    print(
        pipelined["stages"],
        pipelined["fit"],
        [c["memory"]["max_tile_bytes"] for c in pipelined["chips"]],
    )
    assert balance <= 1.35 and gain >= 2.5


class Summarizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained("facebook/bart-large-cnn")

    def forward(self, ids, so_far):
        return self.model(ids, decoder_input_ids=so_far, use_cache=False).logits


def streamed():
    options = poptile.Options().target("mk2")
    location = poptile.TensorLocationSettings().useOnChipStorage(False)
    options.TensorLocations.setWeightLocation(location)
    return options


def assert_runs_on_four_chips_and_on_one(model, inputs):
    with torch.no_grad():
        expected = model(*inputs)
    for options in poptile.Options().target("mk2").ipus(4), streamed():
        executor = poptile.inferenceModel(model, options)
        found, report = error(executor(*inputs), expected), executor.report()
        print(f"{report['ipus']} chips: within {found:.1e}, {report['cycles']['total']} cycles")
        assert found <= 1e-4
        assert len(executor.stage("optimized")) < 2**20
        executor.destroy()


def test_bart_gives_pytorchs_logits():
    inputs = [torch.randint(3, 50000, (1, length)) for length in (TOKENS, 32)]
    assert_runs_on_four_chips_and_on_one(Summarizer().eval(), inputs)


def test_weights_of_over_two_gigabytes_run_from_python_and_from_a_file(tmp_path):
    layers = (nn.Sequential(nn.Linear(4096, 4096), nn.LayerNorm(4096)) for _ in range(36))
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 4096)
    assert sum(weight.nbytes for weight in model.parameters()) > 2**31
    assert_runs_on_four_chips_and_on_one(model, [x])

    torch.export.save(torch.export.export(model, (x,)), path := tmp_path / "large.pt2")
    assert poptile._native.main(["poptile", "run", str(path), "--ipus=4", f"--out={tmp_path}"]) == 0
    found = torch.from_numpy(numpy.load(tmp_path / "0.npy"))
    assert error(found, model(x).detach()) <= 1e-4
