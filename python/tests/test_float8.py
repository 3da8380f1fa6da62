"""8-bit floats as dtypes, and as the precision of products."""

import copy
import math
import re

import poptile
import pytest
import torch
import torch.nn.functional as F
from language_models import language_model, prompt
from small_models import module_of, on_device
from torch import nn
from torch.testing import assert_close

E4M3, E5M2 = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
FORMATS = [torch.float8_e4m3fn, E4M3, torch.float8_e5m2, E5M2]
EVERY_HALF = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(torch.half)


def options(dtype=E4M3, **kept):
    chosen = poptile.Options().target("c600").strictMode()
    chosen.Precision.setComputeType(dtype, **kept)
    return chosen


def rounded(x, axes=None, dtype=E4M3):
    """`x` in f64, rounded under the power of two that brings its greatest element to the top."""
    x = x.detach().half().double()
    most = x.abs().amax(axes or tuple(range(x.dim())), keepdim=True)
    scale = (most / torch.finfo(dtype).max).log2().floor().add(1).exp2().clamp(min=2**-15)
    return (x / scale).float().to(dtype).double() * scale


def assert_within_partials(found, exact, sizes, blocks):
    """Each block's sum is rounded to f16, and `sizes` is the product of the operands' sizes."""
    assert ((found.double() - exact).abs() <= (blocks + 2) * 2**-11 * sizes + 2**-24).all()


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("source", [torch.half, torch.float32, torch.bfloat16])
def test_casts_have_pytorchs_bits(dtype, source):
    x = EVERY_HALF.to(source) * (1 + 2**-20) if source is torch.float32 else EVERY_HALF.view(source)
    found = on_device(lambda x: x.to(dtype))(x)
    assert found.dtype is dtype and torch.equal(
        found.view(torch.uint8), x.to(dtype).view(torch.uint8)
    )
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    back, expected = on_device(lambda x: x.to(source))(every), every.to(source)
    assert_close(back, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(back.signbit() | back.isnan(), expected.signbit() | back.isnan())


@pytest.mark.parametrize("dtype", FORMATS)
def test_views_and_copies_keep_every_byte(dtype, tmp_path):
    def moved(x):
        table = x.view(dtype).reshape(16, 16)
        return torch.cat([table.t()[1::3], table[torch.tensor([15, 8, 7])]]).view(torch.uint8)

    executor, x = on_device(moved), torch.arange(256, dtype=torch.uint8)
    assert torch.equal(executor(x), moved(x))
    executor.save(tmp_path / "model.ptile")
    assert torch.equal(poptile.load(tmp_path / "model.ptile")(x), moved(x))


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16, None])
@pytest.mark.parametrize("by_rows", [False, True])
def test_scaled_products(out_dtype, by_rows):
    x, w = (torch.randn(size, 32).to(torch.float8_e4m3fn) for size in (8, 16))
    a, b = (torch.rand(8, 1), torch.rand(1, 16)) if by_rows else torch.rand(2)

    def product(x, w, a, b):
        return torch._scaled_mm(x, w.t(), a, b, out_dtype=out_dtype)

    found, expected = on_device(product)(x, w, a, b), product(x, w, a, b)
    assert found.dtype is expected.dtype
    assert_close(found.to(out_dtype or torch.float32), expected.to(out_dtype or torch.float32))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize(("size", "weight"), [(1, 1), (3000, 1e-3), (1e-2, 50), (100, 5)])
def test_a_layer_multiplies_the_rounded_operands(dtype, size, weight):
    layer, x = nn.Linear(200, 40, bias=False), torch.randn(9, 200) * size
    x[3] *= 1 / 64
    layer.weight.data *= weight
    executor = poptile.inferenceModel(layer, options(dtype))
    a, b = rounded(x, 1, dtype), rounded(layer.weight, None, dtype).t()
    assert_within_partials(executor(x), a @ b, a.abs() @ b.abs(), math.ceil(200 / 32))
    assert re.search(r"weight %\S+: f8e", executor.stage("tiles"))


def test_a_convolution_and_a_product_of_inputs_do_too():
    def both(x, w, y):
        return F.conv2d(x, w, padding=1, groups=2), y @ y.mT

    x, w, y = torch.randn(2, 8, 6, 6), torch.randn(6, 4, 3, 3), torch.randn(2, 5, 40)
    image, square = poptile.inferenceModel(module_of(both), options())(x, w, y)
    operands = rounded(x, (1, 2, 3)), rounded(w, (1, 2, 3)), rounded(y, 2)
    for found, exact, sizes in zip(
        (image, square), both(*operands), both(*(it.abs() for it in operands)), strict=True
    ):
        assert_within_partials(found, exact, sizes, 9)


def test_a_long_sum_of_large_terms_does_not_overflow():
    layer, x = nn.Linear(40_000, 2, bias=False), torch.full((1, 40_000), 15 / 16)
    nn.init.constant_(layer.weight, 15 / 1024)
    assert_close(poptile.inferenceModel(layer, options())(x), layer(x), rtol=1e-2, atol=0)


def test_scales_follow_the_weights_and_no_sample_sees_another():
    layer, x = nn.Linear(32, 8, bias=False), torch.randn(4, 32)
    executor = poptile.inferenceModel(layer, options())
    before = executor(x)
    layer.weight.data *= 1024
    x[0] *= 32
    assert torch.equal(executor(x)[1:], before[1:] * 1024)


@pytest.mark.parametrize("size", [2**40, 2**-80])
def test_a_bfloat16_model_keeps_its_range(size):
    layer, x = nn.Linear(32, 8, bias=False).bfloat16(), torch.randn(4, 32).bfloat16() * size
    found, expected = poptile.inferenceModel(layer, options())(x), layer(x)
    assert 0.01 < (found - expected).double().norm() / expected.double().norm() < 0.07


def test_a_slice_of_a_weight_has_its_own_scale():
    model, x = module_of(lambda x: x @ model.w[:16].t()), torch.randn(4, 32).half()
    model.w = nn.Buffer(torch.cat([torch.randn(16, 32) / 100, torch.full((1, 32), 6e4)]).half())
    assert (poptile.inferenceModel(model, options())(x) - model(x)).norm() < 0.07 * model(x).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.half, E4M3])
def test_sums_are_scaled_before_they_can_overflow(dtype):
    def scaled(x):
        rounded, scale = x.to(model.w.dtype), torch.tensor(1 / 448)
        return torch._scaled_mm(rounded, model.w.t(), scale, scale, out_dtype=torch.float32)

    model, x, chosen = module_of(scaled), torch.full((4, 32), 448.0), options(dtype)
    model.w = nn.Buffer(torch.full((16, 32), 448.0).to(torch.float8_e4m3fn))
    chosen.Precision.setPartialsType(torch.half)
    assert_close(poptile.inferenceModel(model, chosen)(x), scaled(x), rtol=1e-3, atol=0)

    def with_alpha(x):
        bias, batch = x[0, :4], x.expand(2, -1, -1)
        return (
            torch.addmm(bias, x, x.t(), alpha=2**-12),
            torch.addmv(bias, x, x[0], alpha=2**-12, beta=2),
            torch.baddbmm(bias, batch, batch.mT, alpha=2**-12),
            torch.addbmm(bias, batch, batch.mT, alpha=2**-12),
        )

    found = poptile.inferenceModel(module_of(with_alpha), options(dtype))(x.half())
    assert_close([it.float() for it in found], list(with_alpha(x)), rtol=2e-3, atol=0)


def test_kept_layers_stay_in_half_and_wrong_options_are_refused():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 8)), torch.randn(4, 32)
    half = poptile.inferenceModel(model, options(torch.half))(x)
    for names, is_same in (["0", "1"], True), (["Linear"], True), (["0"], False):
        found = poptile.inferenceModel(model, options(keep_float16=names))(x)
        assert torch.equal(found, half) == is_same
    for wrong, message in [
        (options().target("mk2"), "`mk2` cannot multiply f8e4m3fnuz; the target c600 can"),
        (options(keep_float16=["2"]), "`2` cannot stay in f16"),
        (options(torch.half, keep_float16=["0"]), "only if the precision is f8"),
    ]:
        with pytest.raises(poptile.Error, match=message):
            poptile.inferenceModel(model, wrong)(x)
    with pytest.raises(poptile.Error, match="float8_e4m3fnuz"):
        options(torch.float8_e4m3fn)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_generation_shares_one_copy_of_each_weight_and_combines_with_split_layers(kind):
    model, arguments = language_model(kind), prompt(1, 9) | {"max_new_tokens": 1}
    arguments |= {"output_logits": True, "return_dict_in_generate": True}
    (expected,) = model.generate(**arguments).logits
    for width in 1, 2:
        executor = poptile.inferenceModel(model, options().tensorParallel(width))
        (found,) = executor.generate(**arguments).logits
        assert (found - expected).norm() < 0.4 * expected.norm()
        layers = [it for it in model.modules() if type(it).__name__ in ("Linear", "Conv1D")]
        assert len(re.findall(r"weight %\S+: f8e", executor.stage("tiles"))) == width * len(layers)


def test_a_large_product_is_faster_and_its_weight_takes_a_byte():
    def report(dtype):
        chosen = options(dtype).enableSyntheticData(True)
        chosen.Precision.setPartialsType(torch.half)
        with torch.device("meta"):
            layer, x = nn.Linear(4096, 4096, bias=False), torch.empty(4096, 4096)
        return poptile.inferenceModel(layer, chosen).review(x).report()

    narrow, half = report(E4M3), report(torch.half)
    assert half["cycles"]["total"] / 2 < narrow["cycles"]["total"] < half["cycles"]["total"] / 1.1
    assert sum(layer["weight_bytes"] for layer in narrow["layers"]) < 1.1 * 4096**2


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 8, 3), nn.Linear(32, 16)

    def forward(self, x, labels):
        return F.cross_entropy(self.second(self.first(x).tanh().flatten(1)), labels)


def test_training_takes_nearly_pytorchs_step():
    model, data = Classifier(), (torch.randn(16, 4, 4, 4), torch.arange(16))
    before = copy.deepcopy(model)
    poptile.trainingModel(model, options(), torch.optim.SGD(model.parameters(), lr=1))(*data)
    before(*data).backward()
    for old, new in zip(before.parameters(), model.parameters(), strict=True):
        assert (old - new - old.grad).norm() < 0.15 * old.grad.norm()


def test_a_check_finds_the_layer_that_loses_and_its_advice_helps():
    model, x = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3))), torch.randn(8, 64)
    # The first layer's results nearly agree, and the second takes their differences.
    model[0].weight.data = model[0].weight[0] + 0.05 * model[0].weight
    model[1].weight.data -= model[1].weight.mean(1, keepdim=True)
    found = poptile.inferenceModel(model, options()).check(x)
    assert not found.passed and found.advice["keep_float16"][0] == "1"
    assert 'keep_float16=["1",' in str(found) and "--keep-f16='1' " in str(found)
    hidden = model[0](x).double()
    exact = hidden @ model[1].weight.double().t()
    loss = (rounded(hidden, 1) @ rounded(model[1].weight).t() - exact).norm() / exact.norm()
    assert found.losses[0] == {
        "op": "Linear",
        "scope": "1",
        "loss": pytest.approx(loss.item(), 0.05),
    }
    assert poptile.inferenceModel(model, options(**found.advice)).check(x).passed


@pytest.mark.parametrize(
    ("dtype", "most"), [(torch.float32, 1e-5), (torch.half, 1e-2), (E4M3, 0.2)]
)
def test_a_check_of_training_compares_the_gradients_and_changes_nothing(dtype, most):
    model, data = Classifier(), (torch.randn(16, 4, 4, 4), torch.arange(16))
    before = copy.deepcopy(model.state_dict())
    executor = poptile.trainingModel(model, options(dtype), torch.optim.Adam(model.parameters()))
    found = executor.check(*data)
    assert found.passed and len(found.losses) == 2 * (dtype is E4M3)
    assert [it["name"] for it in found.gradients] == list(before)
    assert most / 1000 < found.outputs[-1]["error"] < most
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_check_of_training_sees_gradients_that_underflow():
    class Faint(Classifier):
        def forward(self, x, labels):
            return super().forward(x, labels) * 1e-7

    data = torch.randn(16, 4, 4, 4), torch.arange(16)
    found = poptile.trainingModel(Faint(), options(torch.half)).check(*data)
    assert not found.passed and found.outputs[0]["error"] < 1e-2 < 0.5 < found.outputs[1]["error"]
