"""Tiny models put through ONNX Runtime's tools, one after another, against ONNX Runtime."""

import numpy as np
import poptile
import pytest
import torch
from torch import nn
from torch.nn import functional as F

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from onnxruntime import quantization  # noqa: E402
from poptile import onnx_backend  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


class Convolutional(nn.Module):
    mode = "bilinear"

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.hidden, self.head = nn.Linear(16, 32), nn.Linear(32, 5)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.first(x)), 2)
        x = F.interpolate(x, scale_factor=2, mode=self.mode)
        y = self.second(x)
        y = torch.cat([F.leaky_relu(x + y), y * torch.sigmoid(y)], 1)
        pooled = F.adaptive_avg_pool2d(F.avg_pool2d(y, 2), 1).flatten(1)
        return y, self.head(F.relu(self.hidden(pooled))).softmax(-1)

    def example(self):
        return {"x": torch.randn(2, 3, 8, 8)}


class Blocky(Convolutional):
    """QDQ resizes in floats. Many linear results are ties then, which their last bit decides."""

    mode = "nearest"


class Encoder(nn.Module):
    """One layer, written as the optimizer's patterns expect it."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 32), nn.Embedding(8, 32)
        self.norms = nn.ModuleList(nn.LayerNorm(32) for _ in range(3))
        self.linears = nn.ModuleList(nn.Linear(32, 32) for _ in range(6))

    def forward(self, ids, mask):
        query, key, value, out, up, down = self.linears
        places = torch.arange(ids.size(1)).unsqueeze(0).expand_as(ids)
        x = self.norms[0](self.words(ids) + self.places(places))
        q, k, v = (f(x).view(2, 6, 4, 8).permute(0, 2, 1, 3) for f in (query, key, value))
        penalty = (1.0 - mask[:, None, None].float()) * -10000.0
        weights = (q @ k.transpose(-1, -2) / 8**0.5 + penalty).softmax(-1)
        x = self.norms[1](out((weights @ v).permute(0, 2, 1, 3).reshape(2, 6, 32)) + x)
        return self.norms[2](down(F.gelu(up(x))) + x)

    def example(self):
        mask = torch.arange(6) < torch.tensor([[6], [4]])
        return {"ids": torch.randint(20, (2, 6)), "mask": mask.long()}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 8, bidirectional=True)

    def forward(self, x):
        return self.lstm(x)[0]

    def example(self):
        return {"x": torch.randn(5, 2, 4)}


def session(path, level="ORT_DISABLE_ALL", saved=""):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(saved)
    return onnxruntime.InferenceSession(path, options)


def static(**settings):
    def quantize(source, path, feeds):
        batches = iter([feeds])
        reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
        quantization.quantize_static(source, path, reader, **settings)

    return quantize


def dynamic(source, path, _):
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(source, path, reduce_range=True, extra_options=options)


def four_bits(source, path, _):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    ops = ("MatMul", "Gather")
    quantizer = MatMulNBitsQuantizer(str(source), block_size=16, op_types_to_quantize=ops)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def transformer(source, path, _):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", 4, 32).save_model_to_file(str(path))


def halves(source, path, _):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), path)


def extended(source, path, _):
    session(source, "ORT_ENABLE_EXTENDED", path)


# Weights of 7 bits are summed exactly on any processor.
BYTES = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
OPERATORS = {"quant_format": quantization.QuantFormat.QOperator, **BYTES}
WORDS = {
    "activation_type": quantization.QuantType.QUInt16,
    "extra_options": {"UseQDQContribOps": True},
}
# The model, the tools, ops that they must write, and the error as a share of the largest value.
CHAINS = {
    "operators": (Convolutional, [static(**OPERATORS)], "QGemm QLinearAdd QLinearSoftmax", 0),
    "by_channel": (Convolutional, [static(per_channel=True, **OPERATORS)], "QLinearConcat", 0),
    "qdq_extended": (Blocky, [static(**BYTES), extended], "QGemm QLinearMul", 0),
    "qdq_16": (Convolutional, [static(**WORDS)], "QuantizeLinear", 1e-4),
    "fused": (Convolutional, [extended], "FusedConv FusedGemm QuickGelu", 1e-5),
    "transformer": (Encoder, [transformer], "Attention Gelu SkipLayerNormalization", 1e-5),
    "transformer_dynamic": (Encoder, [transformer, dynamic], "QAttention", 1e-5),
    "transformer_halves": (Encoder, [transformer, halves], "Attention", 2e-3),
    "dynamic_extended": (Encoder, [dynamic, extended], "DynamicQuantizeMatMul", 1e-5),
    "four_bits": (Encoder, [four_bits], "MatMulNBits GatherBlockQuantized", 1e-5),
    "recurrent": (Recurrent, [dynamic], "DynamicQuantizeLSTM", 1e-5),
}


def exported(kind, path):
    torch.manual_seed(0)
    model = kind().eval()
    inputs = model.example()
    arguments = tuple(inputs.values())
    torch.onnx.export(model, arguments, path, input_names=[*inputs], opset_version=17, dynamo=False)
    return {name: x.numpy() for name, x in inputs.items()}


@pytest.mark.parametrize("name", CHAINS)
def test_a_file_from_the_tools_matches_onnx_runtime(name, tmp_path):
    kind, tools, ops, share = CHAINS[name]
    path = tmp_path / "model.onnx"
    feeds = exported(kind, path)
    for step, tool in enumerate(tools):
        source, path = path, tmp_path / f"{step}.onnx"
        tool(source, path, feeds)
    assert set(ops.split()) <= {node.op_type for node in onnx.load(path).graph.node}
    expected = session(path).run(None, feeds)
    for ours, theirs in zip(onnx_backend.run_model(path, feeds), expected, strict=True):
        atol = share * abs(theirs).max()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=atol, strict=True)


def test_an_ort_file_is_refused_by_name(tmp_path):
    exported(Recurrent, tmp_path / "model.onnx")
    session(tmp_path / "model.onnx", saved=tmp_path / "model.ort")
    with pytest.raises(poptile.Error, match=r"an \.ort file.*give the \.onnx file"):
        onnx_backend.prepare(tmp_path / "model.ort")
