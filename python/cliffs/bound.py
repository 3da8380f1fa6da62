"""The fewest cycles in which a chip could run a case. Nothing here comes from a compile."""

import tomllib
from functools import cache
from typing import Any

import poptile
import torch

from cliffs.case import Case

#: The bytes that a tile loads or stores in a cycle. The matrix unit can load more.
DATA_PATH = 8

#: Tile cycles for each element in f32 and in f16. An `op` is one instruction on a full load; the
#: others are the routines of poplibs, from its estimators.
CYCLES = {
    "op": (0.5, 0.25),
    "div": (5, 5.25),
    "exp": (3, 1),
    "log": (6, 1),
    "log1p": (11, 5.5),
    "expm1": (11, 5.5),
    "tanh": (6, 1),
    "sigmoid": (5.5, 1.25),
    "rsqrt": (4, 4.75),
    "erf": (41, 13),
    "gelu": (22, 16),
    "pow": (312, 325),
    "cos": (2304, 25),
    "atan2": (136, 144.5),
    "remainder": (66.5, 75),
    # Finding a row by its index, and copying one element of it.
    "index": (19, 19),
    "copy": (1, 1),
    # An addition that needs the result of the one before.
    "running": (1, 1),
    # One of the log2(n) levels of a Fourier transform: an addition in f32. Twiddles count nothing.
    "butterfly": (0.5, 0.5),
    # The comparison and exchange of two keys, one at a time.
    "compare": (3.5, 3.5),
}


@cache
def _keys(chip: str) -> dict[str, Any]:
    return tomllib.loads(poptile.targetToml(chip))


def lower_bound(case: Case, dtype: torch.dtype, backward: bool, chip: str) -> float:
    """The time of its arithmetic or of its bytes, whichever is longer, with all tiles busy and no
    exchange. Each pass also starts one vertex, and takes at least as long as one sync."""
    keys, is_half = _keys(chip), dtype == torch.float16
    operands, result = case.tensors(dtype, "meta"), case.result(dtype)
    sizes = [result.nbytes if case.is_sparse else operands[0].nbytes]
    moved = sum(sizes + [x.nbytes for x in operands[1:]]) + result.nbytes
    elements = max(x.numel() for x in [result, *operands[case.is_sparse :]])
    arithmetic = elements * sum(CYCLES[name][is_half] * times for name, times in case.steps)
    products = case.macs / keys["f16_macs_per_cycle" if is_half else "f32_macs_per_cycle"]
    passes = 1
    if backward:
        # The loss reads the result and its gradient. The backward pass reads that gradient and
        # writes the operands', with two products for each one forwards. The update reads those
        # and the operands, and writes the operands.
        floats = sum(x.nbytes for x in operands if x.is_floating_point())
        moved += 3 * result.nbytes + 4 * floats
        products, passes = 3 * products, 3
        # The gradient of a Fourier transform is another.
        arithmetic += elements * CYCLES["butterfly"][is_half] * dict(case.steps).get("butterfly", 0)
    rate = keys["weight_bytes_per_cycle"] if case.macs else DATA_PATH
    work = max(arithmetic + products, moved / rate) / keys["tiles"]
    start, sync = keys["vertex_start_cycles"] + keys["pass_start_cycles"], keys["sync_cycles"]
    return float(passes * start + max(work, passes * sync))
