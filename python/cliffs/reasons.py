"""Why some cases take over ten times their bound."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reason:
    why: str
    #: For each case that it explains, the most that it does, as a multiple of the bound.
    limits: dict[str, float]


REASONS = [
    Reason(
        "The bound gives each element a tile's whole time, but one element has only one worker's "
        "sixth of it. With 128 elements, most of the 1,472 tiles have none.",
        {"cos, few": 31},
    ),
    Reason(
        "One row is under 100 elements for each tile, so the bound is little more than one sync. "
        "Each total over the row takes rounds of exchanges, and each round a sync and a vertex.",
        {"softmax, one row": 18, "argmax, one row": 16, "cumsum, one row": 17},
    ),
    Reason(
        "It takes four selections among a few hundred candidates, each after the one before, with "
        "lookups between them: about 40 exchanges, where the bound has one.",
        {"topk, one row": 142},
    ),
    Reason(
        "A stable order compares 64-bit keys, of a value and its position, at four times the "
        "cycles of a float. Short rows are sorted whole, not passed over once.",
        {"topk of experts": 23, "sort": 12},
    ),
    Reason(
        "A row that spans the tiles is merged in a bitonic network, whose 66 rounds each sort "
        "their pieces again, on 64-bit keys.",
        {"sort, one row": 197},
    ),
    Reason(
        "Any tile may hold a row that any index names, and exchanges cannot depend on data. So "
        "all indices or updates go to each part of the table, and the parts' results are merged.",
        {"embedding": 38, "index_select": 48, "index_add": 32},
    ),
    Reason(
        "A selection counts its mask, scatters each position to its turn, and looks up the rows "
        "there. Exchanges cannot depend on data, so the last two cost what any lookup does, and "
        "they take all the rows that there is room for.",
        {"masked rows": 34, "masked map": 44, "masked loss": 27, "repeat_interleave": 28},
    ),
    Reason(
        "A million elements move to their turns in 20 rounds of shifts, with integer arithmetic on "
        "each, where the bound moves each once.",
        {"masked elements": 41, "nonzero": 23},
    ),
    Reason(
        "It sorts a row that spans the tiles, twice for the halves of its 64-bit keys.",
        {"unique": 295},
    ),
    Reason(
        "Each tap is looked up by its index in f32, and sums of taps are added in further passes.",
        {"upsample, bilinear": 25, "average pool, adaptive": 35},
    ),
    Reason(
        "The gradient of a max pool goes to the first greatest element alone. Finding it takes "
        "five passes for each axis over a copy of every tap, and overlaps are then added.",
        {
            "max pool 2x2": 18,
            "max pool 3x3, strided": 28,
            "max pool 13x13": 62,
            "max pool, global": 13,
        },
    ),
    Reason(
        "Each axis is joined from three slices in an exchange of its own, and the gradient adds "
        "those slices back in further ones.",
        {"pad, reflected": 12},
    ),
    Reason(
        "A window takes three cycles for each load, and an average is summed in f32.",
        {"average pool 3x3": 22},
    ),
    Reason(
        "The bound has the matrix unit's rate, but groups of one or a few channels fill only a "
        "corner of it, or run on the vector unit at a quarter of that rate.",
        {"conv, depthwise": 18, "conv, depthwise strided": 28, "conv, depthwise 7x7": 15},
    ),
    Reason(
        "The gradient of the filters multiplies a copy of the input for each tap, and the "
        "gradient of the input has too few channels to fill the matrix unit.",
        {"conv of audio": 16, "conv, grouped": 12},
    ),
    Reason(
        "The products are bound by their bytes, at the rate of loading weights. A training step "
        "also makes the large operand's gradient and updates it, in f32 and at far lower rates.",
        {
            "matmul, one row": 14,
            "matmul, one column": 14,
            "matmul, small batches": 15,
            "attention, one query": 17,
        },
    ),
    Reason(
        "In f16 these compute in f32, at half the rate and with casts, and the bound counts "
        "neither that nor the further passes of a gradient.",
        {
            "layer norm": 19,
            "group norm": 18,
            "cross entropy": 18,
            "cumsum": 15,
            "rms norm": 12,
            "batch norm": 12,
            "norm": 11,
            "glu": 11,
            "mish": 12,
            "dropout": 12,
        },
    ),
    Reason(
        "A large prime length takes two transforms of over twice that length, and a third for the "
        "filter. For one row, each of their stages is too small to repay its exchanges.",
        {"fft, prime": 41, "fft, one prime row": 112},
    ),
    Reason(
        "The bound has the additions of a real signal, but the twiddles between stages are on "
        "complex ones. The frames of istft overlap four times, and are added in further passes.",
        {"rfft": 13, "irfft": 14, "stft": 13, "istft": 19},
    ),
    Reason(
        "The 64 steps follow each other, and each has a small product with its own exchanges. In "
        "f16 the layer computes in f32, at half the rate.",
        {"lstm": 19, "gru": 21},
    ),
    Reason(
        "The gradient of a loop runs its body twice more, and that of a division divides twice.",
        {"while, elementwise": 15},
    ),
    Reason(
        "Each of a bin's 16 taps is looked up and weighted in f32. The gradient scatters them, so "
        "all updates go to each part of the image.",
        {"roi_align": 78},
    ),
    Reason(
        "The bound has one sample for a bin, but a box may have any size. So each bin is a product "
        "with all rows and columns of the image, in f32.",
        {"roi_align, adaptive": 140},
    ),
    Reason(
        "A round looks up one element of each bin, which is all that the bound has. Each channel's "
        "greatest is then looked up once more by an index of its own, for the gradient's sake.",
        {"roi_pool": 129},
    ),
    Reason(
        "Each column waits for the one before, and takes 7 to 20 exchanges and as many vertices on "
        "a few tiles: to find its pivot, scale it and update its panel. The bound has one sync.",
        {
            "cholesky, few": 2700,
            "solve, few": 3000,
            "qr, few": 1000,
            "logdet, few": 5000,
            "triangular solve, few": 80,
        },
    ),
    Reason(
        "The bound is about one sync. Each column takes several masked passes over the whole "
        "matrices on the vector unit, with exchanges between them.",
        {
            "cholesky, many": 335,
            "solve, many": 620,
            "qr, many": 790,
            "inverse, many": 400,
            "triangular solve, many": 205,
        },
    ),
    Reason(
        "The bound has each pair of boxes once, but they are compared both ways, in f32. The sort "
        "of one row before that takes most of the time for few boxes.",
        {"nms": 50, "nms, many boxes": 12},
    ),
]
