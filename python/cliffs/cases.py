"""Each family of ops, at sizes that real models have."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import log2, prod
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as f
from torchvision import ops  # type: ignore[import-untyped]

from cliffs.case import Case, Integers

Shape = tuple[int, ...]

TOKENS = (16, 128, 768)
IMAGES = (16, 64, 56, 56)
SCORES = (16, 12, 128, 128)
LOGITS = (256, 32000)
VOCABULARY = (1, 128256)


def _each(name: str, function: Callable[..., Tensor], *steps: str, operands: int = 1) -> Case:
    return Case(name, function, [TOKENS] * operands, steps=tuple((x, 1) for x in steps))


def _elementwise() -> list[Case]:
    return [
        _each("add", torch.add, operands=2),
        Case("add, broadcast", torch.add, [IMAGES, (64, 1, 1)]),
        Case("add, transposed", lambda x, y: x + y.T, [(2048, 2048)] * 2),
        Case("outer product", torch.outer, [(2048,), (2048,)]),
        _each("div", torch.div, "div", operands=2),
        _each("remainder", torch.remainder, "remainder", operands=2),
        _each("atan2", torch.atan2, "atan2", operands=2),
        _each("maximum", torch.maximum, operands=2),
        _each("where", lambda x, y: torch.where(x > 0, x, y), operands=2),
        _each("clamp", lambda x: x.clamp(-1, 1)),
        _each("square", torch.square),
        _each("cube", lambda x: x**3),
        _each("fourth power", lambda x: x**4),
        _each("square root by pow", lambda x: x**0.5, "rsqrt"),
        _each("pow", torch.pow, "pow", operands=2),
        _each("rsqrt", torch.rsqrt, "rsqrt"),
        _each("exp", torch.exp, "exp"),
        _each("exp2", torch.exp2, "exp"),
        _each("erf", torch.erf, "erf"),
        _each("cos", torch.cos, "cos"),
        Case("cos, few", torch.cos, [(128,)], steps=(("cos", 1),)),
        _each("dropout", f.dropout, "op", "op", "op"),
    ]


def _activations() -> list[Case]:
    return [
        _each("relu", f.relu),
        _each("leaky_relu", f.leaky_relu, "op", "op"),
        _each("sigmoid", torch.sigmoid, "sigmoid"),
        _each("tanh", torch.tanh, "tanh"),
        _each("silu", f.silu, "sigmoid"),
        _each("gelu", f.gelu, "gelu"),
        _each("gelu, tanh form", partial(f.gelu, approximate="tanh"), "tanh", "op", "op"),
        _each("elu", f.elu, "expm1", "op"),
        _each("softplus", f.softplus, "exp", "log1p"),
        _each("mish", f.mish, "exp", "log", "tanh"),
        _each("hardswish", f.hardswish, "op", "op", "op", "op"),
        _each("glu", f.glu, "sigmoid"),
    ]


def _product(name: str, left: Shape, right: Shape) -> Case:
    return Case(name, torch.matmul, [left, right], macs=prod(left) * right[-1])


def _attention(name: str, query: Shape, keys: int, is_causal: bool = False) -> Case:
    key = (*query[:-2], keys, query[-1])
    function = partial(f.scaled_dot_product_attention, is_causal=is_causal)
    return Case(name, function, [query, key, key], macs=2 * prod(query) * keys)


def _products() -> list[Case]:
    return [
        _product("matmul", (2048, 768), (768, 3072)),
        _product("matmul, one row", (1, 4096), (4096, 4096)),
        _product("matmul, one column", (65536, 256), (256, 1)),
        _product("matmul, long sum", (32, 131072), (131072, 32)),
        _product("matmul, small batches", (4096, 16, 16), (4096, 16, 16)),
        _attention("attention", (16, 12, 128, 64), 128),
        _attention("attention, causal", (1, 12, 1024, 64), 1024, is_causal=True),
        _attention("attention, one query", (1, 32, 1, 128), 2048),
    ]


def _convolution(
    name: str, x: Shape, w: Shape, stride: int = 1, pad: int = 0, gap: int = 1
) -> Case:
    convolve = [f.conv1d, f.conv2d, f.conv3d][len(x) - 3]
    function = partial(convolve, stride=stride, padding=pad, dilation=gap, groups=x[1] // w[1])
    results = function(torch.empty(x, device="meta"), torch.empty(w, device="meta")).numel()
    return Case(name, function, [x, w], macs=results * prod(w[1:]))


def _transposed(name: str, x: Shape, w: Shape, stride: int, pad: int) -> Case:
    function = partial(f.conv_transpose2d, stride=stride, padding=pad)
    return Case(name, function, [x, w], macs=prod(x) * prod(w[1:]))


def _convolutions() -> list[Case]:
    return [
        _convolution("conv 3x3", IMAGES, (64, 64, 3, 3), pad=1),
        _convolution("conv 3x3, strided", IMAGES, (128, 64, 3, 3), 2, 1),
        _convolution("conv 3x3, dilated", (4, 256, 33, 33), (256, 256, 3, 3), pad=12, gap=12),
        _convolution("conv 1x1", IMAGES, (256, 64, 1, 1)),
        _convolution("conv 7x7 of an image", (8, 3, 224, 224), (64, 3, 7, 7), 2, 3),
        _convolution("conv of patches", (8, 3, 224, 224), (768, 3, 16, 16), 16),
        _convolution("conv of text", (1440, 1, 15, 200), (100, 1, 5, 200)),
        _convolution("conv of audio", (4, 1, 16000), (256, 1, 400), 160),
        _convolution("conv 3x3x3", (1, 32, 32, 32, 32), (32, 32, 3, 3, 3), pad=1),
        _convolution("conv, grouped", (16, 128, 56, 56), (128, 4, 3, 3), pad=1),
        _convolution("conv, depthwise", IMAGES, (64, 1, 3, 3), pad=1),
        _convolution("conv, depthwise strided", IMAGES, (64, 1, 3, 3), 2, 1),
        _convolution("conv, depthwise 7x7", (8, 96, 56, 56), (96, 1, 7, 7), pad=3),
        _transposed("transposed conv", (16, 256, 16, 16), (256, 128, 4, 4), 2, 1),
        _transposed("transposed conv of a point", (128, 100, 1, 1), (100, 512, 4, 4), 1, 0),
    ]


def _pools() -> list[Case]:
    def pool(name: str, function: Callable[[Tensor], Tensor], taps: float) -> Case:
        return Case(name, function, [IMAGES], steps=(("op", taps),))

    return [
        pool("max pool 2x2", lambda x: f.max_pool2d(x, 2), 1),
        pool("max pool 3x3, strided", lambda x: f.max_pool2d(x, 3, 2, 1), 9 / 4),
        pool("max pool 13x13", lambda x: f.max_pool2d(x, 13, 1, 6), 26),
        pool("average pool 3x3", lambda x: f.avg_pool2d(x, 3, 1, 1), 6),
        pool("average pool, global", lambda x: f.adaptive_avg_pool2d(x, 1), 1),
        pool("average pool, adaptive", lambda x: f.adaptive_avg_pool2d(x, 6), 1),
        pool("max pool, global", lambda x: f.adaptive_max_pool2d(x, 1), 1),
    ]


def _normalizations() -> list[Case]:
    softmax, norm = (("exp", 1), ("op", 4)), (("op", 6),)

    def batch_norm(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return f.batch_norm(x, None, None, scale, bias, training=True)

    return [
        Case("softmax", lambda x: x.softmax(-1), [SCORES], steps=softmax),
        Case("softmax, one row", lambda x: x.softmax(-1), [VOCABULARY], steps=softmax),
        Case("softmax of channels", lambda x: x.softmax(1), [IMAGES], steps=softmax),
        Case("log_softmax", lambda x: x.log_softmax(-1), [LOGITS], steps=softmax),
        Case(
            "layer norm",
            lambda x, *affine: f.layer_norm(x, [768], *affine),
            [TOKENS, (768,), (768,)],
            steps=norm,
        ),
        Case(
            "rms norm", lambda x, w: f.rms_norm(x, [768], w), [TOKENS, (768,)], steps=(("op", 3),)
        ),
        Case("batch norm", batch_norm, [IMAGES, (64,), (64,)], steps=norm),
        Case(
            "group norm",
            lambda x, *affine: f.group_norm(x, 8, *affine),
            [IMAGES, (64,), (64,)],
            steps=norm,
        ),
        Case("cross entropy", f.cross_entropy, [LOGITS, Integers((256,))], steps=softmax),
        _each(
            "binary cross entropy", f.binary_cross_entropy_with_logits, "exp", "log1p", operands=2
        ),
        _each("squared error", f.mse_loss, operands=2),
    ]


def _reductions() -> list[Case]:
    return [
        Case("sum of all", torch.sum, [IMAGES]),
        Case("sum of rows", lambda x: x.sum(-1), [TOKENS]),
        Case("sum of columns", lambda x: x.sum((0, 1)), [TOKENS]),
        Case("amax", lambda x: x.amax(-1), [LOGITS]),
        Case("variance", lambda x: x.var(-1), [TOKENS], steps=(("op", 3),)),
        Case("norm", lambda x: x.norm(dim=-1), [TOKENS]),
        Case("logsumexp", lambda x: x.logsumexp(-1), [LOGITS], steps=(("exp", 1), ("op", 3))),
        Case("argmax", lambda x: x.argmax(-1), [LOGITS], steps=(("op", 3),), has_gradient=False),
        Case("argmax, one row", lambda x: x.argmax(-1), [VOCABULARY], has_gradient=False),
        Case("cumsum", lambda x: x.cumsum(-1), [TOKENS], steps=(("running", 1),)),
        Case("cumsum, one row", lambda x: x.cumsum(-1), [VOCABULARY], steps=(("running", 1),)),
    ]


def _orderings() -> list[Case]:
    def sort(name: str, shape: Shape) -> Case:
        steps = (("compare", log2(shape[-1])),)
        return Case(name, lambda x: x.sort().values, [shape], steps=steps)

    def top(name: str, shape: Shape, count: int) -> Case:
        return Case(name, lambda x: x.topk(count).values, [shape], steps=(("compare", 1),))

    return [
        sort("sort", (2048, 768)),
        sort("sort, one row", VOCABULARY),
        top("topk", LOGITS, 5),
        top("topk, one row", VOCABULARY, 50),
        top("topk of experts", (8192, 64), 2),
    ]


def _indexing() -> list[Case]:
    rows, each, index = Integers((2048,)), Integers(TOKENS), (("index", 1), ("copy", 1))
    return [
        Case(
            "embedding",
            lambda w, x: f.embedding(x, w),
            [(30522, 768), rows],
            steps=index[1:],
            is_sparse=True,
        ),
        Case("embedding, few rows", lambda w, x: f.embedding(x, w), [(2, 768), rows]),
        Case(
            "index_select",
            lambda x, at: x[:, at],
            [(768, 4096), rows],
            steps=index[1:],
            is_sparse=True,
        ),
        Case("index_add", lambda x, at, y: x.index_add(0, at, y), [(4096, 768), rows, (2048, 768)]),
        Case("gather", lambda x, at: x.gather(2, at), [TOKENS, each], steps=index),
        Case("scatter_add", lambda x, at: x.scatter_add(2, at, x), [TOKENS, each], steps=index),
    ]


def _movement() -> list[Case]:
    """Each ends in a sum with another tensor, since a view alone moves nothing."""

    def moved(name: str, function: Callable[[Tensor], Tensor], shape: Shape, taps: int = 0) -> Case:
        result = tuple(function(torch.empty(shape, device="meta")).shape)
        return Case(name, lambda x, y: function(x) + y, [shape, result], steps=(("op", taps),))

    small = (16, 64, 28, 28)
    return [
        moved("permute", lambda x: x.permute(0, 2, 3, 1), IMAGES),
        moved("cat", lambda x: torch.cat([x, x], 1), IMAGES),
        moved("roll", lambda x: x.roll((3, 3), (2, 3)), IMAGES),
        moved("flip", lambda x: x.flip(3), IMAGES),
        moved("pad", lambda x: f.pad(x, (1, 1, 1, 1)), IMAGES),
        moved("pad, reflected", lambda x: f.pad(x, (1, 1, 1, 1), "reflect"), IMAGES),
        moved("pixel_shuffle", lambda x: f.pixel_shuffle(x, 2), IMAGES),
        moved("unfold", lambda x: f.unfold(x, 3, padding=1), small),
        moved("tril", torch.tril, SCORES),
        moved("upsample, nearest", partial(f.interpolate, scale_factor=2), small),
        moved(
            "upsample, bilinear", partial(f.interpolate, scale_factor=2, mode="bilinear"), small, 4
        ),
    ]


def _recurrences() -> list[Case]:
    steps, batch, width = 64, 32, 512

    def layer(name: str, run: Callable[[Tensor, list[Tensor]], Tensor], gates: int) -> Case:
        weight = (gates * width, width)
        operands = [(steps, batch, width), weight, weight]
        macs = 2 * steps * batch * prod(weight)
        return Case(name, lambda x, *weights: run(x, list(weights)), operands, macs=macs)

    def lstm(x: Tensor, weights: list[Tensor]) -> Tensor:
        state = x.new_zeros(1, batch, width)
        return torch.lstm(x, [state, state], weights, False, 1, 0.0, True, False, False)[0]

    def gru(x: Tensor, weights: list[Tensor]) -> Tensor:
        state = x.new_zeros(1, batch, width)
        return torch.gru(x, state, weights, False, 1, 0.0, True, False, False)[0]

    return [layer("lstm", lstm, 4), layer("gru", gru, 3)]


def _while_loops() -> list[Case]:
    """Before a call, such a loop counts with one round."""

    def loop(name: str, step: Callable[..., Tensor], operands: list[Shape], **costs: Any) -> Case:
        def run(x: Tensor, *fixed: Tensor) -> Tensor:
            results = torch.while_loop(lambda x: x.amax() > 1, lambda x: (step(x, *fixed),), (x,))
            return cast(Tensor, results[0])

        return Case(name, run, operands, stand_in=step, **costs)

    macs = prod(TOKENS) * 768
    return [
        loop("while, elementwise", lambda x, y: (x + y / x) / 2, [TOKENS] * 2, steps=(("div", 1),)),
        loop("while, product", lambda x, w: (x @ w).tanh(), [TOKENS, (768, 768)], macs=macs),
    ]


def _selections() -> list[Case]:
    """Each result has a fixed shape, or stands in at its capacity."""
    rows, flags = (2048, 768), Integers((2048,), torch.bool)
    index, copy = (("index", 1), ("running", 1)), (("copy", 1),)
    ids, repeats = Integers((65536,)), Integers((256,))

    def put_back(x: Tensor, mask: Tensor) -> Tensor:
        return x.index_put([mask], x[mask].tanh())

    def loss(x: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        return f.cross_entropy(x[mask], labels[mask])

    def first(x: Tensor, *_: Tensor) -> Tensor:
        return x

    return [
        Case(
            "masked rows",
            lambda x, m: x[m].sum(0),
            [rows, flags],
            stand_in=lambda x, _: x[0],
            steps=copy,
        ),
        Case("masked map", put_back, [rows, flags], steps=(("tanh", 1), *copy), stand_in=first),
        Case(
            "masked elements",
            lambda x: x[x > 0].mean(),
            [(16, 1, 256, 256)],
            steps=index,
            stand_in=torch.mean,
        ),
        Case(
            "masked product",
            lambda x, w, m: (x[m] @ w).sum(0),
            [rows, (768, 768), flags],
            macs=2048 * 768 * 768,
            stand_in=lambda x, *_: x[0],
        ),
        Case(
            "masked loss",
            loss,
            [(256, 8192), Integers((256,), torch.bool), Integers((256,))],
            steps=(("exp", 1), *copy),
            stand_in=lambda x, *_: x.sum(),
        ),
        Case(
            "nonzero",
            torch.nonzero,
            [Integers((1024, 1024), torch.bool)],
            steps=index,
            has_gradient=False,
            stand_in=lambda x: x.new_empty(x.numel(), 2, dtype=torch.int64),
        ),
        Case(
            "unique",
            torch.unique,
            [ids],
            steps=(("compare", 16), *index),
            has_gradient=False,
            stand_in=first,
        ),
        Case(
            "repeat_interleave",
            lambda x, k: x.repeat_interleave(k.clamp(max=8), 0).sum(0),
            [(256, 768), repeats],
            steps=(("copy", 8),),
            stand_in=lambda x, _: x[0],
        ),
    ]


def _detection() -> list[Case]:
    boxes = [(2, 256, 50, 76), (512, 5)]

    def regions(name: str, ratio: int, taps: int) -> Case:
        function = partial(ops.roi_align, output_size=7, sampling_ratio=ratio)
        return Case(name, function, boxes, steps=(("op", 2 * taps),))

    def deformable(x: Tensor, offset: Tensor, w: Tensor, mask: Tensor) -> Tensor:
        return cast(Tensor, ops.deform_conv2d(x, offset, w, padding=1, mask=mask))

    def suppression(name: str, count: int) -> Case:
        """Each pair of boxes takes a division and ten other steps. A box has four elements."""
        steps = (("div", count / 8), ("op", 10 * count / 8))
        function, operands = partial(ops.nms, iou_threshold=0.5), [(count, 4), (count,)]
        return Case(
            name,
            function,
            operands,
            steps=steps,
            has_gradient=False,
            stand_in=lambda _, x: x.long(),
        )

    image, filters = (1, 256, 50, 76), (256, 256, 3, 3)
    return [
        suppression("nms", 1000),
        suppression("nms, many boxes", 5000),
        regions("roi_align", 2, 16),
        regions("roi_align, adaptive", -1, 4),
        Case("roi_pool", partial(ops.roi_pool, output_size=7), boxes, steps=(("op", 3),)),
        Case(
            "deform_conv2d",
            deformable,
            [image, (1, 18, 50, 76), filters, (1, 9, 50, 76)],
            macs=prod(image) * prod(filters[1:]),
            steps=(("op", 2 * 4 * 9),),
        ),
    ]


def _transforms() -> list[Case]:
    """Each casts to f32, as PyTorch needs. Complex numbers come and go as pairs of reals."""

    def transform(name: str, function: Callable[[Tensor], Tensor], shape: Shape, n: int) -> Case:
        def on_reals(x: Tensor) -> Tensor:
            y = function(x.float())
            return torch.view_as_real(y) if y.is_complex() else y

        return Case(name, on_reals, [shape], steps=(("butterfly", log2(n)),))

    def fft(name: str, rows: int, n: int) -> Case:
        return transform(name, lambda x: torch.fft.fft(torch.view_as_complex(x)), (rows, n, 2), n)

    def stft(x: Tensor) -> Tensor:
        window = torch.hann_window(400, device=x.device)
        return torch.stft(x, 400, 160, window=window, return_complex=True)

    def istft(x: Tensor) -> Tensor:
        return torch.istft(torch.view_as_complex(x), 1024, 256, window=torch.hann_window(1024))

    def irfft(x: Tensor) -> Tensor:
        return cast(Tensor, torch.fft.irfft(torch.view_as_complex(x)))

    return [
        fft("fft", 1024, 1024),
        fft("fft, one row", 1, 2**20),
        fft("fft, prime", 512, 1009),
        fft("fft, one prime row", 1, 100003),
        transform("rfft", torch.fft.rfft, (512, 4096), 4096),
        transform("irfft", irfft, (512, 2049, 2), 4096),
        transform("rfft2", torch.fft.rfft2, (16, 32, 64, 64), 64 * 64),
        transform("stft", stft, (4, 480000), 400),
        # PyTorch's check of the window needs its values.
        replace(
            transform("istft", istft, (4, 513, 512, 2), 1024),
            stand_in=lambda x: x.new_empty(4, 511 * 256, dtype=torch.float32),
        ),
    ]


def _solver(name: str, function: Callable[..., Tensor], shapes: list[Shape], cubes: float) -> Case:
    """PyTorch's solvers take no f16. Each matrix takes `cubes` times its side cubed in products."""

    def in_f32(*operands: Tensor) -> Tensor:
        return function(*(x.float() for x in operands)).to(operands[0].dtype)

    return Case(name, in_f32, shapes, macs=int(cubes * prod(shapes[0]) * shapes[0][-1]))


def _solvers() -> list[Case]:
    linalg = torch.linalg
    substitute = partial(linalg.solve_triangular, upper=False)

    def sized(size: str, shape: Shape) -> list[Case]:
        return [
            _solver(f"cholesky, {size}", linalg.cholesky, [shape], 1 / 6),
            _solver(f"triangular solve, {size}", substitute, [shape, shape], 1 / 2),
            _solver(f"solve, {size}", linalg.solve, [shape, (*shape[:-1], 1)], 1 / 3),
            _solver(f"qr, {size}", lambda x: linalg.qr(x).Q, [shape], 4 / 3),
        ]

    return [
        *sized("many", (16384, 8, 8)),
        *sized("few", (4, 512, 512)),
        _solver("inverse, many", linalg.inv, [(65536, 4, 4)], 1),
        _solver("logdet, few", torch.logdet, [(16, 128, 128)], 1 / 3),
    ]


FAMILIES = {
    "elementwise": _elementwise(),
    "activations": _activations(),
    "products": _products(),
    "convolutions": _convolutions(),
    "pools": _pools(),
    "normalizations": _normalizations(),
    "reductions": _reductions(),
    "orderings": _orderings(),
    "indexing": _indexing(),
    "selections": _selections(),
    "movement": _movement(),
    "recurrences": _recurrences(),
    "solvers": _solvers(),
    "loops": _while_loops(),
    "detection": _detection(),
    "transforms": _transforms(),
}
CASES = {case.name: case for family in FAMILIES.values() for case in family}
