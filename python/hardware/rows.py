"""The published runs of inference, each with its source. They are in `f16`, or in FP8."""

from collections.abc import Callable
from functools import partial

from hardware import models
from hardware.models import Example, question_answering, vision
from hardware.row import Row
from hardware.training_rows import TRAINING_ROWS

BYTE_MLPERF = "bytedance/ByteMLPerf@a30b4f9, byte_infer_perf/general_perf/reports/IPU"
POPRT = "graphcore/PopRT@7487d65, benchmarks"
EXAMPLES = "graphcore/examples (2021), applications/pytorch/cnns/inference/README_Benchmarks.md"
POPLINER = "graphcore/popliner, tests/test_popart_bert_inf.py: Poplar's memory report, not a run"
OPTIMUM = "huggingface/optimum-graphcore, notebooks/whisper-example.ipynb"


def _encoder(kind: str, tokens: int, **sizes: object) -> Callable[[int], Example]:
    return lambda batch: question_answering(kind, batch, tokens, **sizes)


_resnet50 = partial(vision, "resnet50")
_bert_large = _encoder("bert", 128, **models.BERT_LARGE)
_DOWNSAMPLING = ("layer1.0.downsample",)

INFERENCE_ROWS = [
    Row(
        "resnet50",
        1,
        _resnet50,
        POPRT,
        3118.8,
        caveat="the hardware also streamed the image, and waited for the host in each batch",
    ),
    Row("resnet50", 4, _resnet50, BYTE_MLPERF, 7062),
    Row("resnet50", 32, _resnet50, BYTE_MLPERF, 13542),
    Row(
        "resnet50-io-tiles",
        32,
        models.resnet50_overlapped,
        BYTE_MLPERF,
        13542,
        io_tiles=64,
        device_iterations=128,
    ),
    Row("resnet50", 80, models.resnet50_from_bytes, POPRT, 15541.2),
    Row("bert-base", 16, _encoder("bert", 128), POPRT, 4817.2),
    Row("bert-large", 18, _bert_large, POPRT, 1472.8),
    Row("vit", 8, models.vit, POPRT, 2600.3),
    Row("vit", 32, models.vit, POPRT, 3109.0),
    Row("resnet50-fp8", 4, _resnet50, BYTE_MLPERF, 7966, fp8_except=_DOWNSAMPLING),
    Row("resnet50-fp8", 32, _resnet50, BYTE_MLPERF, 18851, fp8_except=_DOWNSAMPLING),
    Row("bert-base-fp8", 45, _encoder("bert", 384), BYTE_MLPERF, fp8_except=()),
    Row("bert-base", 40, _encoder("bert", 384), BYTE_MLPERF),
    Row("roberta", 40, _encoder("roberta", 384, **models.ROBERTA), BYTE_MLPERF),
    Row("albert", 40, _encoder("albert", 384, **models.ALBERT), BYTE_MLPERF),
    Row(
        "deberta",
        10,
        _encoder("deberta", 384, **models.DEBERTA, **models.DEBERTA_TERMS),
        BYTE_MLPERF,
    ),
    Row("bert-large", 1, _bert_large, POPLINER, chip="mk2"),
    Row("resnet50", 90, _resnet50, EXAMPLES, chip="mk2"),
    Row("efficientnet-b0", 48, partial(vision, "efficientnet_b0"), EXAMPLES, chip="mk2"),
    Row("efficientnet-b4", 8, partial(vision, "efficientnet_b4", size=380), EXAMPLES, chip="mk2"),
    Row("whisper-medium", 1, lambda _: models.whisper(1024, 24), OPTIMUM, chip="mk2", chips=4),
    Row("whisper-large", 1, lambda _: models.whisper(1280, 32), OPTIMUM, chip="mk2", chips=8),
    Row(
        "bert-large",
        32,
        _bert_large,
        "none: it goes beyond the published run",
        keeps_pace_with="bert-large-18",
    ),
]

ROWS = INFERENCE_ROWS + TRAINING_ROWS
