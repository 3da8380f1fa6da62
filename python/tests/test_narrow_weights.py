"""Quantized weights keep their size on the tiles; integer products; fake quantization."""

import copy
import json
import re

import numpy as np
import onnx
import onnxruntime
import poptile
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper
from poptile import _native, onnx_backend
from small_models import module_of, on_device
from torch import nn
from torch.testing import assert_close

ROWS, DEPTH = 1024, 2048


class Bytes(nn.Module):
    def __init__(self, rows=ROWS, depth=DEPTH):
        super().__init__()
        self.register_buffer("steps", torch.randint(-128, 128, (rows, depth), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(rows, 1) / 4096)

    def forward(self, x):
        return F.linear(x, self.steps.to(x.dtype) * self.scales)


class Nibbles(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("pairs", torch.randint(256, (ROWS, DEPTH // 2), dtype=torch.uint8))
        self.register_buffer("scales", torch.rand(ROWS, DEPTH // 64, 1) / 256)

    def forward(self, x):
        steps = torch.stack([self.pairs & 15, self.pairs >> 4], -1).reshape(ROWS, -1, 64)
        return F.linear(x, ((steps.to(x.dtype) - 8) * self.scales).flatten(1))


class Halves(Nibbles):
    def forward(self, x):
        low, high = (self.pairs & 15).to(x.dtype), (self.pairs >> 4).to(x.dtype)
        return x[:, : DEPTH // 2] @ low.t() / 256 + x[:, DEPTH // 2 :] @ high.t() / 256


def by_torchao(name):
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(DEPTH, ROWS, bias=False))
    quantization.quantize_(model, getattr(quantization, name)())
    return model


def bytes_of_each(report):
    return sum(layer["weight_bytes"] for layer in report["layers"]) / (ROWS * DEPTH)


@pytest.mark.parametrize("precision", [torch.float32, torch.half])
@pytest.mark.parametrize(
    ("make", "most"),
    [
        (Bytes, 1.1),
        (Nibbles, 0.65),
        (Halves, 0.65),
        (lambda: by_torchao("Int8WeightOnlyConfig"), 1.1),
        (lambda: by_torchao("Float8WeightOnlyConfig"), 1.1),
    ],
)
def test_a_weight_stays_narrow(make, most, precision):
    model, x, options = make(), torch.randn(3, DEPTH), poptile.Options().strictMode()
    options.Precision.setComputeType(precision)
    executor, tolerance = poptile.inferenceModel(model, options), 4 * torch.finfo(precision).eps
    assert (executor(x) - model(x)).abs().max() <= 4 * tolerance * model(x).abs().max()
    assert 0.5 <= bytes_of_each(executor.report()) <= most


def test_a_weight_is_expanded_in_slices_where_it_must_be(tmp_path):
    (chip := tmp_path / "chip.toml").write_text("tiles = 16\nbytes_per_tile = 200_000")
    model, x = Bytes(), torch.randn(2, DEPTH)
    executor = poptile.inferenceModel(model, poptile.Options().strictMode().target(chip))
    assert_close(executor(x), model(x), rtol=1e-4, atol=1e-4)
    assert executor.report()["memory"]["total_bytes"] < 2 * ROWS * DEPTH


@pytest.mark.parametrize("make", [Bytes, Nibbles, lambda: by_torchao("Int8WeightOnlyConfig")])
@pytest.mark.parametrize("width", [1, 2])
def test_a_narrow_weight_is_split_over_chips(make, width, tmp_path):
    (chip := tmp_path / "chip.toml").write_text("tiles = 8\nbytes_per_tile = 131072")
    model, x = make(), torch.randn(2, DEPTH)
    options = poptile.Options().strictMode().target(chip).ipus(4).tensorParallel(width)
    assert_close(poptile.inferenceModel(model, options)(x), model(x), rtol=1e-4, atol=1e-4)


def test_changes_within_a_quantized_tensor_are_followed():
    model, x = by_torchao("Int8WeightOnlyConfig"), torch.randn(2, DEPTH)
    executor, weight = poptile.inferenceModel(model), model[0].weight
    for change in (
        lambda: None,
        weight.qdata.neg_,
        lambda: setattr(weight, "scale", weight.scale * 2),
    ):
        change()
        assert_close(executor(x), model(x), rtol=1e-4, atol=1e-4)


def test_an_adapter_trains_beside_a_quantized_layer():
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.adapter, self.base = nn.Linear(8, DEPTH), by_torchao("Int8WeightOnlyConfig")

        def forward(self, x):
            return F.mse_loss(self.base(self.adapter(x)), torch.ones(4, ROWS))

    model, x = Adapted(), torch.randn(4, 8)
    expected = copy.deepcopy(model)
    expected(x).backward()
    poptile.trainingModel(model, None, torch.optim.SGD(model.adapter.parameters(), lr=1))(x)
    assert_close(model.adapter.weight, expected.adapter.weight - expected.adapter.weight.grad)


def onnx_model(nodes, depth, weights):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [3, depth])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "layer", [x], [y], weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def assert_runs_as_onnx_runtime(model, depth):
    x, plain = np.random.randn(3, depth).astype(np.float32), onnxruntime.SessionOptions()
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString(), plain).run(None, {"x": x})
    (found,) = onnx_backend.prepare(model).run([x])
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


def held_bytes(model, folder, capfd):
    onnx.save(model, path := folder / "model.onnx")
    np.save(x := folder / "x.npy", np.zeros((3, DEPTH), np.float32))
    assert _native.main(["poptile", "run", str(path), f"--input={x}", "--json"]) == 0
    return bytes_of_each(json.loads(capfd.readouterr().out))


def random_tensor(name, kind, shape):
    bits = 4 if kind in (TensorProto.INT4, TensorProto.UINT4) else 8
    raw = np.random.randint(256, size=-(-np.prod(shape) * bits // 8), dtype=np.uint8)
    return helper.make_tensor(name, kind, shape, raw.tobytes(), raw=True)


def scales(*shape):
    return onnx.numpy_helper.from_array(np.random.rand(*shape).astype(np.float32), "scales")


def dequantized(kind, depth, rows):
    blocks = [-(-depth // 64), rows]
    weights = [
        random_tensor("w", kind, [depth, rows]),
        scales(*blocks),
        random_tensor("z", kind, blocks),
    ]
    restore = helper.make_node(
        "DequantizeLinear", ["w", "scales", "z"], ["v"], axis=0, block_size=64
    )
    return onnx_model([restore, helper.make_node("MatMul", ["x", "v"], ["y"])], depth, weights)


def packed(bits, depth, rows, has_zero_points=True):
    blocks = -(-depth // 64)
    weights = [
        random_tensor("w", TensorProto.UINT8, [rows, blocks, 8 * bits]),
        scales(rows, blocks),
    ]
    zeros = random_tensor("z", TensorProto.UINT8, [rows, -(-blocks * bits // 8)])
    weights += [zeros] * has_zero_points
    sizes = {"K": depth, "N": rows, "bits": bits, "block_size": 64, "domain": "com.microsoft"}
    node = helper.make_node("MatMulNBits", ["x", *(it.name for it in weights)], ["y"], **sizes)
    return onnx_model([node], depth, weights)


@pytest.mark.parametrize(
    ("make", "kind", "most"),
    [
        (dequantized, TensorProto.INT8, 1.1),
        (dequantized, TensorProto.INT4, 0.65),
        (dequantized, TensorProto.UINT4, 0.65),
        (packed, 8, 1.1),
        (packed, 4, 0.65),
        (lambda *sizes: packed(*sizes, has_zero_points=False), 4, 0.65),
    ],
)
def test_onnx_weights_stay_narrow(make, kind, most, tmp_path, capfd):
    for depth, rows in (131, 7), (DEPTH, ROWS):
        assert_runs_as_onnx_runtime(model := make(kind, depth, rows), depth)
    assert 0.5 <= held_bytes(model, tmp_path, capfd) <= most


@pytest.mark.parametrize("depth", [5, 1024, 3001])
def test_products_of_bytes_are_exact_on_the_matrix_unit(depth):
    x, w = (
        torch.randint(-128, -120, shape, dtype=torch.int8) for shape in [(17, depth), (depth, 8)]
    )
    image, filters = x[:2, :, None, None].expand(-1, -1, 2, 2), w.t()[:3, :, None, None]

    def products(x, w, image, filters):
        return torch._int_mm(x, w), x @ w, F.conv2d(image.long() - 127, filters.long())

    executor = on_device(products)
    assert_close(executor(x, w, image, filters), products(x, w, image, filters))
    sums = re.findall(r"(?:Dot|Convolve)\(.*\) : (\w+)", executor.stage("optimized"))
    assert set(sums) == {"f32"}


def test_larger_integers_take_the_slow_route():
    x = torch.randint(-30_000, 30_000, (4, 4), dtype=torch.int16)
    assert_close(on_device(lambda x: x.long() @ x.long())(x), x.long() @ x.long())


def test_a_product_with_packed_bytes():
    x, w, scale = torch.randn(3, 32), torch.randint(-9, 9, (8, 32), dtype=torch.int8), torch.rand(8)
    assert_close(on_device(torch._weight_int8pack_mm)(x, w, scale), x @ w.float().t() * scale)


FAKES = {
    "numbers": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -8, 7),
    "tensors": lambda x: torch.fake_quantize_per_tensor_affine(
        x, torch.tensor(0.1), torch.tensor(3, dtype=torch.int32), 0, 15
    ),
    "channels": lambda x: torch.fake_quantize_per_channel_affine(
        x, torch.tensor([0.1, 0.25]), torch.tensor([1, -2], dtype=torch.int32), 1, -8, 7
    ),
}


@pytest.mark.parametrize("name", FAKES)
def test_fake_quantization_passes_gradients_straight_through(name):
    fake, x = FAKES[name], torch.linspace(-2.5, 2.5, 402).reshape(-1, 2)
    special = torch.tensor([[1e9, -1e9], [torch.nan, 0.125]])
    assert_close(on_device(fake)(x), fake(x), rtol=0, atol=0)
    assert_close(on_device(fake)(special), fake(special), rtol=0, atol=0)

    model = module_of(lambda y: F.mse_loss(fake(model.x), y))
    model.x, exact = nn.Parameter(x.clone()), x.clone().requires_grad_()
    F.mse_loss(fake(exact), x.flip(0)).backward()
    poptile.trainingModel(model, None, torch.optim.SGD(model.parameters(), lr=100))(x.flip(0))
    assert_close(model.x, exact - 100 * exact.grad)


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 8)

    def forward(self, x):
        return F.mse_loss(self.layer(x), x[:, :8])


def with_observers(model):
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    torch.ao.quantization.prepare_qat(model, inplace=True)


def with_torchao(model):
    qat = pytest.importorskip("torchao.quantization.qat")
    rows = qat.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    groups = qat.IntxFakeQuantizeConfig(torch.int4, group_size=16)
    config = qat.QATConfig(activation_config=rows, weight_config=groups, step="prepare")
    pytest.importorskip("torchao.quantization").quantize_(model, config)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("prepare", [with_observers, with_torchao])
def test_training_that_is_aware_of_quantization(prepare):
    prepare(model := Regression())
    model(torch.randn(4, 32))
    expected = copy.deepcopy(model)
    on_cpu, on_chip = (torch.optim.SGD(it.parameters(), lr=0.5) for it in (expected, model))
    executor = poptile.trainingModel(model, None, on_chip)
    for step, x in enumerate(torch.randn(4, 4, 32)):
        for it in (model, expected) if step == 2 else ():
            it.apply(torch.ao.quantization.disable_observer)
        # A group's greatest weight lies on a tie, so the last bit of a step could change the next.
        model.load_state_dict(expected.state_dict())
        on_cpu.zero_grad()
        (loss := expected(x)).backward()
        on_cpu.step()
        assert_close(executor(x), loss)
        assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize("steps", [(0, 255), (-128, 127), (0, 127), (-8, 7)])
def test_an_observer_chooses_pytorchs_parameters(is_symmetric, steps):
    def observed(x, on):
        least, most = torch.full((7,), torch.inf), torch.full((7,), -torch.inf)
        state = least, most, torch.ones(7), torch.zeros(7, dtype=torch.int32)
        settings = 0.01, *steps, 0, True, is_symmetric
        return torch.fused_moving_avg_obs_fake_quant(x, on[:1], on[1:], *state, *settings), state

    x = torch.randn(7, 16) * torch.tensor([1, 0, 1e-4, 1e3, 1, 1, 1e-5])[:, None]
    x[4:] = x[4:].abs() * torch.tensor([[1], [-1], [-1]])
    for on in torch.tensor([[1, 1], [1, 0]]):
        assert_close(on_device(observed)(x, on), observed(x, on))
