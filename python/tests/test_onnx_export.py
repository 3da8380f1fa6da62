"""Models that Poptile exports pass ONNX's checker, and match PyTorch in ONNX Runtime."""

import poptile
import pretrained
import pytest
import torch
import torch.nn.functional as F
from poptile import _native
from torch import nn
from torch.utils._pytree import tree_leaves

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

IMAGE, SEQUENCE, MATRIX = (2, 4, 7, 6), (5, 2, 4), (3, 5)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def compare(path, model, inputs, atol=1e-5):
    """Gives the file's graph."""
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    feeds = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    with torch.no_grad():
        expected = tree_leaves(model(*inputs))
    found = [torch.from_numpy(array) for array in session.run(None, feeds)]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=atol)
    return onnx.load(path).graph


def exported(model, inputs, folder, **tolerance):
    executor = poptile.inferenceModel(model.eval())
    executor.compile(*inputs)
    executor.exportONNX(folder / "model.onnx")
    return compare(folder / "model.onnx", model, inputs, **tolerance)


def attend(x):
    # The first query sees no key.
    mask = torch.ones(7, 7, dtype=torch.bool).tril(-1)
    return F.scaled_dot_product_attention(x, x.cos(), x.sin(), mask)


def overwrite(x):
    y = x.clone()
    y[1:, ::2] = x[:2, :3].flip(0)
    return y


# Each is a model, the shape of its input, and an op that the file must hold.
CASES = {
    "conv": (lambda: nn.Conv2d(4, 6, 3, (2, 1), (1, 2), (1, 2), groups=2), IMAGE, "Conv"),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, (1, 0), 2), IMAGE, "ConvTranspose"),
    "max_pool": (lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True), IMAGE, "MaxPool"),
    "average_pool": (lambda: nn.AvgPool2d(3, 2, 1), IMAGE, "AveragePool"),
    "overhanging_pool": (lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True), IMAGE, "Slice"),
    "adaptive_pool": (lambda: nn.AdaptiveAvgPool2d((3, 4)), IMAGE, "Div"),
    "batch_norm": (lambda: nn.BatchNorm2d(4), IMAGE, "BatchNormalization"),
    "group_norm": (lambda: nn.GroupNorm(2, 4), IMAGE, "GroupNormalization"),
    "instance_norm": (lambda: nn.GroupNorm(4, 4, affine=False), IMAGE, "InstanceNormalization"),
    "layer_norm": (lambda: nn.LayerNorm((7, 6)), IMAGE, "LayerNormalization"),
    "rms_norm": (lambda: nn.RMSNorm(6), IMAGE, "RMSNormalization"),
    "nearest": (lambda: nn.Upsample(scale_factor=2), IMAGE, "Resize"),
    "bilinear": (lambda: nn.Upsample((9, 4), mode="bilinear"), IMAGE, "Resize"),
    "bicubic": (lambda: nn.Upsample((9, 4), mode="bicubic", align_corners=True), IMAGE, "Resize"),
    "uneven_resize": (lambda: nn.Upsample(scale_factor=1.7, mode="bilinear"), IMAGE, "GatherND"),
    "reflection": (lambda: nn.ReflectionPad2d((1, 2, 3, 0)), IMAGE, "Pad"),
    "linear": (lambda: nn.Linear(5, 2), MATRIX, "Gemm"),
    "rnn": (lambda: nn.RNN(4, 3, nonlinearity="relu", bias=False), SEQUENCE, "RNN"),
    "gru": (lambda: nn.GRU(4, 3, bidirectional=True), SEQUENCE, "GRU"),
    "lstm": (lambda: nn.LSTM(4, 3, 2, bidirectional=True), SEQUENCE, "LSTM"),
    "projected_lstm": (lambda: nn.LSTM(4, 3, proj_size=2, bidirectional=True), SEQUENCE, "Loop"),
    "encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 8), SEQUENCE, "Attention"),
}
FUNCTIONS = {
    "attention": (attend, IMAGE, "Attention"),
    "grid": (lambda x: F.grid_sample(x, x[..., :2], align_corners=False), IMAGE, "GridSample"),
    "activations": (
        lambda x: [f(3 * x) for f in (F.gelu, F.silu, F.elu, F.selu, F.relu6, F.hardsigmoid)],
        MATRIX,
        "Gelu",
    ),
    "soft": (
        lambda x: [f(3 * x) for f in (F.softplus, F.mish, F.logsigmoid, F.softshrink)],
        MATRIX,
        "Mish",
    ),
    "mathematics": (
        lambda x: [x.expm1(), x.abs().log1p(), x.abs().log2(), x.erfc(), x.trunc(), x.sign()],
        MATRIX,
        "Erf",
    ),
    "pairs": (lambda x: [x.atan2(x.flip(1)), x.hypot(x + 1), x % 0.3], MATRIX, "Atan"),
    "integers": (
        lambda x: [(9 * x).to(torch.int8) * 50, (9 * x).long() // 2, ~(9 * x).int() & 5],
        MATRIX,
        "BitwiseAnd",
    ),
    "logic": (lambda x: [(x > 0).any(1), (x != 0) ^ (x < 1), x.where(x > 0, 2)], MATRIX, "Where"),
    "reductions": (lambda x: [x.mean(0), x.var(1), x.argmax(1), x.softmax(0)], MATRIX, "ArgMax"),
    "running": (lambda x: [x.cumsum(1), x.cumprod(1), *x.cummax(1)], MATRIX, "CumSum"),
    "ordering": (lambda x: [*x.topk(2), *x.sort(0)], MATRIX, "TopK"),
    "scatter": (
        lambda x: [x.scatter_add(1, (x > 0).long(), x), x.scatter(1, x.argsort(1), x)],
        MATRIX,
        "ScatterElements",
    ),
    "overwrite": (overwrite, MATRIX, "ScatterElements"),
    "fourier": (
        lambda x: [torch.fft.irfft(torch.fft.rfft(x, 131) * 2j, 70), torch.fft.fft2(x).abs()],
        MATRIX,
        "MatMul",
    ),
    "spectrogram": (
        lambda x: torch.stft(x, 20, window=torch.hann_window(20), return_complex=True).abs() ** 2,
        (2, 150),
        "MatMul",
    ),
    "einsum": (lambda x: torch.einsum("ij,kj->ki", x, x.exp()), MATRIX, "MatMul"),
    "branch": (
        lambda x: poptile.cond(x.sum() > 0, torch.sin, [x], torch.cos, [x]),
        MATRIX,
        "If",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_layer_matches_pytorch(name, tmp_path):
    make, shape, op = CASES[name]
    model = make()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.dim() == 1:
            tensor.uniform_(0.1, 1)
    assert op in {node.op_type for node in exported(model, [torch.randn(shape)], tmp_path).node}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_matches_pytorch(name, tmp_path):
    function, shape, op = FUNCTIONS[name]
    graph = exported(Function(function), [torch.randn(shape)], tmp_path)
    assert op in {node.op_type for node in graph.node}


@pytest.mark.parametrize("name", ["resnet18", "minilm"])
def test_a_pretrained_model_matches_pytorch(name, tmp_path):
    model, inputs = pretrained.load(name)
    exported(model, inputs, tmp_path, atol=1e-4)


def test_the_command_keeps_the_names_of_weights_and_modules(tmp_path):
    model, x = nn.Sequential(nn.Linear(5, 2), nn.ReLU()), torch.randn(MATRIX)
    source, path = tmp_path / "model.pt2", tmp_path / "model.onnx"
    torch.export.save(torch.export.export(model, (x,)), source)
    assert _native.main(["poptile", "export", str(source), "-o", str(path)]) == 0
    graph = compare(path, model, [x])
    assert {tensor.name for tensor in graph.initializer} == {"0.weight", "0.bias"}
    assert [node.name for node in graph.node[:2]] == ["0/Gemm", "1/Relu"]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (torch.lgamma, "`Lgamma`"),
        (torch.rand_like, "random draws"),
        (torch.relu_, "a change to"),
        (torch.fft.fft, "complex inputs and outputs"),
    ],
)
def test_what_onnx_lacks_is_refused(function, reason, tmp_path):
    with pytest.raises(poptile.Error, match=f"{reason}.* cannot be exported"):
        exported(Function(function), [torch.randn(MATRIX)], tmp_path)
    assert not list(tmp_path.iterdir())
