"""Weights that no chip holds, the search for the fewest chips, and models without values."""

import copy

import poptile
import pytest
import torch
import torch.nn.functional as F
from language_models import language_model, prompt
from spread_models import assert_same_weights, trained, trained_on_cpu
from torch import nn
from torch.testing import assert_close

CHIP_BYTES = 8 * 131072
WORDS = 5003


@pytest.fixture
def options(tmp_path):
    """Makes those of a chip with a megabyte."""
    (chip := tmp_path / "chip.toml").write_text(f"tiles = 8\nbytes_per_tile = {CHIP_BYTES // 8}")
    return lambda: poptile.Options().strictMode().target(chip)


class WideVocabulary(nn.Module):
    """Its table and its head take 1.2 chips each."""

    def __init__(self, is_tied=False):
        super().__init__()
        self.embed, self.mix = nn.Embedding(WORDS, 64), nn.Linear(64, 64)
        self.head = nn.Linear(64, WORDS)
        nn.init.normal_(self.embed.weight, std=0.2)
        if is_tied:
            self.head.weight = self.embed.weight

    def forward(self, ids, labels):
        logits = self.head(torch.tanh(self.mix(self.embed(ids))))
        return logits.argmax(-1), F.cross_entropy(logits, labels)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(("iterations", "width"), [(1, 1), (4, 1), (1, 2)])
def test_a_table_and_a_product_span_chips(options, is_tied, iterations, width):
    model, data = WideVocabulary(is_tied).eval(), torch.randint(WORDS, (2, 4 * iterations))
    assert model.head.weight.nbytes > CHIP_BYTES
    spread = options().ipus(4).tensorParallel(width).deviceIterations(iterations)
    executor = poptile.inferenceModel(model, spread)
    (tokens, losses), (expected, loss) = executor(*data), model(*data)
    assert_close((tokens, losses.mean()), (expected, loss))
    assert executor.report()["pipelined"] == (iterations > 1)


@pytest.mark.parametrize("is_tied", [False, True])
def test_such_weights_train(options, is_tied):
    model, data = WideVocabulary(is_tied), torch.randint(WORDS, (2, 2, 4))
    expected, _ = trained_on_cpu(model, data)
    trained(model, options().ipus("auto"), data)
    assert_same_weights(model, expected)


def test_experts_span_chips_and_lose_no_token(options):
    model = language_model("mixtral", intermediate_size=1280)
    assert model.model.layers[0].mlp.experts.gate_up_proj.nbytes > CHIP_BYTES
    # In this layer the first expert has the best score or the worst, and so on in order. So the
    # tokens crowd on one pair of experts or the other.
    scores = model.model.layers[1].mlp.gate.weight.data
    scores.copy_(scores[0] * torch.arange(1, 5)[:, None])
    arguments = prompt(1, 12) | {"max_new_tokens": 4, "max_cache_len": 16, "prefill_chunk_size": 4}
    found = poptile.inferenceModel(model, options().ipus(8)).generate(**arguments)
    assert found.tolist() == model.generate(**arguments).tolist()


@pytest.mark.parametrize(("layers", "width"), [(1, 1), (9, 1), (20, 1), (20, 2)])
def test_auto_takes_the_fewest_chips_that_fit(options, layers, width):
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(layers))), torch.randn(2, 256)
    executor = poptile.inferenceModel(model, options().ipus("auto").tensorParallel(width))
    assert_close(executor(x), model(x))
    chips = executor.report()["ipus"]
    assert chips * CHIP_BYTES > layers * 256 * 256 * 4
    for fewer in range(width, chips, width):
        spread = options().ipus(fewer).tensorParallel(width)
        assert not poptile.inferenceModel(model, spread).review(x).report()["fits"]


def test_auto_gives_up_where_more_chips_are_of_no_use(options):
    executor = poptile.inferenceModel(nn.Softmax(0), options().ipus("auto"))
    with pytest.raises(poptile.Error, match="does not fit"):
        executor(torch.ones(CHIP_BYTES))


def figures(report):
    return {key: report[key] for key in ("cycles", "memory", "fits", "ipus")}


def test_a_model_on_the_meta_device_has_the_figures_of_a_real_one(tmp_path):
    real = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 2))
    empty, x = copy.deepcopy(real.eval()).to("meta"), torch.randn(2, 3, 4, 4)
    expected = poptile.inferenceModel(real)
    expected(x)
    executor = poptile.inferenceModel(empty)
    executor.compile(x.to("meta"))
    assert figures(executor.report()) == figures(expected.report())
    for action in lambda: executor(x), lambda: executor.save(tmp_path / "model.ptile"):
        with pytest.raises(poptile.Error, match="is on the meta device"):
            action()
    empty.load_state_dict(real.state_dict(), assign=True)
    assert_close(executor(x), real(x))
    with pytest.raises(poptile.Error, match="meta"):
        executor(x.to("meta"))


def test_training_is_sized_without_values():
    def report(device):
        with torch.device(device):
            model, data = WideVocabulary(is_tied=True), torch.zeros(2, 4, dtype=torch.long)
            executor = poptile.trainingModel(model, None, torch.optim.AdamW(model.parameters()))
            executor.compile(*data)
        return figures(executor.report())

    assert report("meta") == report("cpu")


@pytest.mark.parametrize("kind", ["llama", "mixtral", "t5", "whisper"])
def test_generation_is_sized_without_values(kind):
    x = torch.randn(1, 8, 20) if kind == "whisper" else prompt(1, 9)["input_ids"]
    real = poptile.inferenceModel(language_model(kind))
    real.generate(x, max_new_tokens=3)
    with torch.device("meta"):
        executor = poptile.inferenceModel(language_model(kind))
    report = executor.reviewGenerate(x.to("meta"), max_new_tokens=3).report()
    assert figures(report) == figures(real.report())
    assert report["generation"] == real.report()["generation"] and not executor.isCompiled()
    with pytest.raises(poptile.Error, match="is on the meta device"):
        executor.generate(x, max_new_tokens=3)
